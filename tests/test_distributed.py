"""Distributed training and evaluation with two gloo processes on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from auxbench.cli import main
from auxbench.shards.read import Shards
from tests.command_process import CommandProcess
from tests.helpers import CHECKOUT, SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, find_free_port, read_weights
from tests.small_models import use_small_models

GLOO_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def log_image_reads(workspace):
    """Makes this rank log the image indices that it reads to a file in `workspace`."""
    read_images = Shards.read_images

    def log_and_read_images(shards, indices):
        with Path(workspace, f"indices-{os.environ['RANK']}").open("a") as log:
            print(*indices, file=log)
        return read_images(shards, indices)

    Shards.read_images = log_and_read_images


def initialize_rank(rank, port, workspace):
    os.environ.update(GLOO_ENVIRONMENT, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="none")
    os.environ.update(WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    log_image_reads(workspace)


def run_forked_ranks(cli, *arguments):
    """Runs a command on two ranks with the environment that `torchrun` sets, without importing torch three times."""
    port = find_free_port()
    ranks = [
        CommandProcess(cli, arguments, setup=partial(initialize_rank, rank, port, cli.workspace)) for rank in (0, 1)
    ]
    try:
        for rank in ranks:
            rank.assert_success()
    finally:
        for rank in ranks:
            rank.process.kill()


def start_torchrun(cli, *arguments):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [
        sys.executable,
        *launcher,
        f"--master-port={find_free_port()}",
        *("-m", __name__),
        *cli.build_arguments(arguments),
    ]
    environment = os.environ | GLOO_ENVIRONMENT | {"PYTHONPATH": str(CHECKOUT)}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)


def wait_for_json(process):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def read_logged_indices(cli, rank):
    lines = (cli.workspace / f"indices-{rank}").read_text().splitlines()
    return [sorted(map(int, line.split())) for line in lines]


@pytest.mark.parametrize("training_classes", ["one", "uneven"])
@pytest.mark.slow
def test_two_ranks_partition_the_single_process_batches(cli, mutable_sources, tmp_path, monkeypatch, training_classes):
    classes = (mutable_sources / "classes.csv").read_text().splitlines()
    if training_classes == "one":
        kept_lines = [line for line in classes if not line.endswith("train") or "banjo" in line]
        (mutable_sources / "classes.csv").write_text("\n".join(kept_lines))
    for name, removed_count in (("banjo", 1), ("teapot", 8)):  # leaves a batch of odd size
        for path in sorted((mutable_sources / "images" / name).iterdir())[:removed_count]:
            path.unlink()
    cli.build_levels(mutable_sources)
    cli.shard()
    single_process, command = (
        cli.copy_to(tmp_path / "single"),
        ("train", *SMOKE_TRAIN_ARGS, "--no-aux", "--steps", 40, "--json"),
    )
    single_process_batches, read_images = [], Shards.read_images

    def record_and_read_images(shards, indices):
        single_process_batches.append(sorted(map(int, indices)))
        return read_images(shards, indices)

    monkeypatch.setattr(Shards, "read_images", record_and_read_images)
    single_process(*command)
    run_forked_ranks(cli, *command)
    [path] = cli.runs.glob("*.safetensors")
    batch_pairs = zip(read_logged_indices(cli, 0), read_logged_indices(cli, 1), strict=True)
    assert [sorted(first + second) for first, second in batch_pairs] == single_process_batches
    if training_classes == "uneven":
        losses = [point["loss"] for point in json.loads(path.with_suffix(".json").read_text())["curve"]]
        assert losses[-1] < 0.75 * losses[0]


@pytest.mark.slow
def test_two_ranks_score_the_same_as_one(trained, tmp_path, monkeypatch):
    trained("train", *SMOKE_TRAIN_ARGS, "--method", "prior")
    trained("train", *SMOKE_TRAIN_ARGS, "--method", "prior", "--level", 1, "--seed", 1)  # a second backbone
    command = ("eval", *SMOKE_EVAL_ARGS, "--episodes", 300, "--level", 0, "--level", 1, "--json")
    single_process = trained.copy_to(tmp_path / "single")
    records = wait_for_json(start_torchrun(trained, *command))
    read_counts, read_images = [], Shards.read_images

    def count_and_read_images(shards, indices):
        read_counts.append(len(indices))
        return read_images(shards, indices)

    monkeypatch.setattr(Shards, "read_images", count_and_read_images)
    assert records == json.loads(single_process(*command).stdout)
    for result in (single_process.workspace / "results").iterdir():
        assert (trained.workspace / "results" / result.name).read_text() == result.read_text()
    first, second = (np.concatenate(read_logged_indices(trained, rank)) for rank in (0, 1))
    assert len(first) and len(second) and len(first) + len(second) == sum(read_counts)


@pytest.mark.slow
def test_terminated_run_resumes_to_the_same_weights(sharded, tmp_path):
    command = ("train", *SMOKE_TRAIN_ARGS, "--method", "meta-inc", "--steps", 60, "--json")
    run_forked_ranks(uninterrupted := sharded.copy_to(tmp_path / "uninterrupted"), *command)
    process = start_torchrun(sharded, *command)
    while not (sharded.workspace / "indices-1").exists() or len(read_logged_indices(sharded, 1)) < 3:
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert "Interrupted. Run the same command" in process.communicate(timeout=120)[1]
    assert process.returncode
    assert any(sharded.runs.glob("*.resume.pt"))
    run_forked_ranks(sharded, *command)
    assert read_weights(sharded) == read_weights(uninterrupted)


if __name__ == "__main__":  # the program that `start_torchrun` runs on each rank
    use_small_models(pytest.MonkeyPatch())
    log_image_reads(sys.argv[-1])
    main(prog_name="auxbench")
