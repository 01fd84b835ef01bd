"""Failures of a device or of its fast paths."""

import logging

import pytest
import torch
from torch._inductor import config as inductor_config

from auxbench.model.nn.device import compile_with_fallback
from tests.helpers import SMOKE_TRAIN_ARGS


@pytest.mark.slow
def test_a_failed_compilation_runs_eagerly_and_warns_once(caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("auxbench"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("auxbench"), "propagate", False)
    compute_loss = compile_with_fallback(lambda weights: (weights**2).sum())
    weights = torch.tensor([1.0, 2.0], requires_grad=True)
    with inductor_config.patch({"cpp.cxx": (str(tmp_path / "missing-compiler"),)}):
        for _ in range(2):
            compute_loss(weights).backward()
    assert weights.grad.tolist() == [4, 8]
    (message,) = [record.getMessage() for record in caplog.records if record.name == "auxbench"]
    assert "continues without it" in message
    assert "compiler" in message


def test_a_gpu_without_kernels_is_reported_before_training(sharded, monkeypatch):
    def raise_kernel_error(device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nDetails")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", raise_kernel_error)
    message = sharded.run_failing("train", *SMOKE_TRAIN_ARGS, "--device", "cuda")
    assert "no kernel image" in message
    assert "--device cpu" in message
    assert not list(sharded.runs.glob("*.safetensors"))
