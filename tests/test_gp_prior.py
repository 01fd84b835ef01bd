"""The `gp-prior` method, its kernels, and the `text` similarity."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from auxbench.config.training import TrainConfig
from auxbench.episodes.class_sets import build_held_out_class_set
from auxbench.episodes.sampler import EpisodeSampler, EpisodeShape
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.inputs import InputContext
from auxbench.model.features.store import InMemoryFeatures
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import EpisodeBatch, FitData, RelatedClassFeatures, compute_episode_accuracies
from auxbench.model.methods._gaussian_process import ClassMeanRegression
from auxbench.model.methods.gp_prior import GaussianProcessPrior
from auxbench.model.methods.prior import Prior
from auxbench.model.methods.support_only import SupportOnly
from auxbench.model.nn.device import Device
from auxbench.model.nn.hub.text_encoder import resolve_text_encoder
from auxbench.model.nn.similarity import text
from auxbench.model.runs.training_data.fit_episodes import sample_fit_episodes
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.jobs import POOL_SPLIT
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.wordnet import load_wordnet
from auxbench.workspace import Workspace
from tests.helpers import BEAGLE, SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, SPLITS
from tests.text_models import save_tiny_sentence_model

CHANNELS, CLASS_COUNT, IMAGES_PER_CLASS, KNOWN_COUNT, EPISODE_COUNT = 16, 20, 20, 24, 200
TRAIN_ARGS = ("train", *SMOKE_TRAIN_ARGS, "--method", "gp-prior")
EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1)


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return str(save_tiny_sentence_model(tmp_path_factory.mktemp("text") / "model"))


def create_full_method(channels):
    """Returns an unfitted method that uses every component."""
    method = GaussianProcessPrior(channels)
    method.fits[0].shots.fill_(1)
    method.fits[0].parts.fill_(3)
    return method


def make_related_classes(pair_similarity=0.0):
    """Returns one way with a training class, a pool class and a masked class, at similarities 1, 0 and 1."""
    pair_similarities = torch.full((3, 3), pair_similarity).fill_diagonal_(1)
    similarity = torch.tensor([[[1.0, 0, 1]]])
    return RelatedClassFeatures(
        means=torch.tensor([[0, 1.0], [1, 0], [-1, -1]]),
        in_pool=torch.tensor([False, True, True]),
        class_indices=torch.tensor([[[0, 1, 2]]]),
        similarity=similarity,
        mask=torch.tensor([[[True, True, False]]]),
        way_similarities=similarity[..., None],
        pair_similarities=pair_similarities[..., None],
    )


# The kernel is 1 + 2 * 2 ** (s - 1). With a domain shift of 1, and noise of 1 and 2, the covariance matrix is
# [[4, 2], [2, 6]]. The way's covariances are (3, 2), so the coefficients are (0.7, 0.1).
HYPERPARAMETERS = torch.tensor([1, 1, 1, 2, 2, math.log(2)])


def test_coefficients_match_hand_computed_solve():
    regression = ClassMeanRegression(2)
    regression.log_hyperparameters[:6] = HYPERPARAMETERS.log()
    assert regression.compute_coefficients(make_related_classes()).flatten().tolist() == pytest.approx([0.7, 0.1, 0])


def test_indefinite_similarity_gets_enough_noise():
    regression = ClassMeanRegression(2)
    regression.log_hyperparameters[:6] = HYPERPARAMETERS.log()
    coefficients = regression.compute_coefficients(make_related_classes(pair_similarity=3.0))[0, 0, :2]
    covariance = torch.tensor([[4.0, 9], [9, 6]]) + (math.sqrt(82) - 5 + 0.05) * torch.eye(2)
    assert (covariance @ coefficients).tolist() == pytest.approx([3, 2], abs=1e-3)


def test_logits_match_hand_computed_centroid():
    method = create_full_method(2)
    method.regressions[1].log_hyperparameters[:6] = HYPERPARAMETERS.log()
    method.regressions[1].error_variances[:] = torch.tensor([4, 1])
    # The regression gives 10 * 0.7 * (0, 1) + 20 * 0.1 * (1, 0), and a bias of -99 disables the attention.
    method.fits[0].weights[1] = torch.tensor([math.log(10), math.log(20), 0.5, math.log(3), 0, 0, -99, -99, 0, 0, 0])
    support, queries = torch.tensor([3.0, 0]).view(1, 1, 1, 2, 1, 1), torch.eye(2).view(1, 2, 2, 1, 1)
    logits = method(EpisodeBatch(support, queries, None, None, make_related_classes()))
    centroid = np.array([(2 * 1 + 2) / (2 + 3), (1 * 0 + 7) / (1 + 3)])
    assert logits.flatten().tolist() == pytest.approx(10 * centroid / np.linalg.norm(centroid))


def make_fit_data(seed, is_informative):
    """Returns fit data and its batch. If `is_informative`, a class's mean is a linear function of its meaning."""
    torch.manual_seed(seed)
    meanings = functional.normalize(torch.randn(CLASS_COUNT + KNOWN_COUNT, 8), dim=-1)
    means = meanings @ torch.randn(8, CHANNELS) if is_informative else torch.randn(len(meanings), CHANNELS)
    images = functional.normalize(means[:, None] + 2 * torch.randn(len(means), IMAGES_PER_CLASS, CHANNELS), dim=-1)
    classes = torch.rand(EPISODE_COUNT, CLASS_COUNT).argsort()[:, :5]
    indices = classes[..., None] * IMAGES_PER_CLASS + torch.rand(*classes.shape, IMAGES_PER_CLASS).argsort()[..., :11]
    similarity = meanings @ meanings[CLASS_COUNT:].T
    related = RelatedClassFeatures(
        means=functional.normalize(means[CLASS_COUNT:], dim=-1),
        in_pool=torch.arange(KNOWN_COUNT) % 2 == 0,
        class_indices=torch.arange(KNOWN_COUNT).repeat(*classes.shape, 1),
        similarity=similarity[classes],
        mask=torch.ones(*classes.shape, KNOWN_COUNT, dtype=bool),
        way_similarities=similarity[classes, :, None],
        pair_similarities=similarity[CLASS_COUNT:, :, None],
    )
    vectors, support, queries = images.flatten(0, 1), indices[..., :1], indices[..., 1:].flatten(1)
    batch = EpisodeBatch(vectors[support, :, None, None], vectors[queries, :, None, None], None, None, related)
    baselines = {1: compute_episode_accuracies(SupportOnly(0)(batch))}
    return FitData(list(images[CLASS_COUNT:]), vectors[:0], vectors, support, queries, related, baselines), batch


