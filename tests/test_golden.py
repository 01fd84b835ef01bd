"""Pins the stored names, bytes, fingerprints and JSON keys that existing workspaces and programs depend on.

The expected values are in `stored/golden.json`. `UPDATE_GOLDEN=1` rewrites the entries of the tests that run.
"""

import hashlib
import itertools
import json
import os
import shutil
import signal
from contextlib import chdir
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, SPLITS, invoke_cli

pytestmark = pytest.mark.packaged_models

STORED_DIRECTORY = Path(__file__).with_name("stored")
GOLDEN_PATH = STORED_DIRECTORY / "golden.json"
FIXED_MTIME_NS = 10**18


@pytest.fixture
def assert_golden(request):
    def compare_with_golden(value):
        golden = json.loads(GOLDEN_PATH.read_text())
        if os.environ.get("UPDATE_GOLDEN"):
            golden[request.node.name] = value
            entries = (f"{json.dumps(name)}: {json.dumps(golden[name])}" for name in sorted(golden))
            GOLDEN_PATH.write_text("{\n" + ",\n".join(entries) + "\n}\n")
        assert value == golden[request.node.name]

    return compare_with_golden


@pytest.fixture
def released(cli):
    """The workspace that release 0.2.0 stored."""
    shutil.unpack_archive(STORED_DIRECTORY / "version-1.zip", cli.workspace)
    return cli


def list_keys(value, prefix=""):
    if isinstance(value, list):
        return list_keys(value[0], prefix) if value else []
    if not isinstance(value, dict):
        return []
    return [path for key, item in value.items() for path in (prefix + key, *list_keys(item, f"{prefix}{key}."))]


def get_interrupted_checkpoint_name(cli, *arguments, step_count=1):
    """Interrupts `train` after `step_count` optimizer steps, and returns the name of the checkpoint in progress."""
    step_numbers = itertools.count(1)

    def interrupt_training(optimizer, *_):
        if type(optimizer).__name__ == "SGD" and next(step_numbers) >= step_count:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(interrupt_training):
        cli("train", "--device", "cpu", *arguments, status=1)
    [resume_path] = cli.runs.glob("*.resume.pt")
    resume_path.unlink()
    return resume_path.name


@pytest.mark.parametrize("preset", ["paper", "quick", "long", "smoke"])
@pytest.mark.slow
def test_checkpoint_names(released, assert_golden, preset):
    # An imported backbone has fixed weights, so the name of a method trained on it is the same on every machine.
    backbone = min(released.runs.glob("embedding-*.safetensors")).relative_to(released.workspace)
    small_backbone = ("--backbone", "resnet20")
    cases = {
        "backbone": ("--no-aux", "--level", 1),
        "backbone with pool": (*small_backbone, "--method", "basic", "--pseudo-classes", 2, "--seed", 3),
        "method": ("--backbone", backbone, "--method", "ms-kmeans", "--pseudo-shots", 2, "--method-steps", 9),
        "pre-training": (*small_backbone, "--method", "meta-inc"),
    }
    if preset != "smoke":  # their episodes need more images than the stored classes have
        del cases["method"]
    with chdir(released.workspace):
        names = {
            case: get_interrupted_checkpoint_name(released, "--preset", preset, *arguments)
            for case, arguments in cases.items()
        }
    meta_arguments = ("--preset", preset, *small_backbone, "--method", "s2i", "--steps", 1)
    names["meta-training"] = get_interrupted_checkpoint_name(released, *meta_arguments, step_count=2)
    assert_golden(names)


def test_released_checkpoints_are_not_trained_again(released):
    expected = {path.name: path.read_bytes() for path in released.runs.glob("*.*")}
    for method in ("masking", "prior", "meta-inc"):
        released("train", *SMOKE_TRAIN_ARGS, "--backbone", "resnet20", "--method", method)
    assert {path.name: path.read_bytes() for path in released.runs.glob("*.*")} == expected


