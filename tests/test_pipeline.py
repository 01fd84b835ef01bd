"""Pipelines: validation, sweeps, variants, dry runs and the packaged files."""

import json
import os
from itertools import product

import pytest
import tomli_w

from auxbench.benchmark.target_classes import load_standard_classes
from auxbench.datasets.specs import get_dataset_spec
from auxbench.datasets.tables import read_release_counts
from auxbench.pipeline.keys import list_packaged_pipelines, read_pipeline_file
from auxbench.pipeline.load import load_pipeline
from tests.helpers import (
    SHARED,
    SMOKE_EVAL_ARGS,
    encode_image,
    make_class_files,
    make_image,
    needs_shared,
    prune_entire_pool,
    write_files,
)
from tests.test_custom_method import EXAMPLE

SHORT_RUN_ARGS = ("--set", "train.steps=4", "--set", "train.method-steps=2", "--set", "eval.episodes=10")


@pytest.fixture
def pipeline(sources, tmp_path):
    (path := tmp_path / "toy.toml").write_text(
        f"""
        dataset = "toy"
        classes = '{sources / "classes.csv"}'
        images = '{sources / "images"}'
        aux = '{sources / "pool"}'
        min-images = 2
        similarity = "wordnet"
        device = "cpu"
        shard.size = 32
        train = {{preset = "smoke", steps = 6, method_steps = 3, shots = [1, 5]}}
        eval = {{episodes = 20, queries = 4}}
        """
    )
    return path


def test_pipeline_matches_individual_commands(cli, pipeline, trained):
    records = cli.run_json("run", pipeline)
    assert [record["trained_shots"] for record in records if record["method"] == "masking"] == [1, 5]
    expected = trained.run_json("eval", "--episodes", 20, "--queries", 4, "--shots", 1, "--device", "cpu")
    assert [record["fingerprints"] for record in records[:3]] == [record["fingerprints"] for record in expected]
    assert [record["accuracy"] for record in records[:3]] == [record["accuracy"] for record in expected]
    rerun = cli("run", pipeline, "--set", "eval.method=basic", "--set", "eval.shots=[2, 3]")
    assert "Training" not in rerun.stderr
    assert rerun.stdout.count("basic") == 2


@pytest.mark.parametrize(
    ("override", "message", "status"),
    [
        ("train.presett=smoke", "Did you mean 'preset'", 2),
        ("trian.preset=smoke", "Did you mean 'train'", 2),
        ("eval.episodes=many", "eval.episodes", 2),
        ("train.level=7", "--level must be", 2),
        ("train.shots=[]", "empty", 2),
        ("preset", "KEY=VALUE", 2),
        ("images=nowhere", "nowhere does not exist", 1),
        ("eval.queries=15", "too few", 1),
        ("seed=[0, 1]", "train.seed", 2),
        ("similarity=''", "Unknown --similarity", 2),
        (f"eval.seed={list(range(501))}", "over 500 experiments", 2),
        ("eval.replay=nowhere.jsonl", "nowhere.jsonl", 1),
        ("method=['a/mine.py', 'b/mine.py']", "Rename", 2),
        ("eval.level=1", "does not train", 2),
        ("setting=incremental", "does not train", 2),
        ("setting=semi", "Lower --unlabelled", 1),
        ("option=tim-steps=3", "Unknown --option", 2),
    ],
)
def test_invalid_override_fails_before_training(cli, pipeline, override, message, status):
    assert message in cli.run_failing("run", pipeline, "--set", override, status=status)
    assert not cli.runs.exists()


def test_unknown_or_malformed_pipeline_is_reported(cli, pipeline):
    assert "cifar-transductive, demo" in cli.run_failing("run", "dmeo", status=2)
    pipeline.write_text("[train\n")
    assert "line 1" in cli.run_failing("run", pipeline)


def append_text(pipeline, text):
    pipeline.write_text(pipeline.read_text() + text)


