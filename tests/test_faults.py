"""Fault injection: signals and full disks at random times. `make faults` runs many more rounds than CI does."""

import itertools
import math
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch

from auxbench.model.features import loading
from auxbench.model.training import loop
from tests.command_process import CommandProcess
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, WorkspaceCli, read_directory, read_weights

ROUND_COUNT = int(os.environ.get("FAULT_ROUNDS", 1))
# A directory on a file system that the tests may fill. Without one, a file size limit simulates the full disk.
SMALL_DISK = os.environ.get("SMALL_DISK")
FULL_DISK = "full disk"
FAULTS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, FULL_DISK)
PIPELINE_TEMPLATE = """
dataset = "toy"
classes = "{0}/classes.csv"
images = "{0}/images"
aux = "{0}/pool"
min-images = 2
similarity = "wordnet"
size = 32
workers = 1
device = "cpu"
train = {{preset = "smoke", steps = 6, method-steps = 3}}
eval = {{episodes = 20, queries = 4}}
"""


def inject_fault(cli, arguments, fault, delay_seconds, rng):
    """Runs a command with `fault` after `delay_seconds`, and returns whether the fault interrupted it."""
    if fault == FULL_DISK and not SMALL_DISK:
        command = CommandProcess(cli, arguments, max_file_bytes=int(10 ** rng.uniform(3, 6)))
    else:
        command = CommandProcess(cli, arguments)
        command.process.join(delay_seconds)
        with suppress(OSError):  # the disk is full, or the process has exited
            if fault == FULL_DISK:
                with Path(SMALL_DISK, "filler").open("wb", buffering=0) as filler:
                    while filler.write(bytes(1 << 20)):
                        pass
            else:
                os.killpg(command.process.pid, fault)
    exit_code, output = command.wait_for_exit()
    if SMALL_DISK:
        Path(SMALL_DISK, "filler").unlink(missing_ok=True)
    if fault == FULL_DISK or exit_code == 1:
        assert exit_code in (0, 1) and "Traceback" not in output, output
    return exit_code != 0


def read_outputs(cli):
    """Returns the shards, the weights and the results, each as a dict from file name to bytes."""
    results_directory = cli.workspace / "results"
    results = read_directory(results_directory) if results_directory.exists() else {}
    return read_directory(cli.shards), read_weights(cli), results


@pytest.fixture(scope="module")
def get_scenario(request, sources, tmp_path_factory):
    """A cached function from a command's name to its initial workspace, arguments, duration and expected outputs."""

    @cache
    def build_scenario(command_name):
        directory = tmp_path_factory.mktemp(command_name)
        initial_cli = WorkspaceCli(directory / "initial")
        match command_name:
            case "shard":
                initial_cli.build_levels(sources)
                arguments = ("shard", "--similarity", "wordnet", "--size", 32, "--all", "--workers", 2)
            case "train":
                initial_cli = request.getfixturevalue("sharded_once")
                arguments = ("train", *SMOKE_TRAIN_ARGS, "--steps", 12, "--method-steps", 4)
            case "eval":
                initial_cli = request.getfixturevalue("trained_once")
                arguments = ("eval", *SMOKE_EVAL_ARGS)
            case "run":
                initial_cli.workspace.mkdir()
                (pipeline_path := directory / "toy.toml").write_text(PIPELINE_TEMPLATE.format(sources))
                arguments = ("run", pipeline_path)
        reference_cli = initial_cli.copy_to(directory / "reference")
        command = CommandProcess(reference_cli, arguments)
        command.assert_success()
        return initial_cli, arguments, time.monotonic() - command.start_time, read_outputs(reference_cli)

    return build_scenario