def test_shard_bytes_and_fingerprints(released, assert_golden, tmp_path):
    sources = tmp_path / "sources"
    for row in released.read_table("index").itertuples():
        path = sources / ("pool" if row.split == "pool" else "images") / row.source
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((released.shards / row.shard).read_bytes()[row.offset :][: row.length])
        os.utime(path, ns=(FIXED_MTIME_NS, FIXED_MTIME_NS))
    rows = "".join(f"{name},{split}\n" for split, names in SPLITS.items() for name in names)
    (sources / "classes.csv").write_text(f"name,split\n{rows}")
    expected_bytes = {path.name: path.read_bytes() for path in released.shards.glob("*.tar")}
    shutil.rmtree(released.workspace)

    released.build_levels(sources, "--keep-ancestors")
    released.shard("--size", 16, "--all")

    assert {path.name: path.read_bytes() for path in released.shards.glob("*.tar")} == expected_bytes
    paths = [*sorted(released.manifests.glob("*.json")), released.shards / "_info.json"]
    paths += [min(released.shards.glob(f".receipts/{split}-*.json")) for split in ("train", "pool")]
    files = {path.name: json.loads(path.read_text()) for path in paths}
    assert_golden({name: [file.get("fingerprint") or file["stamp"], list_keys(file)] for name, file in files.items()})


@pytest.mark.parametrize("split", ["val", "test"])
def test_exported_episodes(released, assert_golden, split):
    path = released.workspace / "exported.jsonl"
    released("episodes", "--split", split, "--level", 1, "--shots", 2, "--queries", 3, "--episodes", 9, "--out", path)
    assert_golden(hashlib.sha256(path.read_bytes()).hexdigest())


@pytest.mark.parametrize(
    "arguments",
    [
        "--method prior",
        "--method masking --split val --seed 4",
        "--method tim --setting transductive --imbalance 2 --option tim-steps=2",
        "--method soft-kmeans --setting semi --unlabelled 2 --ways 3 --distractors 1 --hard",
        "--method meta-inc --setting incremental --queries 1",
        "--method meta-inc --setting incremental-transductive --queries 1",
        "--method meta-inc --setting incremental-semi --queries 1 --ways 2 --unlabelled 1 --base-ratio 0.5",
    ],
)
def test_result_keys_and_episode_fingerprints(released, assert_golden, arguments):
    [record] = released.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 1, *arguments.split())
    stored_record = json.loads((released.workspace / "results" / record["file"]).read_text())
    pinned_keys = ("unlabelled", "base_ratio", "options", "embedding", "checkpoint", "training", "benchmark")
    assert_golden(
        {
            "keys": list_keys(record),
            "file keys": [key for key in stored_record if key not in record],
            "file": record["file"].rpartition("-")[0],
            "fingerprints": {key: value for key, value in record["fingerprints"].items() if key != "code"},
            **{key: record[key] for key in pinned_keys},
        }
    )


@pytest.mark.parametrize("command", ["status", "audit", "verify", "neighbours", "why basset", "report --format csv"])
def test_json_output_keys(released, assert_golden, command):
    assert_golden(list_keys(released.run_json(*command.split())))


def test_fitted_model_files_and_keys(released, assert_golden):
    with chdir(released.workspace):
        for path in sorted(Path("photos").iterdir())[:2]:
            Path("classes", path.stem).mkdir(parents=True)
            shutil.copy(path, Path("classes", path.stem))
        summary = json.loads(invoke_cli("fit", "classes", "--out", "model", "--add", "--json").stdout)
        prediction = json.loads(invoke_cli("predict", "model", "photos", "--json").stdout)[0]
        metadata = json.loads(Path("model/model.json").read_text())
        weights = Path("model", f"{metadata['files']['classifier']}.safetensors").read_bytes()
    tensor_names = sorted(json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")]))
    assert_golden([list(summary), list(prediction), list(metadata), metadata["files"]["backbone"], tensor_names])
