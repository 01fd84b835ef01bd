"""Decides which results are comparable with the published ones in `datasets/published.csv`."""

from auxbench.config.common import BASELINE_METHOD, DEFAULT_PSEUDO_CLASSES, DEFAULT_PSEUDO_SHOTS
from auxbench.datasets.specs import get_dataset_spec
from auxbench.datasets.tables import read_published_accuracies
from auxbench.model.evaluation.records import ResultRecord

PUBLISHED_NOTE = (
    "Published: Esfandiarpoor et al. 2020, with ImageNet-22k as the pool, NumberBatch similarity and the paper's full "
    "training recipe. Its results for CIFAR-FS at levels 2 and 3 and for FC100 at level 3 cannot be obtained with the "
    "pruning rule that it states, so they are not comparable. For protonet-episodic, relation-net and maml: Bertinetto "
    "et al. 2019, with Conv-4 and no auxiliary data."
)

_PUBLISHED_TASK = {
    "setting": "inductive",
    "split": "test",
    "ways": 5,
    "queries": 15,
    "imbalance": None,
    "hard": False,
    "replayed": None,
    "pretrained": False,
    "sampling": "fixed",
    "cross_domain": None,
}
_SEMANTIC_SIMILARITIES = ("numberbatch", "wordnet")
_CONV4_METHODS = ("protonet-episodic", "relation-net", "maml")


def get_published_accuracy(record: ResultRecord, shots: int) -> float | None:
    """Returns the paper's accuracy at `shots` for the method and level of `record`, or None if it is not comparable."""
    if not (_is_published_task(record) and _has_published_images(record)):
        return None
    if record.method in _CONV4_METHODS:  # these use no pool, so the level and the pruning rule do not matter
        method, level, is_comparable = record.method, 0, record.training.backbone == "conv4"
    else:
        method, level = ("no auxiliary data", 0) if record.is_trained_without_aux else (record.method, record.level)
        is_comparable = _has_published_pool(record) and _is_published_method(record)
    if not is_comparable:
        return None
    return read_published_accuracies().get((record.benchmark.dataset, method, level, shots))


def _is_published_task(record: ResultRecord) -> bool:
    return all(getattr(record, key) == value for key, value in _PUBLISHED_TASK.items())


def _has_published_images(record: ResultRecord) -> bool:
    spec = get_dataset_spec(record.benchmark.dataset)
    # The image count includes the excluded near-duplicates.
    return record.target_images == spec.published_image_count and record.benchmark.size == spec.image_size


def _has_published_pool(record: ResultRecord) -> bool:
    benchmark = record.benchmark
    if benchmark.no_aux:
        return True
    return (
        not benchmark.prune_ancestors
        and not benchmark.keep_copies
        and benchmark.prune_by == "val-and-test"
        and (benchmark.max_prune is None or record.level == 0)  # --max-prune redefines the levels above 0
        and record.similarity in _SEMANTIC_SIMILARITIES
    )


def _is_published_method(record: ResultRecord) -> bool:
    """Rejects ablations. The training budget and the network may differ, which `PUBLISHED_NOTE` covers."""
    training = record.training
    if record.is_trained_without_aux:
        return record.method == BASELINE_METHOD
    pseudo_counts = (training.pseudo_classes, training.pseudo_shots)
    return pseudo_counts == (DEFAULT_PSEUDO_CLASSES, DEFAULT_PSEUDO_SHOTS) and not training.no_helper
