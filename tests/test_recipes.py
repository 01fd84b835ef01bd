"""Overriding a preset by flag and by `--recipe`, and observing the training."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from auxbench import api
from auxbench.config.training import TrainConfig
from auxbench.model.methods.masking import Masking
from auxbench.model.nn.backbones.resnet12 import ResNet12
from auxbench.model.nn.layers import DropBlock, RecipeDropout
from auxbench.model.nn.transforms import Augmentation, augment_pixels, normalize_pixels
from auxbench.model.training.optimizers import build_optimizers
from auxbench.model.training.recipes import Preset
from auxbench.pipeline.load import load_pipeline
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS

TRAIN_BACKBONE = ("train", *SMOKE_TRAIN_ARGS, "--method", "support-only", "--steps", 2)
EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1)
METHOD_WITH_LOSS = """
import torch
from auxbench.model.methods.support_only import SupportOnly

class Custom(SupportOnly):
    needs_training = True
    defaults = {"target_value": 0, "size": 1}

    def __init__(self, channels):
        super().__init__(channels)
        self.value = torch.nn.Parameter(torch.zeros(int(self.options["size"])))

    def compute_loss(self, batch, logits, labels):
        assert batch.support.shape[1] == 3
        return -self.options["target_value"] * self.value.sum()

METHOD = Custom
"""


def build_backbone_recipe(**options):
    return Preset(TrainConfig(**options), "cifar-fs", 32).build_backbone_recipe(6400)


def test_flags_override_the_recipe_which_overrides_the_preset():
    recipe = build_backbone_recipe(
        recipe="backbone={batch_size=10, label_smoothing=0.2, schedule={epochs=3, learning_rate=1}}", batch_size=100
    )
    assert (recipe.batch_size, recipe.label_smoothing) == (100, 0.2)
    assert (recipe.schedule.steps, recipe.schedule.learning_rate, recipe.schedule.milestones) == (192, 1, (0.6, 0.8))


def test_overrides_that_equal_the_preset_keep_its_fingerprint():
    same = build_backbone_recipe(preset="quick", learning_rate=0.15, optimizer="muon", weight_decay=5e-4)
    assert same.to_json() == build_backbone_recipe(preset="quick").to_json()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preset": "quick", "learning_rate": 0.3}, [("Muon", 0.12), ("SGD", 0.3)]),
        ({"preset": "quick", "optimizer": "adam"}, [("Adam", 0.001)]),
        ({"optimizer": "adamw", "learning_rate": 0.01}, [("AdamW", 0.01)]),
        ({"optimizer": "muon"}, [("Muon", 0.06), ("SGD", 0.15)]),
    ],
)
def test_optimizer_and_learning_rate(options, expected):
    optimizers = build_optimizers(torch.nn.Conv2d(1, 1, 1), build_backbone_recipe(weight_decay=0, **options).schedule)
    assert [(type(optimizer).__name__, optimizer.defaults["lr"]) for optimizer in optimizers] == expected
    assert optimizers[-1].defaults["weight_decay"] == 0


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ('shape="constant"', [1, 1, 1, 1]),
        ('shape="linear", warmup_fraction=0.5', [0.25, 0.75, 0.75, 0.25]),
        ('shape="cosine", warmup_fraction=0', [0.96194, 0.69134, 0.30866, 0.03806]),
        ("decay_count=2, decay_factor=0.5", [1, 1, 0.5, 0.5]),
    ],
)
def test_schedule_shape_replaces_the_milestones_of_the_preset(keys, expected):
    schedule = build_backbone_recipe(recipe=f"backbone.schedule={{steps=4, {keys}}}").schedule
    assert list(map(schedule.get_lr_multiplier, range(4))) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("learning_rate=1", "Did you mean 'backbone.schedule.learning_rate'"),
        ("backbone.learning_rate=1", "Did you mean 'backbone.schedule.learning_rate'"),
        ("epochs=1", "Did you mean 'backbone.schedule.epochs'"),
        ("bakbone.width=1", "Did you mean 'backbone'"),
        ("backbone.augmentation.color_jitter=0", "Did you mean 'backbone.augmentation.colour_jitter'"),
        ("backbone.schedule.learning_rate=-1", "backbone.schedule.learning_rate: Input should be greater than 0"),
        ("backbone.schedule.learning_rate=nan", "backbone.schedule.learning_rate cannot be nan"),
        ("backbone.schedule.milestones=[60]", "backbone.schedule.milestones: Input should be less than 1"),
        ('backbone.schedule.optimizer="lion"', "backbone.schedule.optimizer: Input should be"),
        ('backbone.batch_size="8"', "backbone.batch_size: Input should be a valid integer"),
        ("backbone.schedule={steps=1, epochs=1}", "both backbone.schedule.steps and backbone.schedule.epochs"),
        ("backbone.schedule.epochs=0.5", "backbone.schedule.epochs must be an integer"),
        ("backbone.schedule.decay_count=2", "backbone.schedule.decay_factor is required"),
        ("backbone.schedule=1", "backbone.schedule must be a table"),
        ('backbone.objective="loss.py"', "Unknown recipe key 'backbone.objective'"),
        ("backbone.schedule.shape=cosine", "quote strings"),
        ("missing.toml", "Cannot read missing.toml"),
    ],
)
def test_invalid_recipe_names_the_key(recipe, message):
    with pytest.raises(api.AuxbenchError) as error:
        build_backbone_recipe(recipe=recipe)
    assert message in str(error.value)


def test_augmentation_can_be_turned_off_and_erases_a_square():
    pixels = torch.randint(100, (8, 16, 16, 3), dtype=torch.uint8)
    disabled = {"crop_padding": 0, "flip_probability": 0, "colour_jitter": 0}
    assert torch.equal(augment_pixels(pixels, Augmentation(**disabled)), normalize_pixels(pixels))
    erased_counts = (augment_pixels(pixels, Augmentation(**disabled, erase_probability=1))[:, 0] == 0).sum(dim=(1, 2))
    assert 16 <= erased_counts.min() <= erased_counts.max() <= 64  # a corner clips the 8 x 8 square to 4 x 4


def test_paper_preset_has_the_regularization_of_the_authors_code():
    preset = Preset(TrainConfig(), "mini", 84)
    backbone, method = ResNet12(84, 0.1), Masking(8)
    for network, recipe in ((backbone, preset.build_backbone_recipe(640)), (method, preset.build_episodic_recipe())):
        recipe.regularization.configure_layers(network)
        recipe.regularization.set_step(network, 9_999)
    assert [type(block[-1]) for block in backbone.blocks] == [RecipeDropout, RecipeDropout, DropBlock, DropBlock]
    assert [block[-1].p for block in backbone.blocks[:2]] == [0.1, 0.1]
    layers = [module for network in (backbone, method) for module in network.modules() if isinstance(module, DropBlock)]
    assert [layer.drop_rate * layer.rate_multiplier.item() for layer in layers] == pytest.approx([0.025] * 5)
    torch.manual_seed(0)
    assert (layers[0](torch.ones(200, 50, 5, 5)) == 0).float().mean().item() == pytest.approx(0.025, abs=0.005)


@pytest.mark.slow
def test_result_holds_the_recipe_content_and_reproduces_the_checkpoint(sharded, tmp_path):
    (path := tmp_path / "recipe.toml").write_bytes(b'\xef\xbb\xbf[backbone.schedule]\r\nshape = "constant"\r\n')
    default = sharded.run_json(*TRAIN_BACKBONE)
    changed = sharded.run_json(*TRAIN_BACKBONE, "--recipe", path, "--optimizer", "adam")
    assert changed != default
    path.unlink()
    [record] = sharded.run_json(*EVAL_ARGS, "--method", "support-only")
    training = record["training"]
    assert (training["recipe"], training["optimizer"]) == ('backbone.schedule.shape="constant"', "adam")
    assert api.train(sharded.workspace, method="support-only", device="cpu", **training) == list(map(Path, changed))


@pytest.mark.slow
def test_method_loss_ways_and_options_reach_training_and_evaluation(trained, tmp_path):
    (path := tmp_path / "custom.py").write_text(METHOD_WITH_LOSS)
    recipe = 'episodic.schedule={shape="constant", weight_decay=0}'
    arguments = ("train", *SMOKE_TRAIN_ARGS, "--method", path, "--ways", 3, "--method-steps", 1, "--recipe", recipe)
    options = ("--option", "target-value=4", "--option", "size=2")
    _, checkpoint = trained.run_json(*arguments, *options, "--method-learning-rate", 0.5)
    assert safetensors.torch.load_file(checkpoint)["value"].tolist() == [2, 2]  # one step of 0.5 x 4
    [record] = trained.run_json(*EVAL_ARGS, "--method", path)
    assert record["options"] == {"target_value": 4, "size": 2}
    [record] = trained.run_json(*EVAL_ARGS, "--method", path, "--option", "target-value=1")
    assert record["options"] == {"target_value": 1, "size": 2}
    assert trained.run_json(*arguments, *options[:2], "--method-learning-rate", 0.5)[1] != checkpoint
    [baseline] = trained.run_json(*EVAL_ARGS, "--method", "support-only")
    assert not baseline["training"].keys() & {"ways", "option", "recipe", "method_learning_rate"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--ways", 3), "--ways applies to training on episodes"),
        (("--method-learning-rate", 1), "Use --learning-rate"),
        (("--option", "c=1"), "Pass the option to `eval`"),
        (("--recipe", "episodic.queries=1"), "reads [episodic]"),
        (("--backbone", "resnet20", "--recipe", "backbone.regularization.dropout=0.1"), "no RecipeDropout layer"),
        (("--method", "masking", "--ways", 900), "--ways must be at most"),
        (("--method", "meta-inc", "--objective", "mixup"), "--objective does not apply to meta-inc"),
        (("--backbone", "owner/model", "--learning-rate", 1), "use --method-learning-rate"),
    ],
)
def test_override_that_no_stage_can_apply_is_refused(sharded, flags, message):
    assert message in sharded.run_failing(*TRAIN_BACKBONE, *flags, status=2)
    assert not list(sharded.runs.glob("*.safetensors"))


@pytest.mark.slow
def test_callback_and_tensorboard_receive_the_recorded_losses(sharded, tmp_path):
    events, options = [], {"preset": "smoke", "steps": 2, "method_steps": 1, "device": "cpu"}
    backbone, _ = api.train(sharded.workspace, callback=events.append, tensorboard=tmp_path / "logs", **options)
    losses = [point["loss"] for point in json.loads(backbone.with_suffix(".json").read_text())["curve"]]
    assert [(event.stage, event.step) for event in events] == [("backbone", 1), ("backbone", 2), ("episodic", 1)]
    assert [event.metrics["loss"] for event in events[:2]] == losses
    assert events[2].metrics.keys() == {"loss", "validation", "learning_rate"}
    scalars = EventAccumulator(str(tmp_path / "logs" / backbone.stem)).Reload().Scalars("backbone/loss")
    assert [scalar.value for scalar in scalars] == pytest.approx(losses)
    assert "tensorboard" not in (sharded.runs / "trained.json").read_text()


def test_pipeline_sweeps_training_keys_and_keeps_top_level_ways_and_option_for_eval(tmp_path):
    (path := tmp_path / "pipeline.toml").write_text("""
        dataset = "cifar-fs"
        ways = 3
        option = "c=2"
        backbone = "resnet20"
        learning-rate = [0.1, 0.2]
        [train]
        option = ["size=1", "size=2"]
        recipe.backbone.schedule.shape = "cosine"
    """)
    experiments = load_pipeline(str(path), [], tmp_path).experiments
    trainings = [training for experiment in experiments for training in experiment.trainings]
    assert {(training.learning_rate, training.options["size"]) for training in trainings} == {
        (rate, size) for rate in (0.1, 0.2) for size in (1, 2)
    }
    assert (trainings[0].ways, trainings[0].recipe) == (None, 'backbone.schedule.shape="cosine"')
    evaluation = experiments[0].evaluation
    assert (evaluation.ways, evaluation.options, evaluation.backbone) == (3, {"c": 2}, ())


@pytest.mark.parametrize("key", ["backbone", "objective", "eval.backbone"])
def test_pipeline_file_cannot_name_code(tmp_path, key):
    (path := tmp_path / "pipeline.toml").write_text(f'dataset = "cifar-fs"\n{key} = "code.py"')
    with pytest.raises(api.UsageError, match="can execute code"):
        load_pipeline(str(path), [], tmp_path)
