"""Backward compatibility with an archived workspace of each format version.

`python -m tests.test_stored` writes the archives that the current versions lack. Fitted models have their own version.
"""

import json
import os
import re
import shutil
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import pytest

from auxbench.model.classifier.saved_model import MODEL_FORMAT_VERSION
from auxbench.storage.files import FORMAT_VERSION
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, WorkspaceCli, invoke_cli, make_sources

pytestmark = pytest.mark.packaged_models

ARCHIVE_DIRECTORY = Path(__file__).with_name("stored")
MODEL_ARCHIVES = [
    ARCHIVE_DIRECTORY / "version-1.zip",
    *(ARCHIVE_DIRECTORY / f"model-version-{version}.zip" for version in range(2, MODEL_FORMAT_VERSION + 1)),
]
METHODS = ("masking", "prior", "meta-inc")
EVAL_COMMAND = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1)


def write_workspace_archive():
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        os.environ["AUXBENCH_CACHE"] = str(Path("cache").resolve())
        (cli := WorkspaceCli(Path(temporary_directory, "workspace"))).workspace.mkdir()
        cli.build_levels(sources := make_sources(cli.workspace))
        cli.shard("--size", 16, "--per-class", 6)
        for method in METHODS:
            cli("train", *SMOKE_TRAIN_ARGS, "--backbone", "resnet20", "--method", method)
        cli(*EVAL_COMMAND)
        cli("episodes", "--episodes", 3, "--queries", 4, "--out", cli.workspace / "episodes.jsonl")
        backbone = min(cli.runs.glob("embedding-*.safetensors"))
        invoke_cli("fit", sources / "images", "--out", cli.workspace / "model", "--backbone", backbone)
        (cli.workspace / "photos").mkdir()
        for path in sources.glob("images/*/*_00.png"):
            path.rename(cli.workspace / "photos" / path.name)
        with chdir(cli.workspace):
            Path("predicted.json").write_text(invoke_cli("predict", "model", "photos", "--json").stdout)
        for directory in ("images", "pool", ".locks", "runs/toy/features"):
            shutil.rmtree(cli.workspace / directory)
        for path in cli.workspace.rglob("*.json"):  # make the recorded source paths relative
            path.write_text(path.read_text().replace(f"{cli.workspace}/", ""))
        with zipfile.ZipFile(ARCHIVE_DIRECTORY / f"version-{FORMAT_VERSION}.zip", "w", zipfile.ZIP_LZMA) as archive:
            for path in sorted(cli.workspace.rglob("*")):
                archive.write(path, path.relative_to(cli.workspace))


def write_model_archive():
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        os.environ["AUXBENCH_CACHE"] = str(Path("cache").resolve())
        shutil.unpack_archive(ARCHIVE_DIRECTORY / "version-1.zip")
        images = make_sources(Path()) / "images"
        invoke_cli("fit", images, "--overwrite", "--backbone", min(Path("runs/toy").glob("embedding-*.safetensors")))
        Path("predicted.json").write_text(invoke_cli("predict", "model", "photos", "--json").stdout)
        with zipfile.ZipFile(MODEL_ARCHIVES[-1], "w", zipfile.ZIP_LZMA) as archive:
            for path in sorted([*Path("model").iterdir(), *Path("photos").iterdir(), Path("predicted.json")]):
                archive.write(path)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def archived(request, cli):
    shutil.unpack_archive(ARCHIVE_DIRECTORY / f"version-{request.param}.zip", cli.workspace)
    return cli


def test_archived_shards_and_checkpoints_reproduce_the_archived_results(archived):
    expected = {path.name: json.loads(path.read_text()) for path in archived.workspace.glob("results/*.json")}
    archived("verify")
    archived("report", "--out", archived.workspace / "report.html")
    archived("compare", *list(expected)[:2])
    shutil.rmtree(archived.workspace / "results")
    actual = {record["method"]: record for record in archived.run_json(*EVAL_COMMAND)}
    assert {*METHODS} <= {record["method"] for record in expected.values()}
    for record in expected.values():
        assert actual[record["method"]]["fingerprints"]["episodes"] == record["fingerprints"]["episodes"]
        # The tolerance allows for a different floating-point precision.
        assert actual[record["method"]]["accuracy"] == pytest.approx(record["accuracy"], abs=5)
    assert archived.run_json("eval", "--replay", archived.workspace / "episodes.jsonl")[0]["episodes"] == 3


@pytest.mark.parametrize("archive", MODEL_ARCHIVES, ids=lambda path: path.stem)
def test_archived_model_reproduces_its_predictions(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    with chdir(tmp_path):
        actual = json.loads(invoke_cli("predict", "model", "photos", "--json").stdout)
    expected = json.loads((tmp_path / "predicted.json").read_text())
    mismatch_count = sum(new["label"] != old["label"] for new, old in zip(actual, expected, strict=True))
    assert mismatch_count <= 2  # allows for a different floating-point precision


@pytest.mark.parametrize(
    ("pattern", "arguments"),
    [
        ("auxbench.toml", EVAL_COMMAND),
        ("manifests/toy/benchmark.json", EVAL_COMMAND),
        ("manifests/toy/neighbours.json", EVAL_COMMAND),
        ("shards/toy/_info.json", EVAL_COMMAND),
        ("runs/toy/trained.json", EVAL_COMMAND),
        ("runs/toy/embedding-*.json", EVAL_COMMAND),
        ("results/*.json", ("report",)),
        ("episodes.jsonl", ("eval", "--replay", "episodes.jsonl")),
        ("model/model.json", ("predict", "model", "photos")),
    ],
)
def test_newer_format_version_asks_for_an_upgrade(archived, pattern, arguments):
    for path in archived.workspace.glob(pattern):
        path.write_text(re.sub(r'(format_version"?\s*[:=]\s*)\d+', r"\g<1>99", path.read_text()))
    with chdir(archived.workspace):
        assert "has format version 99" in invoke_cli(*arguments, status=1).stderr


if __name__ == "__main__":
    if not (ARCHIVE_DIRECTORY / f"version-{FORMAT_VERSION}.zip").exists():
        write_workspace_archive()
    if not MODEL_ARCHIVES[-1].exists():
        write_model_archive()
