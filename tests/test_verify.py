"""`verify`, and the detection of corrupt shards by the commands that read them."""

import json
import os
import shlex
import tarfile

import pytest

from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, corrupt_byte, read_directory


def truncate_at_member_boundary(path):
    with tarfile.open(path) as archive:
        end = archive.getmembers()[6].offset
    os.truncate(path, end)


def test_verify_lists_each_corrupt_file_and_only_those_are_rebuilt(sharded, sharded_once):
    assert "match their recorded checksums" in sharded("verify").stdout
    candidates = {
        *sharded.read_table("neighbours").wnid,
        *sharded.read_table("helpers").wnid,
        *sharded.read_table("helpers").name,
    }
    non_candidate_shard = next(
        path for path in sorted(sharded.shards.glob("pool-*")) if path.stem[5:] not in candidates
    )
    (sharded.shards / "train-banjo.tar").unlink()
    truncate_at_member_boundary(sharded.shards / "val-canoe.tar")
    for path in (non_candidate_shard, sharded.shards / "test-violin.tar", sharded.shards / "index.parquet"):
        corrupt_byte(path, 2000)
    inodes = {path: path.stat().st_ino for path in sharded.shards.glob("*.tar")}

    report = sharded.run_json("verify", status=1)
    expected_problems = {"train-banjo.tar": "missing", "val-canoe.tar": "cut"}
    expected_problems |= dict.fromkeys((non_candidate_shard.name, "test-violin.tar", "index.parquet"), "altered")
    assert {entry["file"]: entry["problem"] for entry in report["damaged"]} == expected_problems
    sharded(*shlex.split(report["remedy"])[1:])
    assert read_directory(sharded.shards) == read_directory(sharded_once.shards)
    assert {path.name for path in inodes if path.stat().st_ino != inodes[path]} <= expected_problems.keys()
    sharded("verify")


@pytest.mark.parametrize(
    ("command", "shard"),
    [(("train", *SMOKE_TRAIN_ARGS, "--seed", 1), "train-banjo"), (("eval", *SMOKE_EVAL_ARGS), "test-violin")],
)
@pytest.mark.parametrize("corruption", ["truncated", "altered", "index"])
def test_reading_a_corrupt_file_fails_with_its_name(trained, command, shard, corruption):
    path = trained.shards / ("index.parquet" if corruption == "index" else f"{shard}.tar")
    if corruption == "truncated":
        truncate_at_member_boundary(path)
    else:
        corrupt_byte(path, 2000)
    assert path.name in trained.run_failing(*command)


@pytest.mark.parametrize("name", ["../../elsewhere.tar", "pipe:touch ran.tar"])
def test_a_shard_name_that_is_a_path_or_a_command_is_rejected(sharded, name):
    info = json.loads((path := sharded.shards / "_info.json").read_text())
    info["splits"]["train"]["filenames"][0] = name
    path.write_text(json.dumps(info))
    assert "is not a shard file name" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS)