def test_regression_beats_attention_on_unseen_classes():
    fit_data, batch = make_fit_data(0, is_informative=True)[0], make_fit_data(1, is_informative=True)[1]
    accuracies = []
    for method in (Prior(CHANNELS), GaussianProcessPrior(CHANNELS)):
        assert "pool" in method.fit(fit_data)[0]["kept"]
        accuracies.append(compute_episode_accuracies(method(batch)).mean())
    assert accuracies[1] > accuracies[0] + 1


def test_uninformative_similarity_costs_no_accuracy():
    method, (new_data, batch) = GaussianProcessPrior(CHANNELS), make_fit_data(1, is_informative=False)
    method.fit(make_fit_data(0, is_informative=False)[0])
    assert compute_episode_accuracies(method(batch)).mean() > new_data.baselines[1].mean() - 1


def test_way_without_related_classes_uses_only_its_support():
    _, batch = make_fit_data(0, is_informative=True)
    related = replace(batch.related_classes, mask=torch.zeros_like(batch.related_classes.mask))
    method = create_full_method(CHANNELS)
    method.regressions[1].error_variances[:] = torch.rand(CHANNELS) + 0.1
    expected = method.build_ablations()["features"](batch)
    assert torch.equal(method(replace(batch, related_classes=related)), expected)


