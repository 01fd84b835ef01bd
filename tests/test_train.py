"""The `train` command: training data, recipes, resuming and errors."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from auxbench.config.training import TrainConfig
from auxbench.model.runs.training_data.backbone_images import BackboneImages
from auxbench.model.training import loop
from auxbench.model.training.recipes import Preset
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace
from tests.helpers import (
    CHEETAH,
    IMAGES_PER_CLASS,
    SMOKE_EVAL_ARGS,
    SMOKE_TRAIN_ARGS,
    SPLITS,
    prune_entire_pool,
    read_weights,
)


def read_metadata(path):
    return json.loads(Path(path).with_suffix(".json").read_text())


@pytest.mark.slow
def test_backbone_loss_decreases(sharded):
    [checkpoint_path] = sharded.run_json("train", *SMOKE_TRAIN_ARGS, "--no-aux", "--steps", 40)
    losses = [point["loss"] for point in read_metadata(checkpoint_path)["curve"]]
    assert read_metadata(checkpoint_path)["classes"] == SPLITS["train"]
    assert min(losses[-3:]) < losses[0] * 0.6


@pytest.mark.parametrize("pseudo_classes", [1, 3, "all"])
def test_backbone_trains_only_on_allowed_classes(sharded, pseudo_classes):
    [checkpoint_path] = sharded.run_json(
        "train", *SMOKE_TRAIN_ARGS, "--method", "basic", "--level", 1, "--pseudo-classes", pseudo_classes
    )
    helper_classes = set(sharded.read_table("helpers").query("level == 1").name)
    allowed = set(sharded.read_table("level-1").query("allowed").wnid) - helper_classes
    classes = sharded.read_table("classes").query("split == 'train'")
    allowed -= {CHEETAH, *classes.wnids.explode()}
    ranked = sharded.read_table("neighbours").query("level == 1 and name in @classes.name")
    expected = allowed if pseudo_classes == "all" else set(ranked.query("rank <= @pseudo_classes").wnid)
    assert (
        set(read_metadata(checkpoint_path)["classes"]) == {*SPLITS["train"], *expected} <= {*SPLITS["train"], *allowed}
    )


def test_epoch_is_a_permutation_of_all_images(sharded_once):
    data = BackboneImages.from_config(BenchmarkData.open(Workspace(sharded_once.workspace), None), TrainConfig())
    batches = np.array(list(data.iterate_batches(12, 0, range(2 * data.image_count // 12))))
    first, second = np.split(batches.ravel(), 2)
    names = sharded_once.read_table("index").name
    assert len(set(first)) == data.image_count
    assert sorted(first) == sorted(second) != first.tolist() != second.tolist()
    assert [data.classes[label].name for label in data.get_labels(first)] == names[first].tolist()
    assert np.mean([names[batch].nunique() for batch in batches]) > 8.5


def test_quick_recipe_repeats_the_training_classes(sharded_once):
    data = BackboneImages.from_config(
        BenchmarkData.open(Workspace(sharded_once.workspace), None), TrainConfig(pseudo_classes="all")
    )
    train_image_count = len(SPLITS["train"]) * IMAGES_PER_CLASS
    assert data.image_count > 6 * train_image_count  # so the repeat count reaches its maximum
    epoch = np.concatenate(
        list(data.iterate_batches(12, 0, range((data.image_count + 3 * train_image_count) // 12), train_fraction=0.45))
    )
    expected_counts = [4 * IMAGES_PER_CLASS] * 6 + [IMAGES_PER_CLASS] * (len(data.classes) - 6)
    assert np.bincount(data.get_labels(epoch)).tolist() == expected_counts


def test_training_classes_repeat_three_times_with_a_small_pool(sharded):
    [checkpoint_path] = sharded.run_json(
        "train", "--preset", "quick", "--method", "basic", "--pseudo-classes", 1, "--steps", 1
    )
    data = BackboneImages.from_config(
        BenchmarkData.open(Workspace(sharded.workspace), None), TrainConfig(pseudo_classes=1)
    )
    training_fraction = read_metadata(checkpoint_path)["recipe"]["training_share"]
    epoch_size = data.image_count + 2 * 6 * IMAGES_PER_CLASS
    assert 6 < len(data.classes) <= 12
    epoch = np.concatenate(list(data.iterate_batches(epoch_size, 0, range(1), training_fraction)))
    expected_counts = [3 * IMAGES_PER_CLASS] * 6 + [IMAGES_PER_CLASS] * (len(data.classes) - 6)
    assert np.bincount(data.get_labels(epoch)).tolist() == expected_counts


@pytest.mark.slow
def test_long_recipe_trains_a_wider_network_with_separate_results(cli, sources):
    cli.build_levels(sources)
    cli.shard("--size", 16)

    def train_and_evaluate(preset):
        flags = ("--preset", preset, "--method", "prior", "--steps", 1, "--device", "cpu")
        checkpoint_path = cli.run_json("train", *flags)[0]
        [record] = cli.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "prior", "--shots", 1)
        return read_metadata(checkpoint_path)["backbone"], Path(checkpoint_path).stat().st_size, record["file"]

    backbones, sizes, results = zip(train_and_evaluate("quick"), train_and_evaluate("long"), strict=True)
    assert backbones == ("resnet-lite", "resnet-lite")
    assert sizes[1] / sizes[0] == pytest.approx(4, rel=0.02)
    assert results[0] != results[1]


@pytest.mark.slow
def test_quick_recipe_learns_and_resumes(sharded, tmp_path, monkeypatch):
    command = ("train", "--preset", "quick", "--no-aux", "--steps", 8, "--device", "cpu")
    uninterrupted = sharded.copy_to(tmp_path / "uninterrupted")
    losses = [point["loss"] for point in read_metadata(uninterrupted.run_json(*command)[0])["curve"]]
    assert losses[-1] < losses[0] / 2
    steps, original_step = [], torch.optim.SGD.step

    def step_and_interrupt(optimizer):
        steps.append(original_step(optimizer))
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(torch.optim.SGD, "step", step_and_interrupt)
    sharded.run_failing(*command)
    assert "Resuming" in sharded(*command).stderr
    assert read_weights(sharded) == read_weights(uninterrupted)


@pytest.mark.parametrize("stop_step", [4, 8], ids=["embedding", "method"])
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, None], ids=["ctrl-c", "sigterm", "crash"])
@pytest.mark.slow
def test_resumed_run_ends_with_the_same_weights(sharded, trained_once, monkeypatch, stop_step, stop_signal):
    steps, original_step = [], torch.optim.SGD.step

    def step_and_interrupt(optimizer):
        steps.append(original_step(optimizer))
        if len(steps) == stop_step:
            if stop_signal is None:
                raise OSError("No space left on device")
            signal.raise_signal(stop_signal)

    monkeypatch.setattr(torch.optim.SGD, "step", step_and_interrupt)
    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 60 if stop_signal else 0)
    assert "same command" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS)
    assert "Resuming" in sharded("train", *SMOKE_TRAIN_ARGS).stderr
    assert len(steps) == 6 + 3 + (stop_signal is None)
    assert read_weights(sharded) == read_weights(trained_once)


@pytest.mark.slow
def test_only_missing_stages_are_trained(trained):
    initial_weights = read_weights(trained)
    assert "Training" not in trained("train", *SMOKE_TRAIN_ARGS).stderr
    _, without_helpers = trained.run_json("train", *SMOKE_TRAIN_ARGS, "--no-helper")
    assert read_metadata(without_helpers)["helper_classes"] == 0
    assert len(read_weights(trained)) == len(initial_weights) + 1
    trained("train", *SMOKE_TRAIN_ARGS, "--seed", 1)
    assert len(set(read_weights(trained).values())) == len(initial_weights) + 3


def test_invalid_configuration_is_rejected_before_training(sharded):
    assert "too few: airliner (12)" in sharded.run_failing("train", "--preset", "quick")
    assert "--no-aux" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS, "--no-aux", "--method", "masking", status=2)
    assert "--level must be from 0 to 3" in sharded.run_failing("train", "--level", 4, status=2)
    assert "--device cpu" in sharded.run_failing("train", "--device", "cuda:99")
    assert not sharded.runs.exists()


@pytest.mark.slow
def test_empty_pool_fails_masking_and_reduces_other_methods_to_support_only(cli, mutable_sources):
    prune_entire_pool(mutable_sources)
    cli.build_levels(mutable_sources)
    cli.shard()
    assert "--max-prune" in cli.run_failing("train", *SMOKE_TRAIN_ARGS, "--level", 1)
    cli("train", *SMOKE_TRAIN_ARGS, "--level", 1, "--method", "prior")
    support_only, *others = cli.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 1)
    assert [record["method"] for record in others] == ["basic", "prior"]
    for record in others:
        assert (record["empty_pool_share"], record["gain_ci95"], record["accuracy"]) == (1, 0, support_only["accuracy"])


def test_corrupt_image_stops_training(sharded):
    row = sharded.read_table("index").iloc[3]
    with (sharded.shards / row.shard).open("r+b") as stream:
        stream.seek(row.offset + 60)
        stream.write(b"bad")
    assert f"{row.shard} is corrupt" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS)


def test_paper_preset_is_the_published_recipe():
    preset = Preset(TrainConfig(), "mini", 84)
    backbone, method = preset.build_backbone_recipe(6400), preset.build_episodic_recipe()
    assert (backbone.batch_size, backbone.schedule.steps, backbone.width) == (64, 100 * 100, 1)
    assert [
        backbone.schedule.learning_rate * backbone.schedule.get_lr_multiplier(step) for step in (0, 5999, 6000, 8000)
    ] == pytest.approx([0.05, 0.05, 0.005, 0.0005])
    assert Preset(TrainConfig(), "tiered", 84).build_backbone_recipe(6400).batch_size == 256
    assert (method.batch_size, method.schedule.steps) == (4, 300 * 200)
    assert [
        method.schedule.learning_rate * method.schedule.get_lr_multiplier(step) for step in (19_999, 20_000, 40_000)
    ] == pytest.approx([0.05, 0.005, 0.0005])


def test_loading_a_resume_file_executes_no_code(sharded, monkeypatch, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.SGD, "step", lambda _: signal.raise_signal(signal.SIGINT))
        sharded.run_failing("train", *SMOKE_TRAIN_ARGS)
    torch.save(PicklePayload(), next(sharded.runs.glob("*.resume.pt")))
    assert "Delete it" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS)
    assert not (tmp_path / "ran").exists()
