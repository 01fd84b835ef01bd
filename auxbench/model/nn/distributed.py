"""Distributed execution across the processes that `torchrun` starts.

Rank 0 runs the command as a single process would, so only it acquires locks, writes files and prints. The worker ranks
wait for it to call `run_on_all_ranks`, and then run the same function on their partition of the work.
"""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import distributed

from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import log

PROCESS_GROUP_TIMEOUT = timedelta(days=30)  # the worker ranks are idle for as long as rank 0 trains a method


@dataclass(frozen=True)
class DistributedContext:
    """This process's `rank` among the `world_size` processes that run the current function."""

    rank: int = 0
    world_size: int = 1

    def select_local[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's partition of `items`, assigned round-robin."""
        return items[self.rank :: self.world_size]

    def gather_objects[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        distributed.all_gather_object(values, value)
        return values


_current_context = DistributedContext()


def get_distributed_context() -> DistributedContext:
    """Return this process's context inside `run_on_all_ranks`, and a single-process context anywhere else."""
    return _current_context


def has_worker_ranks() -> bool:
    """Return whether worker ranks are waiting for a task. This is false inside `run_on_all_ranks`."""
    return distributed.is_initialized() and _current_context.world_size == 1


def run_on_all_ranks[T](function: Callable[..., T], *args: object, **rank_zero_kwargs: object) -> T:
    """Call `function` on every rank, or only in this process if no worker ranks are waiting.

    Args:
        function: A picklable function.
        *args: Positional arguments. Each worker rank receives a pickled copy.
        **rank_zero_kwargs: Keyword arguments that only rank 0 receives.

    Returns:
        The result of rank 0.

    Raises:
        AuxbenchError: A worker rank has exited.
    """
    if not has_worker_ranks():
        return function(*args, **rank_zero_kwargs)
    with _wrap_communication_errors():
        distributed.broadcast_object_list([(function, args)])
        with _use_distributed_context():
            return function(*args, **rank_zero_kwargs)


def create_gradient_group(device: torch.device) -> Any:
    """Create an NCCL process group for gradients on a CUDA `device`. Otherwise return None, the default gloo group."""
    return distributed.new_group(backend="nccl") if device.type == "cuda" else None


@contextmanager
def init_process_group() -> Iterator[None]:
    """Initialize the process group. Only rank 0 enters the context; worker ranks run its tasks and then exit."""
    distributed.init_process_group("gloo", timeout=PROCESS_GROUP_TIMEOUT)
    if distributed.get_rank():
        _run_worker_loop()
    yield
    distributed.broadcast_object_list([None])
    distributed.destroy_process_group()


def _run_worker_loop() -> NoReturn:
    """Run the tasks that rank 0 broadcasts, until it broadcasts None."""
    log.setLevel(logging.ERROR)
    # On a signal, rank 0 needs the workers to finish its current step. It then saves its state and disconnects.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    try:
        while True:
            distributed.broadcast_object_list(task := [None])
            if task[0] is None:
                distributed.destroy_process_group()
                sys.exit(0)
            function, args = task[0]
            with _use_distributed_context():
                function(*args)
    except RuntimeError as error:
        if not _is_communication_error(error):
            raise
        os._exit(1)  # rank 0 reports the error


@contextmanager
def _use_distributed_context() -> Iterator[None]:
    global _current_context
    _current_context = DistributedContext(distributed.get_rank(), distributed.get_world_size())
    try:
        yield
    finally:
        _current_context = DistributedContext()


@contextmanager
def _wrap_communication_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _is_communication_error(error):
            raise
        raise AuxbenchError(
            "Another process of this distributed run has exited. Run the same command to resume."
        ) from error


def _is_communication_error(error: RuntimeError) -> bool:
    return isinstance(error, distributed.DistError) or "gloo" in str(error)
