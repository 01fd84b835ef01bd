"""The optimization loop of every stage. On a CPU, a resumed run ends with the same weights as an uninterrupted one."""

import io
import math
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from auxbench.errors import AuxbenchError
from auxbench.model.nn.device import Device
from auxbench.model.nn.distributed import get_distributed_context
from auxbench.model.training.events import report_metrics
from auxbench.model.training.losses import backpropagate_loss
from auxbench.model.training.optimizers import build_optimizers, build_scheduler
from auxbench.model.training.schedules import Schedule
from auxbench.runtime.progress import Progress, log
from auxbench.storage.files import (
    FORMAT_VERSION,
    check_format_version,
    remove_partial_files,
    wrap_read_errors,
    write_atomically,
)

SAVE_INTERVAL_SECONDS = 60

type MetricHistory = list[dict[str, float]]  # `step`, `loss` and, with validation, its accuracy as `validation`


class TrainingLoop:
    """Optimizes `network` on `device` by `schedule`. It saves its state to `resume_path`, and resumes from there.

    An error about a diverged run names `rate_flag`, the flag that sets the learning rate of `schedule`.
    """

    def __init__(
        self,
        network: nn.Module,
        schedule: Schedule,
        resume_path: Path,
        device: Device,
        rate_flag: str = "--learning-rate",
    ) -> None:
        self._rate_flag = rate_flag
        device.move_module(network)
        self._network, self._schedule, self._resume_path, self._device = network, schedule, resume_path, device
        self._optimizers = build_optimizers(network, schedule)
        self._step = 0
        self._loss_sum = torch.zeros((), device=device.torch)  # since the last entry of the history
        self._history: MetricHistory = []
        self._best_weights: dict[str, Tensor] | None = None
        if resume_path.exists():
            self._load_state()
        self._schedulers = [build_scheduler(optimizer, schedule, self._step) for optimizer in self._optimizers]

    def run(
        self,
        title: str,
        iterate_losses: Callable[[range], Iterator[Tensor]],
        seed: int,
        validate: Callable[[], float] | None = None,
    ) -> MetricHistory:
        """Runs the remaining steps, and returns the history of the whole run.

        Args:
            title: The label of the progress display.
            iterate_losses: Takes the remaining steps, and yields the loss of each.
            seed: Seeds torch's generators anew for each step.
            validate: Returns an accuracy. If specified, the network ends with the weights that scored highest.

        Raises:
            KeyboardInterrupt: After SIGINT or SIGTERM, once the state is saved.
            AuxbenchError: The loss or a weight is NaN or infinite.
        """
        step_count, last_save_time = self._schedule.steps, time.monotonic()
        losses = iterate_losses(range(self._step, step_count))
        with _defer_signals() as interrupted, Progress(title, step_count, "steps", self._step) as progress:
            while self._step < step_count:
                self._run_step(losses, seed)
                progress.advance(note=self._log_metrics(validate) if self._schedule.is_log_step(self._step) else "")
                if get_distributed_context().rank:  # rank 0 saves, and decides when to stop
                    continue
                is_interrupted = interrupted.is_set()
                if is_interrupted or time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                    self._save_state()
                    last_save_time = time.monotonic()
                if is_interrupted:
                    raise KeyboardInterrupt
        if self._best_weights:
            self._network.load_state_dict(self._best_weights)
        return self._history

    def _run_step(self, losses: Iterator[Tensor], seed: int) -> None:
        self._network.train().zero_grad()
        rank_labels = range(get_distributed_context().rank)  # empty on rank 0, which is seeded like a single process
        with self._device.seed_generators("step", seed, self._step, *rank_labels), self._device.autocast():
            loss = next(losses)
        backpropagate_loss(loss)
        if self._schedule.max_gradient_norm:
            nn.utils.clip_grad_norm_(self._network.parameters(), self._schedule.max_gradient_norm)
        for optimizer, scheduler in zip(self._optimizers, self._schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        self._loss_sum += loss.detach()  # stays on the device, since reading it would synchronize with a GPU
        self._step += 1

    def _log_metrics(self, validate: Callable[[], float] | None) -> str:
        step_count = self._step - (self._history[-1]["step"] if self._history else 0)
        metrics = {"step": self._step, "loss": round(self._read_finite_loss_sum() / step_count, 4)}
        self._loss_sum.zero_()
        summary = f"loss {metrics['loss']:.3f}"
        if validate:
            accuracy = metrics["validation"] = round(validate(), 4)
            summary += f", validation {accuracy:.1f}%"
            if all(accuracy > earlier["validation"] for earlier in self._history):
                self._best_weights = {name: tensor.clone() for name, tensor in self._network.state_dict().items()}
        self._history.append(metrics)
        learning_rate = self._schedule.learning_rate * self._schedule.get_lr_multiplier(self._step - 1)
        reported = {name: value for name, value in metrics.items() if name != "step"}
        report_metrics(self._step, self._schedule.steps, reported | {"learning_rate": learning_rate})
        return summary

    def _read_finite_loss_sum(self) -> float:
        # A step can make a weight NaN before any loss shows it. Multiplying by 0 keeps only NaN and infinity.
        weight_sum = torch.stack([parameter.detach().sum() for parameter in self._network.parameters()]).sum()
        if not math.isfinite(loss_sum := (self._loss_sum + 0 * weight_sum).item()):
            state_note = f" {self._resume_path} has the last valid state." if self._resume_path.exists() else ""
            raise AuxbenchError(
                f"The loss or a weight is NaN or infinite at step {self._step:,} "
                f"(learning_rate={self._schedule.learning_rate}).{state_note} Lower {self._rate_flag}."
            )
        return loss_sum

    def _save_state(self) -> None:
        self._read_finite_loss_sum()  # an invalid state must not overwrite the last valid one
        content = {
            "format_version": FORMAT_VERSION,
            "state": {
                "step": self._step,
                "loss_sum": self._loss_sum,
                "curve": self._history,
                "best_weights": self._best_weights,
            },
            "network": self._network.state_dict(),
            "optimisers": [optimizer.state_dict() for optimizer in self._optimizers],
        }
        torch.save(content, buffer := io.BytesIO())  # writing directly, torch reports a full disk as a RuntimeError
        remove_partial_files(self._resume_path.parent, self._resume_path.name)
        with write_atomically(self._resume_path) as partial_path:
            partial_path.write_bytes(buffer.getvalue())

    def _load_state(self) -> None:
        hint = "Delete it to restart this stage."
        with wrap_read_errors(self._resume_path, hint, RuntimeError, pickle.UnpicklingError):
            content: dict[str, Any] = torch.load(self._resume_path, map_location="cpu", weights_only=True)
            check_format_version(content["format_version"], self._resume_path)
            self._network.load_state_dict(content["network"])
            for optimizer, optimizer_state in zip(self._optimizers, content["optimisers"], strict=True):
                optimizer.load_state_dict(optimizer_state)
            state = content["state"]
            self._step, self._history, self._best_weights = state["step"], state["curve"], state["best_weights"]
            self._loss_sum.copy_(state["loss_sum"])
        log.info("Resuming from step %s", f"{self._step:,}")


@contextmanager
def _defer_signals() -> Iterator[threading.Event]:
    """Makes SIGINT and SIGTERM only set the event, so that the current step can finish and be saved."""
    interrupted = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: interrupted.set()) for number in signals}
    try:
        yield interrupted
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