@pytest.mark.slow
def test_sweep_evaluates_each_run_and_reports_seed_statistics(cli, pipeline):
    arguments = ["run", pipeline, "--set", "method=basic", "--set", "shots=1"]
    arguments += ["--set", "train.seed=[0, 1]", "--set", "train.pseudo-shots=1", "--set", "train.pseudo-shots=9"]
    records = cli.run_json(*arguments)
    assert [tuple(record["swept"].values()) for record in records] == [(0, 1), (0, 9), (1, 1), (1, 9)]
    assert [(record["training"]["seed"], record["training"]["pseudo_shots"]) for record in records] == [
        (0, 1),
        (0, 9),
        (1, 1),
        (1, 9),
    ]
    assert (
        len({record["embedding"] for record in records}),
        len({record["fingerprints"]["episodes"] for record in records}),
    ) == (2, 1)
    first, second, seed_statistics = records[1]["accuracy"], records[3]["accuracy"], records[1]["across_seeds"]
    assert (seed_statistics["accuracy"], seed_statistics["accuracy_sd"]) == pytest.approx(
        ((first + second) / 2, abs(first - second) / 2**0.5), abs=1e-3
    )
    assert json.loads((cli.workspace / "results" / records[1]["file"]).read_text())["across_seeds"] == seed_statistics
    rerun = cli(*arguments)
    assert f"{seed_statistics['accuracy']:.2f} (sd {seed_statistics['accuracy_sd']:.2f})" in rerun.stdout
    assert not any(stage in rerun.stderr for stage in ("Training", "Scoring", "Embedding"))


@pytest.mark.slow
def test_pipeline_trains_and_evaluates_a_custom_method(cli, pipeline, tmp_path):
    (tmp_path / "blend.py").write_text(EXAMPLE)
    records = cli.run_json("run", pipeline, "--set", f"train.method={tmp_path / 'blend.py'}", "--set", "shots=1")
    assert [record["method"] for record in records] == ["support-only", "basic", "blend.py"]


@pytest.mark.slow
def test_swept_benchmarks_have_distinct_names_and_share_artifacts(cli, pipeline):
    result = cli("run", pipeline, "--set", "max-prune=[0.1, 0.2]", "--set", "shots=1", "--json")
    assert {record["dataset"] for record in json.loads(result.stdout)} == {"toy-max-prune-0.1", "toy-max-prune-0.2"}
    assert (result.stderr.count("Training resnet12"), result.stderr.count("toy: 0 classes to shard")) == (1, 1)
    assert len({tar.stat().st_ino for tar in cli.workspace.glob("shards/*/test-violin.tar")}) == 1


def test_corrupt_shard_is_not_reused(sharded, sources):
    tar, original_bytes = sharded.shards / "test-violin.tar", (sharded.shards / "test-violin.tar").read_bytes()
    original_stat = tar.stat()
    tar.write_bytes(original_bytes[:2000] + b"rot" + original_bytes[2003:])
    os.utime(tar, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    sharded.build_levels(sources, "--name", "second")
    assert "toy: 1 classes to shard" in sharded.shard().stderr
    assert (sharded.workspace / "shards" / "second" / tar.name).read_bytes() == original_bytes


@pytest.mark.slow
def test_variants_are_reported_separately_and_main_experiment_is_the_default(cli, pipeline):
    append_text(pipeline, "[[variant]]\ntitle = 'Alone'\nmethod = 'Support-Only'\nno-aux = true\n")
    records = cli.run_json("run", pipeline, "--set", "shots=1")
    assert [(record["variant"], record["training"]["no_aux"]) for record in records] == [("", False)] * 3 + [
        ("Alone", True)
    ]
    assert [record["accuracy"] for record in cli.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 1)] == [
        record["accuracy"] for record in records[:3]
    ]
    append_text(pipeline, "[[variant]]\nsimilarity = 'random'\n")
    assert "Set a distinct `name`" in cli.run_failing("run", pipeline, status=2)


@pytest.mark.slow
def test_method_with_empty_pool_is_reported_and_others_are_evaluated(cli, pipeline, mutable_sources):
    prune_entire_pool(mutable_sources)
    arguments = (
        "run",
        pipeline,
        "--set",
        f"classes={mutable_sources / 'classes.csv'}",
        "--set",
        "level=1",
        "--set",
        "shots=1",
    )
    text = cli(*arguments).stdout
    assert "masking cannot be trained at level 1" in text
    assert "basic" in text
    assert [step["status"] for step in cli.run_json(*arguments, "--dry-run")] == ["done"] * 3 + ["no pool", "done"]


