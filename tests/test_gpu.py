"""Training and evaluation on CUDA, compared with the CPU. `make test-gpu` runs only this file."""

import json
import signal
from pathlib import Path

import pytest
import torch

from auxbench.model.features import loading
from auxbench.model.methods.meta_inc import MetaInc
from auxbench.model.nn import device
from auxbench.runtime.registry import METHODS
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS

pytestmark = [pytest.mark.packaged_models, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
CUDA_ARGS = ("--device", "cuda")
TRAIN_BACKBONE_COMMAND = ("train", *SMOKE_TRAIN_ARGS, *CUDA_ARGS, "--no-aux", "--steps", 200)


def read_losses(paths):
    return [point["loss"] for point in json.loads(Path(paths[0]).with_suffix(".json").read_text())["curve"]]


def add_step_hook(monkeypatch, hook):
    steps, original_step = [], torch.optim.SGD.step

    def step_and_run_hook(optimizer):
        steps.append(original_step(optimizer))
        hook(len(steps))

    monkeypatch.setattr(torch.optim.SGD, "step", step_and_run_hook)


@pytest.mark.parametrize("name", METHODS.list_names())
def test_each_method_trains_on_cuda_and_scores_as_on_the_cpu(sharded, name):
    sharded("train", *SMOKE_TRAIN_ARGS, *CUDA_ARGS, "--steps", 40, "--method", name)
    method = METHODS.load(name)
    for setting in ["incremental-transductive", "transductive"] if issubclass(method, MetaInc) else method.settings[:1]:
        options = ["--option", "adaptation-steps=2"] if name == "s2i" else []
        command = (
            "eval",
            *SMOKE_EVAL_ARGS,
            "--method",
            name,
            "--setting",
            setting,
            "--queries",
            1,
            "--episodes",
            60,
            *options,
        )
        on_cuda, on_cpu = sharded.run_json(*command, *CUDA_ARGS), sharded.run_json(*command)
        assert {record["device"] for record in on_cuda} == {"cuda"}
        expected = [record["accuracy"] for record in on_cpu]
        assert [record["accuracy"] for record in on_cuda] == pytest.approx(expected, abs=3)


def test_cached_and_streamed_images_give_the_same_losses(sharded, tmp_path, monkeypatch):
    cached_losses = read_losses(sharded.copy_to(tmp_path / "cached").run_json(*TRAIN_BACKBONE_COMMAND, "--steps", 20))
    monkeypatch.setattr(loading, "MAX_GPU_CACHE_FRACTION", 0)
    assert read_losses(sharded.run_json(*TRAIN_BACKBONE_COMMAND, "--steps", 20))[:4] == pytest.approx(
        cached_losses[:4], abs=0.05
    )


@pytest.mark.parametrize("mode", ["cached", "streamed", "compiled", "muon"])
def test_training_learns_without_gpu_synchronization_and_resumes(sharded, monkeypatch, mode):
    if mode == "streamed":
        monkeypatch.setattr(loading, "MAX_GPU_CACHE_FRACTION", 0)
    if mode == "compiled":
        monkeypatch.setattr(device, "MIN_STEPS_TO_COMPILE", 1)
    command = (*TRAIN_BACKBONE_COMMAND, "--preset", "quick" if mode == "muon" else "smoke")

    def set_sync_mode_and_interrupt(step):
        torch.cuda.set_sync_debug_mode("error" if 11 <= step < 19 else "default")  # every tenth step reads the loss
        if step == 25:
            signal.raise_signal(signal.SIGINT)

    add_step_hook(monkeypatch, set_sync_mode_and_interrupt)
    try:
        assert "same command" in sharded.run_failing(*command)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    losses = read_losses(sharded.run_json(*command))
    assert len(losses) == 20
    assert losses[-1] < losses[0] * 0.6
