"""The `end-to-end` stage, which trains a backbone and a method together on episodes."""

import json
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.published import get_published_accuracy
from auxbench.shards.read import Shards
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, make_image, read_weights
from tests.test_distributed import read_logged_indices, run_forked_ranks
from tests.test_protocols import open_shards

TRAIN_ARGS = ("train", *SMOKE_TRAIN_ARGS, "--method")
EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1, "--method")
CUSTOM_METHOD = """
import torch
from auxbench.model.methods import Method, cosines

class Custom(Method):
    needs_training = True
    backbone_stages = ()
    method_stages = ("end-to-end",)
    defaults = {{"target": 1.0}}
    {attribute}

    def __init__(self, channels):
        super().__init__(channels)
        self.offset = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, batch):
        assert batch.present.any() == self.uses_pool
        assert batch.is_transductive == ("inductive" not in self.settings)
        return 10 * cosines(batch.queries, batch.support.sum(dim=2) + batch.pseudo.sum(dim=2))

    def compute_loss(self, batch, logits, labels):
        return super().compute_loss(batch, logits, labels) + (self.offset - self.options["target"]) ** 2

METHOD = Custom
"""


def read_metadata(weights_path):
    return json.loads(Path(weights_path).with_suffix(".json").read_text())


@pytest.fixture
def image_reads(monkeypatch):
    """The image indices of each read from the shards."""
    reads, read_images = [], Shards.read_images

    def record_and_read_images(shards, indices):
        reads.append(indices.tolist())
        return read_images(shards, indices)

    monkeypatch.setattr(Shards, "read_images", record_and_read_images)
    return reads


def test_backbone_belongs_to_its_method(sharded):
    backbone_path, _ = sharded.run_json(*TRAIN_ARGS, "protonet-episodic")
    assert read_metadata(backbone_path)["backbone"] == "conv4"
    [record] = sharded.run_json(*EVAL_ARGS, "protonet-episodic")
    assert record["embedding"] == Path(backbone_path).stem
    assert record["outside_knowledge"] == []
    assert "support-only is not trained" in sharded.run_failing(*EVAL_ARGS, "support-only")
    assert "matching-net is not trained" in sharded.run_failing(*EVAL_ARGS, "matching-net")


def test_fine_tuning_starts_from_the_shared_backbone_and_leaves_it_selected(trained):
    [before] = trained.run_json(*EVAL_ARGS, "support-only")
    backbone_path, _ = trained.run_json(*TRAIN_ARGS, "meta-baseline")
    assert read_metadata(backbone_path)["fine_tuned_from"] == before["embedding"]
    initial, tuned = map(
        safetensors.torch.load_file, (trained.runs / f"{before['embedding']}.safetensors", backbone_path)
    )
    name = next(name for name, tensor in initial.items() if tensor.ndim == 4)
    assert 0 < (tuned[name] - initial[name]).norm() < 0.1 * initial[name].norm()
    [after] = trained.run_json(*EVAL_ARGS, "support-only")
    [record] = trained.run_json(*EVAL_ARGS, "meta-baseline")
    assert (after["embedding"], record["embedding"]) == (before["embedding"], Path(backbone_path).stem)
    assert record["outside_knowledge"] == ["auxiliary-images"]


@pytest.mark.slow
def test_fine_tuned_pretrained_backbone_stays_marked(sharded, hub_model_directory):
    sharded(*TRAIN_ARGS, "feat", "--backbone", hub_model_directory)
    [record] = sharded.run_json(*EVAL_ARGS, "feat")
    assert record["pretrained"]


def test_steps_have_the_requested_shape_and_only_training_images(sharded, image_reads):
    sharded(*TRAIN_ARGS, "r2d2", "--steps", 2, "--ways", 3, "--shots", 2, "--recipe", "end_to_end.queries=4")
    shards = open_shards(sharded)
    train_indices, validation_indices = (
        {index for shard in shards.require_classes(split, names) for index in shard.list_image_indices()}
        for split, names in ((split, shards.benchmark.list_class_names(split)) for split in ("train", "val"))
    )
    step_reads = [indices for indices in image_reads if not validation_indices.issuperset(indices)]
    assert [len(indices) for indices in step_reads] == [3 * (2 + 4)] * 2
    assert all(map(train_indices.issuperset, step_reads))


@pytest.mark.parametrize(
    ("flags", "status", "message"), [(("--ways", 7), 2, "at most 6"), (("--shots", 12), 1, "13 images per class")]
)
def test_impossible_episodes_are_refused_before_any_training(sharded, flags, status, message):
    assert message in sharded.run_failing(*TRAIN_ARGS, "feat", *flags, status=status)
    assert not read_weights(sharded)


