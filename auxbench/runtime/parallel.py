"""Runs tasks in worker processes, on this machine or on a Dask cluster."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, contextmanager
from typing import Self

lazy import loky

from auxbench.errors import AuxbenchError

CAPACITY_POLL_SECONDS = 1  # a cluster can gain or lose workers while no task finishes

type Backend = tuple[Executor, Callable[[], int]]  # the function checks the workers, and returns their capacity


class WorkerPool:
    """Process pool that starts with its first task, and terminates its workers on exit.

    Args:
        worker_count: Number of workers, or None for one per core.
        cluster: `local`, `slurm` or a scheduler's URL to use Dask, or None to use local processes.
    """

    def __init__(self, worker_count: int | None = None, cluster: str | None = None) -> None:
        self._worker_count, self._cluster, self._exit_stack = worker_count, cluster, ExitStack()
        self._backend: Backend | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._exit_stack.close()

    def map_unordered[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Applies `function` to each of `tasks`, and yields the results in order of completion.

        `tasks` is consumed lazily, at most two per worker at a time, because a task can use much memory or disk space.

        Raises:
            AuxbenchError: A worker process died, or the cluster could not be started or cannot provide workers.
        """
        pending: set[Future[Result]] = set()

        def wait_for_results() -> list[Result]:
            completed = wait(pending, CAPACITY_POLL_SECONDS, FIRST_COMPLETED).done
            pending.difference_update(completed)
            return [future.result() for future in completed]

        try:
            for task in tasks:
                self._backend = self._backend or self._start_backend()
                executor, poll_capacity = self._backend
                with block_signals(signal.SIGINT):  # Ctrl-C must not reach a new worker before its initializer runs
                    pending.add(executor.submit(function, task))
                while len(pending) >= 2 * poll_capacity():
                    yield from wait_for_results()
            while pending:
                poll_capacity()
                yield from wait_for_results()
        except BrokenExecutor as error:
            raise AuxbenchError(
                "A worker process died, possibly because it ran out of memory. Run the command again with fewer "
                "--workers."
            ) from error

    def _start_backend(self) -> Backend:
        if not self._cluster:
            return self._exit_stack.enter_context(_open_process_executor(self._worker_count))
        try:
            from auxbench.runtime.cluster import open_dask_executor
        except ImportError as error:
            raise AuxbenchError(
                f"--cluster {self._cluster} requires Dask. Run `pip install '.[cluster]'` in the auxbench checkout."
            ) from error
        return self._exit_stack.enter_context(open_dask_executor(self._cluster, self._worker_count))


@contextmanager
def block_signals(*signals: signal.Signals) -> Iterator[None]:
    """Defers `signals` in this thread until the block ends. A process that the block starts inherits the mask."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def _open_process_executor(requested_count: int | None) -> Iterator[Backend]:
    worker_count = requested_count or loky.cpu_count()
    executor = loky.ProcessPoolExecutor(
        worker_count,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
        # loky would mistake the near-duplicate index for a memory leak, and restart the worker that loaded it.
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"},
    )
    try:
        yield executor, lambda: worker_count
    finally:
        executor.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the parent handles these, and terminates the workers
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_watch_parent, args=(parent_pid,), daemon=True).start()


def _watch_parent(parent_pid: int) -> None:
    """Exits when the parent dies. That releases the parent's lock, so an orphaned worker must stop writing."""
    while os.getppid() == parent_pid:
        time.sleep(0.1)
    os._exit(1)