@pytest.mark.slow
def test_dry_run_lists_step_status_and_writes_nothing(cli, pipeline, mutable_sources):
    def list_pending_steps(*arguments):
        steps = cli.run_json("run", pipeline, "--dry-run", *arguments)
        return [step["step"].split()[0] for step in steps if step["status"] == "to do"]

    assert list_pending_steps() == ["build-levels", "neighbours", "shard", "train", "train", "eval"]
    assert not cli.workspace.exists()
    cli("run", pipeline, "--set", "shots=1")
    initial_mtimes = {path: path.stat().st_mtime_ns for path in cli.workspace.rglob("*")}
    assert list_pending_steps("--set", "shots=1") == []
    assert list_pending_steps("--set", "shots=1", "--set", "eval.seed=1") == ["eval"]
    assert list_pending_steps() == ["train", "eval"]
    assert list_pending_steps("--set", "per-class=5")[0] == "shard"
    assert list_pending_steps("--set", "similarity=random")[0] == "neighbours"
    assert {path: path.stat().st_mtime_ns for path in cli.workspace.rglob("*")} == initial_mtimes


@pytest.fixture(scope="module")
def synthetic_sources(tmp_path_factory):
    """A directory with a small pool, to which tests add synthetic images of the standard data sets."""
    root = tmp_path_factory.mktemp("synthetic-sources")
    for wnid in list(read_release_counts("winter21"))[50::500]:
        write_files(root / "pool" / wnid, make_class_files(wnid, 10))
    return root


@pytest.mark.parametrize("name", sorted(set(list_packaged_pipelines()) - {"demo"}))
@pytest.mark.slow
def test_packaged_pipeline_runs_end_to_end(cli, synthetic_sources, tmp_path, name):
    table = read_pipeline_file(name)
    for variant in table.get("variant", ()):  # a variant's keys take precedence over --set
        variant.pop("episodes", None)
        if "semi" in variant.get("setting", ""):
            variant["unlabelled"] = [1, 2] if "unlabelled" in variant else 1
        if variant.get("method") == "s2i":
            variant.setdefault("option", "adaptation-steps=1")
    (path := tmp_path / "small.toml").write_text(tomli_w.dumps(table))
    [main, *variants] = load_pipeline(str(path), ["vectors=unused.txt"], cli.workspace).experiments
    dataset = main.data.levels.dataset
    for target in load_standard_classes(dataset):
        if not (directory := synthetic_sources / dataset / target.name).exists():
            write_files(
                directory,
                {f"{index}.png": encode_image(make_image(target.name, index, (16, 16))) for index in range(10)},
            )
    overrides = [
        f"images={synthetic_sources / dataset}",
        "min-images=2",
        "size=16",
        "workers=1",
    ]
    overrides += ["similarity=wordnet", "preset=smoke", "steps=2", "method-steps=1", "episodes=4"]
    if not main.data.levels.no_aux:
        overrides.append(f"aux={synthetic_sources / 'pool'}")
    if not get_dataset_spec(dataset).has_sessions:
        overrides.append("queries=1")
    records = cli.run_json("run", path, *(argument for override in overrides for argument in ("--set", override)))
    assert {record["variant"] for record in records} == {experiment.variant for experiment in (main, *variants)}
    evaluated = {
        (record["method"], record["level"], record["shots"]) for record in records if record["variant"] == main.variant
    }
    methods, shot_counts = {training.method for training in main.trainings}, main.evaluation.shots
    assert evaluated >= set(product(methods, [0], shot_counts))
    assert evaluated >= set(product(methods & {"prior"}, main.evaluation.level, shot_counts))
    if "incremental" in name:
        plots = {path.name.partition("-by-")[2] for path in (cli.workspace / "figures").iterdir()}
        assert plots == {"unlabelled.png", "unlabelled.pdf", "base-ratio.png", "base-ratio.pdf"}


@pytest.mark.slow
def test_demo_reports_that_its_images_are_synthetic(cli):
    result = cli("run", "demo", *SHORT_RUN_ARGS)
    assert "The images are synthetic" in result.stdout
    assert result.stdout.count("masking") == 2


@needs_shared
@pytest.mark.parametrize(("dataset", "directory"), [("cifar-fs", "cifar100"), ("mini", "mini")])
@pytest.mark.slow
def test_build_shard_train_and_eval_on_real_images(cli, dataset, directory):
    cli("build-levels", "--dataset", dataset, "--aux", SHARED / "sample" / "pool")
    vectors = SHARED / "numberbatch" / "numberbatch-en-19.08-subset.txt.gz"
    cli("shard", "--images", SHARED / "sample" / directory, "--vectors", vectors)
    cli("train", "--preset", "smoke", "--steps", 30, "--method-steps", 5)
    [record] = cli.run_json("eval", "--method", "support-only", "--shots", 5, "--episodes", 100)
    assert record["accuracy"] - record["ci95"] > 25