@pytest.mark.parametrize(
    ("attribute", "setting"),
    [("", "inductive"), ("uses_pool = True", "inductive"), ('settings = ("transductive",)', "transductive")],
)
def test_custom_method_gets_its_inputs_loss_and_options(sharded, tmp_path, attribute, setting):
    (path := tmp_path / "custom.py").write_text(CUSTOM_METHOD.format(attribute=attribute))
    _, method_path = sharded.run_json(*TRAIN_ARGS, path, "--option", "target=3", "--pseudo-shots", 2)
    assert safetensors.torch.load_file(method_path)["offset"] > 2
    [record] = sharded.run_json(*EVAL_ARGS, path, "--setting", setting)
    assert record["options"] == {"target": 3}
    assert record["outside_knowledge"] == (["auxiliary-images"] if "uses_pool" in attribute else [])
    path.write_text(path.read_text() + "# changed\n")
    assert "stale" in sharded.run_failing(*EVAL_ARGS, path, "--setting", setting)


@pytest.mark.slow
@pytest.mark.parametrize("class_name", ["banjo", "canoe"], ids=["train", "val"])
def test_changed_image_makes_the_checkpoint_stale(cli, mutable_sources, class_name):
    cli.build_levels(mutable_sources)
    cli.shard()
    cli(*TRAIN_ARGS, "protonet-episodic")
    make_image(class_name, 99).save(mutable_sources / "images" / class_name / f"{class_name}_00.png")
    cli.shard()
    assert "stale" in cli.run_failing(*EVAL_ARGS, "protonet-episodic")


def test_resumed_run_ends_with_the_same_weights(sharded, tmp_path, monkeypatch):
    (uninterrupted := sharded.copy_to(tmp_path / "uninterrupted"))(*TRAIN_ARGS, "relation-net")
    steps, original_step = [], torch.optim.Adam.step

    def step_and_interrupt(optimizer):
        steps.append(original_step(optimizer))
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(torch.optim.Adam, "step", step_and_interrupt)
    sharded.run_failing(*TRAIN_ARGS, "relation-net")
    assert "Resuming from step 4" in sharded(*TRAIN_ARGS, "relation-net").stderr
    assert read_weights(sharded) == read_weights(uninterrupted)


@pytest.mark.slow
def test_two_ranks_divide_the_episodes_and_average_the_gradients(sharded, tmp_path):
    # MAML normalizes each episode separately, so without augmentation the division changes no gradient.
    recipe = "end_to_end={augmentation={crop_padding=0,flip_probability=0.0,colour_jitter=0.0},schedule.log_count=1}"
    command = (*TRAIN_ARGS, "maml", "--steps", 2, "--batch-size", 2, "--optimizer", "sgd", "--recipe", recipe)
    command += ("--option", "inner-steps=1")
    backbone_path, _ = sharded.copy_to(tmp_path / "single").run_json(*command)
    run_forked_ranks(sharded, *command)
    first, second = (read_logged_indices(sharded, rank)[0] for rank in (0, 1))
    assert len(first) == len(second) == 5 * (1 + 2)
    assert first != second
    expected, actual = map(safetensors.torch.load_file, (backbone_path, sharded.runs / Path(backbone_path).name))
    for name in (name for name in expected if name.endswith(("weight", "bias"))):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("backbone", "expected"), [("conv4", 55.5), ("resnet12", None)])
def test_published_accuracy_is_given_only_for_conv4(sharded, backbone, expected):
    sharded(*TRAIN_ARGS, "protonet-episodic", "--steps", 1, "--backbone", backbone)
    [record] = sharded.run_json(*EVAL_ARGS, "protonet-episodic")
    record |= {"queries": 15, "target_images": 60_000, "benchmark": record["benchmark"] | {"dataset": "cifar-fs"}}
    assert get_published_accuracy(ResultRecord.from_json(record), 1) == expected


def test_filters_of_a_custom_method_are_not_rescaled_by_muon(sharded, tmp_path):
    source = CUSTOM_METHOD.format(attribute="").replace("torch.tensor(2.0)", "torch.zeros(1, 1, 1, 1)")
    (path := tmp_path / "custom.py").write_text(source.replace("(self.offset -", "(self.offset.sum() -"))
    _, method_path = sharded.run_json(*TRAIN_ARGS, path, "--preset", "quick", "--steps", 2)
    assert 0 < safetensors.torch.load_file(method_path)["offset"].item() < 0.02


def test_suggested_command_omits_the_options_of_the_shared_backbone(trained):
    message = trained.run_failing(*EVAL_ARGS, "maml")
    assert "--method maml" in message
    assert "--steps" not in message


def test_the_shared_checkpoint_id_selects_the_method_and_its_backbone(sharded):
    checkpoint_id = Path(sharded.run_json(*TRAIN_ARGS, "protonet-episodic")[0]).stem.rpartition("-")[2]
    command = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1, "--checkpoint", checkpoint_id[:6])
    assert [record["method"] for record in sharded.run_json(*command)] == ["protonet-episodic"]
    (record,) = sharded.run_json(*command, "--method", "support-only")
    assert record["embedding"] == f"embedding-{checkpoint_id}"
