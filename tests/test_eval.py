"""The `eval` command: statistics, the feature cache, checkpoint selection and errors."""

import json
import shutil
import statistics

import numpy as np
import pytest
import torch
from PIL import Image

from auxbench.model.features import store
from auxbench.model.nn.device import Device
from auxbench.model.runs.checkpoints import BackboneCheckpoint
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, make_image


def list_evaluations(records):
    return [(record["method"], record["level"], record["shots"]) for record in records]


def test_records_contain_the_statistics_of_their_episodes(trained):
    records = trained.run_json("eval", *SMOKE_EVAL_ARGS)
    assert list_evaluations(records) == [
        (method, 0, shots) for shots in (1, 5) for method in ("support-only", "basic", "masking")
    ]
    results = [json.loads(path.read_text()) for path in trained.workspace.glob("results/*")]
    saved_records = {(result["method"], result["shots"]): result for result in results}
    table = trained("eval", *SMOKE_EVAL_ARGS).stdout
    for record in records:
        assert record.items() <= saved_records[record["method"], record["shots"]].items()
        accuracies, baseline = (
            saved_records[method, record["shots"]]["episode_accuracies"]
            for method in (record["method"], "support-only")
        )
        for values, mean_key, interval_key in (
            (accuracies, "accuracy", "ci95"),
            (np.subtract(accuracies, baseline).tolist(), "gain", "gain_ci95"),
        ):
            expected = statistics.mean(values), 1.96 * statistics.stdev(values) / 20**0.5
            assert (record[mean_key], record[interval_key]) == pytest.approx(expected, abs=1e-3)
        assert f"{record['accuracy']:.2f} ± {record['ci95']:.2f}" in table
    assert len(list(trained.workspace.glob("results/*"))) == 6


def test_accuracy_matches_a_reference_loop_over_the_source_files(trained, sources, tmp_path):
    trained("episodes", "--out", tmp_path / "e.jsonl", "--episodes", 20, "--queries", 4, "--shots", 2)
    [record] = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "basic", "--shots", 2)
    backbone = BackboneCheckpoint(trained.runs, record["embedding"]).load(Device("cpu"))

    def embed_images(directory, names):
        pixels = torch.tensor(np.array([Image.open(sources / directory / name) for name in names]))
        with torch.no_grad():
            return backbone((pixels.permute(0, 3, 1, 2) - 127.5) / 64).flatten(1)

    correct = []
    for episode in map(json.loads, (tmp_path / "e.jsonl").read_text().splitlines()):
        pairs = zip(episode["support"], episode["pseudo_shots"], strict=True)
        centroids = torch.stack(
            [
                torch.cat([embed_images("images", support), embed_images("pool", pseudo)]).mean(0)
                for support, pseudo in pairs
            ]
        )
        for way, names in enumerate(episode["queries"]):
            similarities = torch.cosine_similarity(embed_images("images", names)[:, None], centroids, dim=-1)
            correct += (similarities.argmax(1) == way).tolist()
    assert record["accuracy"] == pytest.approx(100 * np.mean(correct), abs=2)  # bfloat16 may flip a near tie


@pytest.mark.slow
def test_each_image_is_embedded_once_and_results_do_not_depend_on_the_cache(trained, monkeypatch):
    trained("eval", *SMOKE_EVAL_ARGS, "--episodes", 2, "--seed", 9)
    expected = trained.run_json("eval", *SMOKE_EVAL_ARGS)
    assert "Embedding" not in trained("eval", *SMOKE_EVAL_ARGS).stderr
    [keys_path] = trained.runs.glob("features/*.keys")
    assert len(np.unique(np.fromfile(keys_path, "<u8"))) == keys_path.stat().st_size // 8

    maps_path = keys_path.with_suffix(".maps")
    maps_path.write_bytes(maps_path.read_bytes()[:5000])
    monkeypatch.setattr(store, "MAX_IN_MEMORY_BYTES", 0)
    assert trained.run_json("eval", *SMOKE_EVAL_ARGS) == expected

    shutil.rmtree(keys_path.parent)
    monkeypatch.setenv("AUXBENCH_FEATURE_CACHE_GB", "0.0001")
    assert trained.run_json("eval", *SMOKE_EVAL_ARGS) == expected
    assert 0 < maps_path.stat().st_size <= 100_000


def test_latest_checkpoint_with_a_matching_shot_count_is_selected(trained):
    def list_trained_shots():
        records = trained.run_json(
            "eval", *SMOKE_EVAL_ARGS, "--method", "masking", "--shots", 1, "--shots", 2, "--shots", 5
        )
        return [record["trained_shots"] for record in records]

    assert list_trained_shots() == [1, 1, 1]
    trained("train", *SMOKE_TRAIN_ARGS, "--shots", 5)
    assert list_trained_shots() == [1, 5, 5]