@pytest.mark.parametrize("command_name", ["shard", "train", "eval", "run"])
@pytest.mark.slow
def test_an_interrupted_command_resumes_to_the_outputs_of_an_uninterrupted_one(get_scenario, tmp_path, command_name):
    initial_cli, arguments, duration_seconds, expected_outputs = get_scenario(command_name)
    rng, interruption_counts = random.Random(command_name), Counter()
    for round_number in range(1, ROUND_COUNT + 3):
        with tempfile.TemporaryDirectory(dir=SMALL_DISK or tmp_path) as directory:
            cli = initial_cli.copy_to(Path(directory, "workspace"))
            cli.shards.mkdir(parents=True, exist_ok=True)
            (user_file := cli.shards / ".pool-user.tar.1.partial").write_text("not written by auxbench")
            for fault in rng.sample(FAULTS, len(FAULTS)):
                if inject_fault(cli, arguments, fault, rng.uniform(0.02, 0.6) * duration_seconds, rng):
                    interruption_counts[getattr(fault, "name", fault)] += 1
                # A shard or weights file that has its final name must be complete.
                for files, expected in zip(read_outputs(cli)[:2], expected_outputs[:2], strict=True):
                    assert all(files[name] == expected[name] for name in files if name.endswith(("tar", "tensors")))
            CommandProcess(cli, arguments).assert_success()
            user_file.unlink()
            assert read_outputs(cli) == expected_outputs
        if not interruption_counts:
            duration_seconds /= 4  # the reference run was slowed by load, so retry with earlier faults
        elif round_number >= ROUND_COUNT:
            break
    assert interruption_counts
    print(f"{command_name} recovered from", dict(interruption_counts))


def use_loader_workers_and_pause():
    """Loads batches in two processes, as with CUDA, and stops this process during its second optimizer step."""
    loading.get_loader_worker_count = lambda device: 2
    loop.SAVE_INTERVAL_SECONDS = math.inf
    original_step, step_numbers = torch.optim.SGD.step, itertools.count(1)

    def pause_and_step(optimizer):
        if next(step_numbers) == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.5)  # long enough for a worker to die of the signal
        original_step(optimizer)

    torch.optim.SGD.step = pause_and_step


@pytest.mark.slow
def test_sigterm_to_the_process_group_saves_training_with_loader_workers(sharded, trained_once):
    command = CommandProcess(sharded, ("train", *SMOKE_TRAIN_ARGS), setup=use_loader_workers_and_pause)
    process = psutil.Process(command.process.pid)
    while process.status() != psutil.STATUS_STOPPED:
        assert command.process.is_alive(), command.wait_for_exit()
        time.sleep(0.02)
    workers = process.children()
    os.killpg(process.pid, signal.SIGTERM)
    process.resume()
    exit_code, output = command.wait_for_exit()
    assert exit_code == 1 and "Interrupted" in output and "Traceback" not in output, output
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
    assert "Resuming from step 2" in sharded("train", *SMOKE_TRAIN_ARGS).stderr
    assert read_weights(sharded) == read_weights(trained_once)


@pytest.mark.slow
def test_a_failed_write_during_shard_names_the_file_and_the_remedy(cli, sources):
    cli.build_levels(sources)
    arguments = ("shard", "--similarity", "wordnet", "--size", 32, "--workers", 1)
    exit_code, output = CommandProcess(cli, arguments, max_file_bytes=30_000).wait_for_exit()
    assert exit_code == 1 and f"Error: Cannot write to {cli.shards}/" in output, output
    assert ".tar: the file size limit is exceeded. Raise `ulimit -f`" in output
    assert not list(cli.shards.glob(".*.partial"))


@pytest.mark.slow
def test_two_concurrent_commands_give_the_outputs_of_one(get_scenario, tmp_path):
    initial_cli, arguments, _, expected_outputs = get_scenario("run")
    cli = initial_cli.copy_to(tmp_path / "workspace")
    for command in [CommandProcess(cli, arguments), CommandProcess(cli, arguments)]:
        command.assert_success()
    assert read_outputs(cli) == expected_outputs


@pytest.mark.slow
def test_training_fails_if_another_command_replaces_its_shards(sharded, monkeypatch):
    original_step, step_numbers = torch.optim.SGD.step, itertools.count(1)

    def replace_shards_and_step(optimizer):
        if next(step_numbers) == 1:
            CommandProcess(sharded, ("shard", "--size", 40, "--workers", 1)).assert_success()
        original_step(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", replace_shards_and_step)
    assert "another command has just replaced it" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS)
    assert not read_weights(sharded)


def test_a_nan_weight_stops_training_and_keeps_the_last_finite_state(sharded, trained_once, monkeypatch):
    original_step, step_numbers = torch.optim.SGD.step, itertools.count(1)

    def step_and_inject_nan(optimizer):
        original_step(optimizer)
        if next(step_numbers) == 4:
            optimizer.param_groups[0]["params"][0].data.fill_(math.nan)

    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(torch.optim.SGD, "step", step_and_inject_nan)
    assert "has the last valid state" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS)
    assert not read_weights(sharded)
    assert "Resuming from step 3" in sharded("train", *SMOKE_TRAIN_ARGS).stderr
    assert read_weights(sharded) == read_weights(trained_once)
