"""Benchmarks without a pool, and methods that do not use the pool of a benchmark."""

import shutil

import pytest

from auxbench import api
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, SPLITS, make_class_files, write_files

EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1)


@pytest.fixture
def part_images(sources, tmp_path):
    """The usual classes in split directories, under names that are not in WordNet."""
    for split, names in SPLITS.items():
        for name in names:
            shutil.copytree(sources / "images" / name, tmp_path / "parts" / split / f"part-{name[:3]}-17")
    return tmp_path / "parts"


def test_every_command_runs_on_classes_that_wordnet_lacks(cli, part_images):
    assert "With --no-aux" in cli.run_failing("build-levels", "--dataset", "toy", "--images", part_images)
    assert "and no pool" in cli("build-levels", "--dataset", "toy", "--images", part_images, "--no-aux").stdout
    assert cli.run_json("build-levels", "--dataset", "toy")["pool_classes"] == 0  # the flag is remembered
    cli("shard", "--size", 32, "--workers", 1)  # no word vectors are downloaded
    assert set(cli.read_table("index").split) == {"train", "val", "test"}
    cli("train", *SMOKE_TRAIN_ARGS)
    [record] = cli.run_json(*EVAL_ARGS)
    assert record["method"] == "support-only" and record["accuracy"] > 50
    assert not cli.run_json("audit")["spoiled"]
    cli("report")
    assert "support-only" in (cli.workspace / "report.html").read_text()
    for arguments in (("status",), ("verify",), ("neighbours",)):
        cli(*arguments)
    for arguments in (("train", *SMOKE_TRAIN_ARGS, "--method", "prior"), (*EVAL_ARGS, "--method", "basic")):
        assert "has no pool" in cli.run_failing(*arguments)
    assert "WordNet, which lacks part_" in cli.run_failing(*EVAL_ARGS, "--hard", "--ways", 2)
    assert "built with --no-aux" in cli.run_failing("shard", "--aux", part_images, status=2)
    assert len(api.episode_dataset(cli.workspace, episodes=2, queries=2)[0]["labels"]) == 10


def test_episodes_and_accuracy_equal_those_of_the_benchmark_with_a_pool(sharded, sources):
    sharded("train", *SMOKE_TRAIN_ARGS, "--no-aux")
    [expected] = sharded.run_json(*EVAL_ARGS)
    inputs = ("--classes", sources / "classes.csv", "--images", sources / "images")
    sharded("build-levels", "--dataset", "toy", "--name", "plain", *inputs, "--no-aux")
    sharded("shard", "--size", 32, "--workers", 1)
    sharded("train", *SMOKE_TRAIN_ARGS)
    [record] = sharded.run_json(*EVAL_ARGS)
    assert (record["dataset"], record["accuracy"]) == ("plain", expected["accuracy"])


def test_pipeline_builds_a_benchmark_without_a_pool(cli, part_images, tmp_path):
    (path := tmp_path / "plain.toml").write_text(f"""
        dataset = "toy"
        images = "{part_images}"
        build-levels.no-aux = true
        shard = {{ size = 32, workers = 1 }}
        train = {{ preset = "smoke", steps = 2 }}
        eval = {{ episodes = 5, queries = 2, method = ["support-only", "simpleshot"] }}
    """)
    assert "simpleshot" in cli("run", path).stdout
    assert "already trained" in cli("run", path).stderr


def test_a_plural_of_an_unknown_name_is_the_same_class(cli, tmp_path):
    for relative_path in ("train/zorblet", "test/zorblets"):
        write_files(tmp_path / "images" / relative_path, make_class_files("any", 1))
    arguments = ("build-levels", "--dataset", "toy", "--images", tmp_path / "images", "--no-aux")
    assert "both name one class" in cli.run_failing(*arguments)


def test_pool_does_not_limit_the_ways_of_a_method_that_does_not_use_it(cli, sources):
    cli.build_levels(sources)
    cli.shard("--workers", 1, "--ways", 2)
    cli("train", *SMOKE_TRAIN_ARGS, "--method", "support-only")
    result = cli(*EVAL_ARGS, "--ways", 5)
    assert "support-only" in result.stdout and "basic" not in result.stdout and "--ways 5" in result.stderr
    assert "up to 2 ways" in cli.run_failing(*EVAL_ARGS, "--ways", 5, "--method", "basic")