@pytest.mark.parametrize(("level", "kernels"), [(0, ()), (1, ("random", "wordnet")), (3, ())])
def test_features_of_a_pruned_class_do_not_affect_the_episode(sharded_once, level, kernels):
    data = BenchmarkData.open(Workspace(sharded_once.workspace), None)
    class_set = build_held_out_class_set(data, "test", level, 2)
    episodes = EpisodeSampler(class_set, EpisodeShape(2, 1, 2, 1, 1), 0).sample_episodes(0, 12)
    loader = EpisodeLoader(
        InputContext(data, class_set, level, MethodSpec.resolve("gp-prior"), kernels=kernels), episodes
    )
    image_indices, method = loader.list_indices(), create_full_method(CHANNELS)
    torch.manual_seed(0)
    vectors = torch.rand(len(image_indices), CHANNELS)

    def compute_logits(vectors):
        return method(loader.load_batch(method, InMemoryFeatures(image_indices, vectors, None, Device("cpu"))))

    pruners = sharded_once.read_table(f"level-{level}").set_index("wnid").pruned_by
    way_names = np.array([shard.name for shard in class_set.classes])[episodes.classes]
    cases = [(shard, np.isin(way_names, pruners[shard.name]).any(axis=1)) for shard in class_set.pool]
    training_mask = data.neighbours.get_train_class_similarities(level, "test")[1][episodes.classes].any(axis=1)
    cases += zip(data.require_split("train"), training_mask.T, strict=True)
    expected, affected_count = compute_logits(vectors), 0
    for shard, is_pruned in cases:
        if is_pruned.any():
            is_perturbed = torch.from_numpy(np.isin(image_indices, shard.list_image_indices()))
            logits = compute_logits(vectors.where(~is_perturbed[:, None], 9 * torch.randn_like(vectors)))
            is_changed = (logits != expected).flatten(1).any(dim=1).numpy()
            assert not is_changed[is_pruned].any()
            affected_count += is_changed.any()
    assert affected_count  # the same perturbation does affect episodes that may use the class


@pytest.mark.parametrize("level", [0, 1])
def test_fit_reads_no_pool_class_that_a_test_class_prunes(sharded_once, level):
    data = BenchmarkData.open(Workspace(sharded_once.workspace), None)
    episodes = sample_fit_episodes(data, TrainConfig(level=level), MethodSpec.resolve("gp-prior"), 2, 10)
    pruners = sharded_once.read_table(f"level-{level}").set_index("wnid").pruned_by
    pruned_wnids = [wnid for wnid, names in pruners.items() if set(names) & set(SPLITS["test"])]
    pruned_indices = [shard.list_image_indices() for shard in data.shards.require_classes(POOL_SPLIT, pruned_wnids)]
    assert not np.isin(np.concatenate(pruned_indices), episodes.list_indices()).any()


def test_text_similarity_embeds_the_name_and_the_gloss(text_model):
    encoder = resolve_text_encoder(text_model, None)
    texts = [
        "a photo of a beagle.",
        "beagle, a kind of hound: a small short-legged smooth-coated breed of hound",
        "a photo of a banjo.",
        "banjo, a kind of stringed instrument: a stringed instrument of the guitar family that has long neck and "
        "circular body",
    ]
    banjo = Concept("banjo", tuple(load_wordnet().list_senses("banjo")), False)
    assert text.list_class_texts(Concept.from_synset(BEAGLE)) + text.list_class_texts(banjo) == texts
    vectors = functional.normalize(encoder.embed_texts(texts).view(2, 2, -1).sum(dim=1), dim=-1)
    similarity = text.TextSimilarity([BEAGLE], None, encoder)
    expected = float(vectors[0] @ vectors[1])
    assert similarity.score_pool([banjo]).item() == pytest.approx(expected, abs=1e-6)
    assert similarity.score_pairs([banjo], [banjo, Concept.from_synset(BEAGLE)])[0] == pytest.approx([1, expected])


