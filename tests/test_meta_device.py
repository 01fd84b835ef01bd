"""The GPU path, checked without a GPU: no host tensor, no hidden synchronization, and one compiled graph."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from auxbench import api
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.inference import compute_logits
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import EpisodeImages, ValidationFittedMethod, _clustering, logistic
from auxbench.model.nn.device import Device
from auxbench.model.training.contract.episodes import CHANNELS, RandomEpisodes
from auxbench.model.training.loop import TrainingLoop
from auxbench.model.training.losses import compute_method_loss
from auxbench.model.training.objectives import ImageBatch
from auxbench.runtime.registry import METHODS, OBJECTIVES, STAGES
from tests.meta_device import META, DeviceMonitor, use_meta_device

SINKHORN = {"_clustering.py:SinkhornAssignment.__call__"}  # Newton's method tests for convergence
# The fitted shot count and components select a branch, and `unique` bounds the work. This is once per batch.
PRIOR = {"prior.py:Prior.forward", "prior.py:Prior._find_shot_fit", "prior.py:Prior._prepare_related_classes"}
EXPECTED_SYNCHRONIZATIONS = {"pt-map": SINKHORN, "s2i": SINKHORN, "prior": PRIOR, "inc-prior": PRIOR}
EXPECTED_SYNCHRONIZATIONS["gp-prior"] = PRIOR | {"_gaussian_process.py:_make_positive_definite"}  # `eigvalsh` does
PADDING = {"__init__.py:EpisodeBatch.flatten_support"}  # with unequal shots, the mask determines a shape

STAGE_CASES = {
    "masking": {},
    "s2i": {},
    "fomaml": {"option": ["inner-steps=2"]},
    "meta-baseline": {},
    "prior": {},  # `fit` reads values throughout, but it runs once and has no steps
}
BASE_CLASS_COUNT = 7


@pytest.fixture(autouse=True)
def meta_device(monkeypatch):
    use_meta_device(monkeypatch)
    monkeypatch.setattr(_clustering, "MAX_NEWTON_STEPS", 2)
    monkeypatch.setattr(logistic, "MAX_STEPS", 2)
    monkeypatch.setattr(torch.optim.LBFGS, "step", lambda self, closure: closure())  # no line search ends on ones


def move_to_meta(value):
    if is_dataclass(value):
        return replace(value, **{field.name: move_to_meta(getattr(value, field.name)) for field in fields(value)})
    if isinstance(value, dict):
        return {key: move_to_meta(item) for key, item in value.items()}
    return value.to(META) if isinstance(value, torch.Tensor | torch.nn.Module) else value


def build_batches(method_class, episodes):
    """Yields a batch of `episodes` for each kind of protocol that `method_class` supports."""
    batch, settings = episodes.batch, method_class.settings
    if "images" in method_class.inputs:
        backbone = torch.nn.Conv2d(3, CHANNELS, 1, device=META)
        support, queries = (
            torch.empty(*maps.shape[:-3], 8, 8, 3, dtype=torch.uint8, device=META)
            for maps in (batch.support, batch.queries)
        )
        batch = replace(batch, images=EpisodeImages(backbone, support, queries, queries, Device().seed_generators))
    if method_class.has_base_classifier:
        base_mask = torch.empty(len(batch.support), BASE_CLASS_COUNT, dtype=torch.bool, device=META)
        yield replace(batch, base=base_mask, is_session=True)
        yield replace(batch, base=base_mask, unlabelled=batch.queries.clone(), has_distractors=True)
    yield replace(batch, unlabelled=batch.queries) if "transductive" in settings else batch


def train_on_meta(cli, **options):
    """Returns the synchronizations in the optimizer steps and the validation batches of a training."""
    with DeviceMonitor(TrainingLoop._run_step, EpisodeLoader.load_batch, compute_logits) as monitor:
        api.train(cli.workspace, **{"preset": "smoke", "steps": 1, "method_steps": 1} | options)
    return monitor.synchronizations


@pytest.mark.parametrize(
    "compute",
    [
        lambda values: values.sum().item(),
        lambda values: values.tolist(),
        lambda values: values.nonzero(),
        lambda values: values[values > 0],
        lambda values: 1 if values.any() else 0,
        lambda values: values.new_tensor([1, 2]),
        lambda values: torch.ones(2).to(values.device),
        lambda values: torch.linalg.solve(values, values),
    ],
)
def test_monitor_detects_a_synchronization(compute):
    with DeviceMonitor() as monitor:
        compute(torch.empty(2, 2, device=META))
    assert monitor.synchronizations


def test_monitor_detects_a_host_tensor():
    with pytest.raises(AssertionError, match="host and device"), DeviceMonitor():
        torch.empty(2, device=META)[torch.arange(2)]


def test_monitor_detects_a_synchronization_in_a_training_step(sharded, monkeypatch):
    monkeypatch.setattr(ImageBatch, "compute_cross_entropy", lambda _, logits, labels: logits[labels > 0].sum())
    assert train_on_meta(sharded, method="support-only", backbone="conv4") >= {"cross_entropy.py:CrossEntropy.forward"}


@pytest.mark.parametrize("name", METHODS.list_names())
def test_method_stays_on_the_device(name):
    spec = MethodSpec.resolve(name)
    method_class = spec.method_class
    options = {option: 2 for option in method_class.defaults if option.endswith("-steps")}
    method = spec.create_method(CHANNELS, BASE_CLASS_COUNT, options).to(META)
    episodes = RandomEpisodes.sample(method_class).select(episodes=slice(1))
    padded, episodes = move_to_meta(episodes.pad_support()), move_to_meta(episodes)
    expected = EXPECTED_SYNCHRONIZATIONS.get(name, set())
    with DeviceMonitor() as monitor:
        for batch in build_batches(method_class, episodes):
            with torch.no_grad():
                assert compute_logits(method.eval(), batch).is_meta
        if method_class.needs_training and not issubclass(method_class, ValidationFittedMethod):
            batch = episodes.build_batch()
            batch.queries.requires_grad_()
            compute_method_loss(method.train(), batch, episodes.labels).backward()
    assert monitor.synchronizations <= expected
    if method_class.supports_variable_shots:
        with DeviceMonitor() as monitor, torch.no_grad():
            compute_logits(method.eval(), padded.build_batch())
        assert monitor.synchronizations <= expected | PADDING


def test_every_stage_has_a_case():
    stage_names = {stage for name in STAGE_CASES for stage in MethodSpec.resolve(name).stage_names}
    # `meta-training` runs `pretraining`, and a hub backbone replaces `backbone` with `backbone-import`.
    assert stage_names | {"pretraining", "backbone-import"} == set(STAGES.list_names())


@pytest.mark.parametrize("name", STAGE_CASES)
@pytest.mark.slow
def test_stages_stay_on_the_device(sharded, name):
    synchronizations = train_on_meta(sharded, method=name, backbone="conv4", **STAGE_CASES[name])
    assert synchronizations <= EXPECTED_SYNCHRONIZATIONS.get(name, set())


@pytest.mark.slow
def test_hub_backbone_is_fine_tuned_on_the_device(sharded, hub_model_directory):
    assert not train_on_meta(sharded, method="meta-baseline", backbone=str(hub_model_directory))


@pytest.mark.parametrize(
    "options",
    [
        *({"objective": name} for name in OBJECTIVES.list_names()),
        {"optimizer": "muon", "recipe": "backbone.downscaled_fraction=0.5, backbone.augmentation.erase_probability=1"},
        {"optimizer": "adamw", "recipe": "backbone.schedule.max_gradient_norm=1"},
    ],
    ids=lambda options: next(iter(options.values())),
)
def test_backbone_step_stays_on_the_device(sharded, options):
    assert not train_on_meta(sharded, method="support-only", backbone="conv4", **options)


@pytest.mark.parametrize(
    ("options", "graph_count"),
    [
        ({"preset": "paper"}, 1),  # the DropBlock rate changes at every step
        ({"preset": "quick"}, 2),  # for downscaled images, and then for whole ones
        *(
            ({"objective": name, "backbone": "conv4"}, int(OBJECTIVES.load(name).is_compilable))
            for name in OBJECTIVES.list_names()
            if name != "cross-entropy"
        ),
    ],
    ids=lambda value: next(iter(value.values())) if isinstance(value, dict) else None,
)
@pytest.mark.slow
def test_backbone_step_compiles_to_one_graph_for_each_image_size(sharded, monkeypatch, options, graph_count):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    def compile_function(self, steps, function):
        return torch.compile(function, backend=record_graph, fullgraph=True, dynamic=False)

    def compute_losses(self, title, iterate_losses, seed):
        assert len(list(iterate_losses(range(4)))) == 4
        raise InterruptedError  # skips saving

    torch.compiler.reset()
    monkeypatch.setattr(Device, "compile_for_steps", compile_function)
    monkeypatch.setattr(TrainingLoop, "run", compute_losses)
    with pytest.raises(InterruptedError):
        api.train(sharded.workspace, method="support-only", **{"preset": "smoke", "steps": 4} | options)
    assert len(graphs) == graph_count
