"""What determines a training reaches its checkpoint, its cached features and its marks, and bad input fails early."""

import json
import shutil

import pytest
import torch
from transformers.integrations import hub_kernels

from auxbench import api
from auxbench.errors import AuxbenchError, UsageError
from auxbench.model.nn.hub import load_hub_model
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, read_weights
from tests.text_models import save_tiny_sentence_model, save_tiny_siglip

TRAIN_ARGS = ("train", *SMOKE_TRAIN_ARGS, "--steps", 2, "--method-steps", 2)
BACKBONE_ARGS = (*TRAIN_ARGS, "--method", "support-only")
EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1)
IMPORTS = """
import torch
from torch import nn
from auxbench.model.methods import Method, cosines
from auxbench.model.methods.meta_inc import MetaInc
from auxbench.model.training.objectives.cross_entropy import CrossEntropy

def load_convolution():
    convolution = nn.Conv2d(3, 4, 8, 8)
    convolution.weight.data = torch.load(__file__ + ".pt")
    return convolution
"""
SCALED_NETWORK = """
class BACKBONE(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 8, 8)

    def forward(self, images):
        return super().forward(images) * (1 if self.training else {evaluation_scale})
"""
PARTLY_LOADED_NETWORK = "BACKBONE = lambda: nn.Sequential(load_convolution(), nn.Conv2d(4, 64, 3))"
DISTILLATION = """
class OBJECTIVE(CrossEntropy):
    def __init__(self, channels, class_count):
        super().__init__(channels, class_count)
        self.teacher = load_convolution()
"""
IN_PLACE_METHOD = """
class METHOD(Method):
    needs_training = True

    def __init__(self, channels):
        super().__init__(channels)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return (self.scale * cosines(batch.queries, batch.support.sum(dim=2))).exp().mul_(2)
"""
LAZY_LAYERS = """
class METHOD(Method):
    needs_training = True

    def __init__(self, channels):
        super().__init__(channels)
        self.projection = nn.LazyLinear(8)

class OBJECTIVE(CrossEntropy):
    def __init__(self, channels, class_count):
        super().__init__(channels, class_count)
        self.head = nn.LazyLinear(class_count)
"""


@pytest.fixture
def write_code(tmp_path):
    def write_source(source):
        (path := tmp_path / "custom.py").write_text(IMPORTS + source)
        return path

    return write_source


def test_edit_that_changes_only_evaluation_does_not_reuse_cached_features(sharded, write_code):
    accuracies = []
    for evaluation_scale in (1, 0):
        path = write_code(SCALED_NETWORK.format(evaluation_scale=evaluation_scale))
        sharded(*BACKBONE_ARGS, "--backbone", path)
        accuracies.append(sharded.run_json(*EVAL_ARGS, "--method", "support-only", "--backbone", path)[0]["accuracy"])
    assert accuracies[0] > 50
    assert accuracies[1] == 20


@pytest.mark.parametrize(("flag", "source"), [("--backbone", PARTLY_LOADED_NETWORK), ("--objective", DISTILLATION)])
def test_loaded_weights_are_marked_and_fingerprinted(sharded, write_code, flag, source):
    path = write_code(source)
    for seed in (0, 1):
        torch.save(torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(seed)), f"{path}.pt")
        sharded(*BACKBONE_ARGS, "--backbone", "conv4", flag, path)
    assert len(read_weights(sharded)) == 2
    backbone_flags = (flag, path) if flag == "--backbone" else ()
    [record] = sharded.run_json(*EVAL_ARGS, "--method", "support-only", *backbone_flags)
    assert "pretrained-image-model" in record["outside_knowledge"]


@pytest.mark.parametrize("stage", ["meta-training", "pretraining"])
def test_option_of_an_incremental_subclass_becomes_the_default_of_eval(sharded, write_code, stage):
    path = write_code(
        f"class METHOD(MetaInc):\n  defaults = MetaInc.defaults | {{'margin': 0}}\n  backbone_stages = ({stage!r},)"
    )
    sharded(*TRAIN_ARGS, "--method", path, "--backbone", "conv4", "--option", "margin=3")
    assert sharded.run_json(*EVAL_ARGS, "--method", path)[0]["options"]["margin"] == 3