@pytest.mark.slow
def test_text_kernel_marks_only_its_own_results(trained, text_model):
    backbone, plain_checkpoint = trained.run_json(*TRAIN_ARGS)
    [record] = trained.run_json(*EVAL_ARGS, "--method", "gp-prior")
    assert record["outside_knowledge"] == ["auxiliary-images"]
    assert "kernel" not in record["training"]
    checkpoints = trained.run_json(*TRAIN_ARGS, "--kernel", "wordnet", "--kernel", "text", "--text-model", text_model)
    assert checkpoints[0] == backbone
    assert checkpoints[1] != plain_checkpoint
    records = {record["method"]: record for record in trained.run_json(*EVAL_ARGS)}
    record = records.pop("gp-prior")
    assert record["outside_knowledge"] == ["auxiliary-images", "text-model"]
    assert (record["training"]["kernel"], record["text_model"]["name"]) == (["text", "wordnet"], text_model)
    for record in records.values():
        assert "text-model" not in record["outside_knowledge"]
        assert "kernel" not in record["training"]


@pytest.mark.slow
def test_text_similarity_marks_every_result_that_uses_the_pool(sharded, text_model, monkeypatch):
    monkeypatch.setattr(text, "DEFAULT_SIMILARITY_MODEL", text_model)
    sharded.shard("--all", "--similarity", "text")
    sharded(*TRAIN_ARGS)
    for record in sharded.run_json(*EVAL_ARGS, "--method", "gp-prior", "--method", "support-only"):
        assert (record["similarity"], record["outside_knowledge"]) == ("text", ["auxiliary-images", "text-model"])
    sharded("train", *SMOKE_TRAIN_ARGS, "--no-aux")
    assert sharded.run_json(*EVAL_ARGS, "--method", "support-only")[0]["outside_knowledge"] == []


@pytest.mark.slow
def test_numberbatch_kernel_uses_the_saved_vectors(trained, tmp_path):
    def write_vectors(seed):
        generator = np.random.default_rng(seed)
        rows = [f"{term} {' '.join(map(str, generator.normal(size=3).round(4)))}\n" for term in terms]
        vectors_path.write_text(f"{len(rows)} 3\n{''.join(rows)}")

    vectors_path, terms = tmp_path / "vectors.txt", ("animal", "artifact", "dog", "entity", "food")
    write_vectors(0)
    trained("neighbours", "--vectors", vectors_path)
    trained("neighbours", "--similarity", "wordnet")
    trained(*TRAIN_ARGS, "--kernel", "numberbatch")
    [record] = trained.run_json(*EVAL_ARGS, "--method", "gp-prior")
    assert (record["similarity"], record["training"]["kernel"]) == ("wordnet", ["numberbatch"])
    write_vectors(1)
    assert "stale" in trained.run_failing(*EVAL_ARGS, "--method", "gp-prior")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--method", "prior", "--kernel", "wordnet"), "--kernel does not apply to prior"),
        (("--method", "gp-prior", "--kernel", "wordent"), "wordnet"),
        (("--method", "gp-prior", "--text-model", "a/b"), "only with --kernel text"),
    ],
)
def test_unusable_option_is_refused_before_training(sharded, flags, message):
    assert message in sharded.run_failing("train", *SMOKE_TRAIN_ARGS, *flags, status=2)
    assert not list(sharded.workspace.rglob("*.safetensors"))


@pytest.mark.slow
def test_pipeline_applies_kernels_only_to_gp_prior(sharded, sources, tmp_path):
    (path := tmp_path / "pipeline.toml").write_text(
        f"classes = '{sources / 'classes.csv'}'\nimages = '{sources / 'images'}'\n"
        f"aux = '{sources / 'pool'}'\nmin-images = 2\nsize = 32\n"
        'dataset = "toy"\nmethod = ["prior", "gp-prior"]\nshots = 1\n'
        '[train]\npreset = "smoke"\nsteps = 6\nkernel = ["wordnet", "random"]\n'
        "[eval]\nepisodes = 20\nqueries = 4\n"
    )
    sharded("run", path)
    records = [json.loads(path.read_text()) for path in (sharded.workspace / "results").glob("*.json")]
    kernels = {record["method"]: record["training"].get("kernel") for record in records}
    assert kernels == {"prior": None, "gp-prior": ["random", "wordnet"]}
