"""`--cluster`: runs tasks on Dask workers, started locally or by SLURM, or attached to an existing scheduler."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, override

import loky
from distributed import Client, KilledWorker, LocalCluster

from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import log
lazy from auxbench.runtime.slurm import start_slurm_cluster

CONNECT_TIMEOUT_SECONDS = 15
MAX_CONCURRENT_TASKS = 4096
MAX_TASK_SUBMISSIONS = 3
RESUBMIT_DELAY_SECONDS = 2


@contextmanager
def open_dask_executor(cluster: str, worker_count: int | None) -> Iterator[tuple[Executor, Callable[[], int]]]:
    """Starts or connects to a Dask cluster. On exit it disconnects, and stops a cluster that it started.

    Args:
        cluster: `local`, `slurm`, or the URL of a scheduler.
        worker_count: Number of workers to start. Required for `slurm`; `local` defaults to one per core.

    Yields:
        An executor, and a function that returns how many tasks the cluster can currently run concurrently. Call it
        regularly while tasks are pending: it also replaces SLURM jobs, and raises AuxbenchError if none can run.

    Raises:
        AuxbenchError: The scheduler is unreachable, or SLURM is not configured or rejects the first job.
    """
    with ExitStack() as stack:
        scheduler, supervisor = cluster, None
        if cluster == "local":
            scheduler = stack.enter_context(_start_local_cluster(worker_count))
        elif cluster == "slurm":
            supervisor = stack.enter_context(start_slurm_cluster(worker_count))
            scheduler = supervisor.scheduler_address
        try:
            client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise AuxbenchError(
                f"Cannot connect to a Dask scheduler at {cluster}: {error}. Check the --cluster address."
            ) from error
        executor = _DaskExecutor(client)
        stack.callback(executor.shutdown, wait=False)
        stack.enter_context(client)
        if not client.nthreads():
            log.info("Waiting for the cluster's first worker")

        def poll_capacity() -> int:
            if supervisor:
                supervisor.maintain_jobs()
            return max(1, sum(client.nthreads().values()))

        yield executor, poll_capacity


class _DaskExecutor(ThreadPoolExecutor):
    """Submits tasks to `client`. One thread waits for each task, and resubmits it if Dask abandons it."""

    def __init__(self, client: Client) -> None:
        super().__init__(MAX_CONCURRENT_TASKS)
        self._client = client

    @override
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        # The closure hides the arguments from Dask, which would parse a tuple as a task graph and rebuild dataclasses.
        return super().submit(self._run_task, lambda: function(*arguments))

    def _run_task(self, task: Callable[[], Any]) -> Any:
        # Dask abandons a task after four worker deaths. When a job ends, all its workers die together, and the
        # scheduler can assign a task to four of them before it has removed them all.
        for _ in range(MAX_TASK_SUBMISSIONS):
            try:
                return self._client.submit(task, pure=False).result()
            except KilledWorker:
                time.sleep(RESUBMIT_DELAY_SECONDS)
        raise AuxbenchError(
            "Several Dask workers died while running the same task, possibly because they ran out of memory or "
            "reached their time limit. Increase the memory per worker or the walltime, and run the command again."
        )


def _start_local_cluster(worker_count: int | None) -> LocalCluster:
    return LocalCluster(
        n_workers=worker_count or loky.cpu_count(),
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # with None, the scheduler's HTTP server would listen on every interface
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.ERROR,
    )