def test_explicit_methods_and_levels_are_required_and_defaults_are_optional(trained, sharded):
    assert "auxbench train" in sharded.run_failing("eval")
    trained("train", *SMOKE_TRAIN_ARGS, "--level", 1, "--method", "basic")
    assert list_evaluations(trained.run_json("eval", *SMOKE_EVAL_ARGS, "--level", 1, "--shots", 1)) == [
        ("support-only", 1, 1),
        ("basic", 1, 1),
    ]
    assert list_evaluations(trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "masking", "--shots", 1)) == [
        ("masking", 0, 1)
    ]
    assert "--method masking --level 1" in trained.run_failing("eval", "--method", "masking", "--level", 1)
    assert "level 2" in trained.run_failing("eval", "--level", 0, "--level", 2)


def test_episodes_that_exceed_the_data_are_rejected(trained):
    assert "too few: beagle (12)" in trained.run_failing("eval")
    assert "5 classes, too few for 6 ways" in trained.run_failing("eval", *SMOKE_EVAL_ARGS, "--ways", 6)
    trained("neighbours", "--ways", 3)
    assert "--ways 5" in trained.run_failing("eval", *SMOKE_EVAL_ARGS, "--method", "basic")
    assert not (trained.workspace / "results").exists()


@pytest.mark.slow
def test_checkpoint_is_stale_only_if_its_training_data_changes(trained, mutable_sources):
    make_image("new").save(mutable_sources / "images" / "violin" / "new.png")
    trained.shard("--images", mutable_sources / "images")
    assert len(trained.run_json("eval", *SMOKE_EVAL_ARGS)) == 6
    make_image("newer").save(mutable_sources / "images" / "canoe" / "new.png")
    trained.shard()
    result = trained("eval", *SMOKE_EVAL_ARGS)
    assert ("masking" in result.stdout, "basic" in result.stdout, "stale" in result.stderr) == (False, True, True)
    make_image("newest").save(mutable_sources / "images" / "banjo" / "new.png")
    trained.shard()
    assert "stale" in (message := trained.run_failing("eval", *SMOKE_EVAL_ARGS))
    assert "--preset smoke --steps 6" in message


def test_corrupt_weights_and_newer_formats_are_rejected(trained):
    next(trained.runs.glob("embedding-*.safetensors")).write_bytes(b"junk")
    assert "is corrupt" in trained.run_failing("eval", *SMOKE_EVAL_ARGS)
    path = trained.manifests / "benchmark.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 99'))
    assert "Upgrade auxbench" in trained.run_failing("eval", *SMOKE_EVAL_ARGS)


@pytest.mark.slow
def test_feature_cache_is_separate_for_each_map_shape(trained):
    [checkpoint] = trained.runs.glob("embedding-*.safetensors")

    def evaluate_at_size(size):
        trained.shard("--size", size)
        trained("train", "--backbone", checkpoint, "--method", "basic")
        return trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "basic", "--shots", 1)

    evaluate_at_size(32)
    records = evaluate_at_size(48)
    shutil.rmtree(trained.runs / "features")
    assert records == evaluate_at_size(48)


def test_backbone_directory_name_works_from_any_working_directory(sharded, hub_model_directory, monkeypatch, tmp_path):
    monkeypatch.chdir(hub_model_directory.parent)
    sharded("train", "--backbone", hub_model_directory.name, "--method", "basic")
    expected = sharded.run_json("eval", *SMOKE_EVAL_ARGS)
    monkeypatch.chdir(tmp_path)
    assert sharded.run_json("eval", *SMOKE_EVAL_ARGS) == expected
    assert {stage["status"] for stage in sharded.run_json("status")["benchmarks"]["toy"]} == {"done"}
    sharded("train", *SMOKE_TRAIN_ARGS, "--no-aux")


def test_feature_mean_needs_training_classes(cli, mutable_sources, hub_model_directory):
    path = mutable_sources / "classes.csv"
    path.write_text("\n".join(line for line in path.read_text().splitlines() if not line.endswith(",train")))
    cli.build_levels(mutable_sources)
    cli.shard()
    cli("train", "--backbone", hub_model_directory, "--method", "basic")
    message = cli.run_failing("eval", *SMOKE_EVAL_ARGS, "--method", "simpleshot")
    assert "simpleshot subtracts the mean feature of the training classes, and toy has none" in message
    records = cli.run_json("eval", *SMOKE_EVAL_ARGS, "--setting", "transductive", "--shots", 1, "--episodes", 2)
    assert {record["method"] for record in records} == {
        "support-only",
        "alpha-tim",
        "basic",
        "pt-map",
        "soft-kmeans",
        "tim",
    }