def test_meta_training_does_not_adapt_a_copy_of_the_backbone(sharded):
    for flags in ((), ("--option", "adaptation-steps=1")):
        sharded(*TRAIN_ARGS, "--method", "s2i", "--backbone", "conv4", *flags)
    backbones = [weights for name, weights in read_weights(sharded).items() if name.startswith("embedding")]
    assert (len(backbones), len(set(backbones))) == (3, 2)  # the pre-trained one, and two equal meta-trained ones


@pytest.mark.slow
def test_fine_tuned_backbone_leaves_the_space_of_its_text_tower(sharded, tmp_path):
    flags = ("--method", "meta-baseline", "--backbone", save_tiny_siglip(tmp_path / "siglip"))
    fine_tuned_path, _ = sharded.run_json(*TRAIN_ARGS, *flags)
    sharded(*BACKBONE_ARGS, "--backbone", fine_tuned_path)
    for flags in ((), ("--checkpoint", fine_tuned_path)):
        assert "after fine-tuning" in sharded.run_failing(*EVAL_ARGS, "--method", "zero-shot", *flags, status=2)


def test_backbone_fine_tuned_with_text_keeps_that_mark_under_another_method(sharded, write_code, tmp_path):
    path = write_code(
        "from auxbench.model.methods.meta_baseline import MetaBaseline\nclass METHOD(MetaBaseline): inputs = ('text',)"
    )
    flags = ("--method", path, "--backbone", "conv4", "--text-model", save_tiny_sentence_model(tmp_path / "bert"))
    fine_tuned_path, _ = sharded.run_json(*TRAIN_ARGS, *flags)
    [record] = sharded.run_json(*EVAL_ARGS, "--method", "support-only", "--checkpoint", fine_tuned_path)
    assert "text-model" in record["outside_knowledge"]


def test_model_config_cannot_name_a_kernel_repository(hub_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: pytest.fail(f"requested the code in {name}"))
    entry = {"attn_implementation": "example/attention"}
    config_path = shutil.copytree(hub_model_directory, tmp_path / "model") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | entry))
    assert load_hub_model(str(config_path.parent))[0].channels == 32


@pytest.mark.parametrize(
    ("method", "recipe", "message"),
    [
        ("ms-kmeans", "episodic.regularization.dropblock=0.1", "has no DropBlock layer"),
        ("masking", "episodic.validation_episodes=1_000_000_000_000", "episodic.validation_episodes"),
        ("meta-inc", "pretraining.train_fraction=0.5", "does not apply"),
        ("masking", "backbone.has_separate_unlabelled_set=true", "Unknown recipe key"),
    ],
)
def test_recipe_key_that_cannot_apply_is_refused_before_any_training(sharded, method, recipe, message):
    assert message in sharded.run_failing(*TRAIN_ARGS, "--method", method, "--recipe", recipe, status=2)
    assert not read_weights(sharded)


def test_callback_must_be_callable(sharded):
    with pytest.raises(UsageError, match="`callback` must be a function"):
        api.train(sharded.workspace, preset="smoke", steps=1, callback=[print])


def test_in_place_operation_that_breaks_the_backward_pass_is_explained(trained, write_code):
    path = write_code(IN_PLACE_METHOD)
    assert "Remove an in-place operation" in trained.run_failing("train", *SMOKE_TRAIN_ARGS, "--method", path)
    with pytest.raises(AuxbenchError, match="gradients: The backward pass failed"):
        api.check_method(path)


@pytest.mark.parametrize("flag", ["--method", "--objective"])
def test_lazy_layer_is_refused(sharded, write_code, flag):
    message = sharded.run_failing(*BACKBONE_ARGS, flag, write_code(LAZY_LAYERS), status=2)
    assert "belongs to a lazy layer" in message
