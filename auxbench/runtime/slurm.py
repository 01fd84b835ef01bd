"""`--cluster slurm`: a Dask scheduler in this process, and the SLURM jobs that provide its workers.

dask-jobqueue writes the job scripts, but does not manage the jobs: it never queries the queue, so it neither replaces
a job with several workers nor notices one that ends before it connects.
"""

import itertools
import math
import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
from dask_jobqueue.slurm import SLURMCluster, SLURMJob  # not lazy: the import loads the defaults of `jobqueue.slurm`
from distributed import SchedulerPlugin

from auxbench.errors import AuxbenchError, UsageError, get_first_line
from auxbench.runtime.progress import log

MIN_POLL_SECONDS = 1
MAX_POLL_SECONDS = 15
COMMAND_TIMEOUT_SECONDS = 30
QUEUE_OUTAGE_TIMEOUT_SECONDS = 120
LOG_TAIL_BYTES = 4096
LOG_TAIL_LINE_COUNT = 15


class _CommandError(AuxbenchError):
    """Reports that a SLURM command failed."""


@dataclass
class _Job:
    job_id: str
    log_path: Path
    has_connected: bool = False


@contextmanager
def start_slurm_cluster(worker_count: int | None) -> Iterator[JobSupervisor]:
    """Starts a scheduler and submits jobs for `worker_count` workers. On exit it cancels them.

    Raises:
        AuxbenchError: Dask's `jobqueue.slurm` configuration is incomplete or invalid, or SLURM rejects the first job.
    """
    core_count, memory, process_count, interface, scheduler_options = (
        dask.config.get(f"jobqueue.slurm.{key}")
        for key in ("cores", "memory", "processes", "interface", "scheduler-options")
    )
    if not (worker_count and core_count and memory):
        raise UsageError(
            "--cluster slurm requires --workers, and the cores and memory per job in Dask's configuration, such as "
            "DASK_JOBQUEUE__SLURM__CORES=16 and DASK_JOBQUEUE__SLURM__MEMORY=32GB. See the script in docs/clusters.md."
        )
    if not (interface or "host" in (scheduler_options or {})):
        raise UsageError(
            "--cluster slurm requires the interface of the cluster's private network, such as "
            "DASK_JOBQUEUE__SLURM__INTERFACE=ib0, because anyone who can reach a Dask scheduler can run code on it."
        )
    process_count = process_count or core_count
    try:
        scheduler_options = {"dashboard_address": "127.0.0.1:0", "dashboard": False} | (scheduler_options or {})
        cluster = SLURMCluster(processes=process_count, scheduler_options=scheduler_options)
    except (RuntimeError, TypeError, ValueError) as error:
        raise AuxbenchError(
            f"Cannot start the Dask scheduler: {get_first_line(error, 300)}. Check the DASK_JOBQUEUE__SLURM__ "
            f"variables (CORES={core_count}, MEMORY={memory}, INTERFACE={interface})."
        ) from error
    with cluster:
        supervisor = JobSupervisor(cluster.scheduler, math.ceil(worker_count / process_count), process_count)
        try:
            supervisor.submit_first_job()
            yield supervisor
        finally:
            supervisor.cancel_jobs()


class _WorkerTracker(SchedulerPlugin):  # type: ignore[misc]
    """Records the jobs whose workers connect. The scheduler calls it in its own thread."""

    def __init__(self) -> None:
        self.job_names_by_address: dict[str, str] = {}  # of the workers that are connected now
        self.connected_job_names: set[str] = set()  # of every worker so far
        self.has_lost_worker = False

    def add_worker(self, scheduler: Any, worker: str) -> None:
        job_name = str(scheduler.workers[worker].name).partition("-")[0]  # Dask appends "-<process number>"
        self.job_names_by_address[worker] = job_name
        self.connected_job_names.add(job_name)

    def remove_worker(self, scheduler: Any, worker: str, **_: object) -> None:
        self.job_names_by_address.pop(worker, None)
        self.has_lost_worker = True


class JobSupervisor:
    """Keeps `job_count` jobs of `process_count` workers each queued or running, for the Dask `scheduler`.

    A job fails if it ends before any of its workers connects. After more than `job_count` failures in a row,
    submission pauses until another job connects or ends normally.
    """

    def __init__(self, scheduler: Any, job_count: int, process_count: int) -> None:
        self.scheduler_address: str = scheduler.contact_address or scheduler.address
        self._job_count, self._process_count = job_count, process_count
        self._jobs: dict[str, _Job] = {}
        self._job_names = (f"job{number}" for number in itertools.count())
        self._failure_count, self._last_failure = 0, ""
        self._poll_seconds: float = 0
        self._last_poll_time = self._last_contact_time = time.monotonic()
        self._tracker = _WorkerTracker()
        scheduler.add_plugin(self._tracker)

    def submit_first_job(self) -> None:
        """Submits one job, and raises AuxbenchError if SLURM rejects it. `maintain_jobs` submits the others."""
        try:
            self._submit_job()
        except _CommandError as error:
            raise AuxbenchError(
                f"SLURM job submission failed: {error}. Check Dask's jobqueue.slurm configuration."
            ) from error

    def maintain_jobs(self) -> None:
        """Replaces the jobs that have ended. It limits its own rate of queries, so it may be called at any rate.

        Raises:
            AuxbenchError: No job is queued or running and the last ones failed, or the queue cannot be queried.
        """
        if self._tracker.has_lost_worker:
            self._tracker.has_lost_worker, self._poll_seconds = False, MIN_POLL_SECONDS
        if time.monotonic() - self._last_poll_time < self._poll_seconds:
            return
        self._poll_seconds = min(2 * self._poll_seconds or MIN_POLL_SECONDS, MAX_POLL_SECONDS)
        self._remove_ended_jobs()
        while len(self._jobs) < self._job_count and self._failure_count <= self._job_count:
            try:
                self._submit_job()
            except _CommandError as error:
                self._failure_count += self._job_count  # the remaining jobs would be rejected too
                self._last_failure = f"SLURM job submission failed: {error}."
                log.warning("%s", self._last_failure)
                break
        self._last_poll_time = time.monotonic()
        if not self._jobs and self._failure_count > self._job_count:
            raise AuxbenchError(
                "No SLURM job is queued or running, and the replacements failed too. Check that the compute nodes can "
                f"run this Python environment and reach {self.scheduler_address}, then run the same command to "
                f"resume. {self._last_failure}"
            )

    def cancel_jobs(self) -> None:
        """Cancels every job that is queued or running."""
        if job_ids := [job.job_id for job in self._jobs.values()]:
            try:
                _run_command("scancel", *job_ids)
            except _CommandError as error:
                log.warning("Could not cancel the SLURM jobs %s: %s.", " ".join(job_ids), error)

    def _submit_job(self) -> None:
        name = next(self._job_names)
        template = SLURMJob(self.scheduler_address, name=name, processes=self._process_count)
        with template.job_file() as script_path:
            output = _run_command("sbatch", script_path)
        if not (match := re.search(r"(?:^|Submitted batch job )(\d+)(?:$|;| on )", output, re.MULTILINE)):
            raise _CommandError(f"`sbatch` printed no job ID: {output.strip()!r}")
        job_id = match[1]
        if template.log_directory:
            log_path = Path(template.log_directory, f"{template.job_name}-{job_id}.err")
        else:
            log_path = Path(f"slurm-{job_id}.out")
        self._jobs[name] = _Job(job_id, log_path.absolute())
        self._poll_seconds = min(self._poll_seconds, MIN_POLL_SECONDS)

    def _remove_ended_jobs(self) -> None:
        active_job_ids = self._list_active_job_ids()
        for name, job in list(self._jobs.items()):
            if not job.has_connected and name in self._tracker.connected_job_names:
                job.has_connected, self._failure_count = True, 0
            if job.job_id in active_job_ids:
                continue
            del self._jobs[name]
            if job.has_connected:
                self._failure_count = 0
                log.info("SLURM job %s has ended. Submitting a replacement", job.job_id)
            else:
                self._failure_count += 1
                summary = f"SLURM job {job.job_id} ended before any of its workers connected."
                self._last_failure = f"{summary} {_quote_log(job)}"
                log.warning("%s", summary)

    def _list_active_job_ids(self) -> set[str]:
        """Returns the IDs of the queued and running jobs. If `squeue` fails, every job counts as active."""
        try:
            output = _run_command("squeue", "--me", "--all", "--noheader", "--format=%i")
        except _CommandError as error:
            if self._tracker.job_names_by_address:
                self._last_contact_time = time.monotonic()
            elif time.monotonic() - self._last_contact_time > QUEUE_OUTAGE_TIMEOUT_SECONDS:
                raise AuxbenchError(
                    f"No worker is connected, and the SLURM queue has been unavailable for "
                    f"{QUEUE_OUTAGE_TIMEOUT_SECONDS} seconds: {error}. Run the same command to resume when `squeue` "
                    "works."
                ) from error
            return {job.job_id for job in self._jobs.values()}
        self._last_contact_time = time.monotonic()
        return set(output.split())


def _run_command(*arguments: str) -> str:
    """Returns the stdout of a SLURM command, or raises `_CommandError`."""
    # A user's SQUEUE_PARTITION or SQUEUE_STATES would hide jobs that are still active.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(
            arguments, capture_output=True, errors="replace", env=environment, timeout=COMMAND_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _CommandError(f"cannot run `{arguments[0]}`: {getattr(error, 'strerror', error)}") from error
    if result.returncode:
        reason = " ".join(result.stderr.split()).rstrip(".")
        raise _CommandError(f"`{arguments[0]}` exited with status {result.returncode}: {reason}")
    return result.stdout


def _quote_log(job: _Job) -> str:
    """Returns a sentence with the last lines of the log of `job`, or with a command that shows why it has none."""
    try:
        with job.log_path.open("rb") as stream:
            stream.seek(max(0, job.log_path.stat().st_size - LOG_TAIL_BYTES))
            lines = stream.read().decode(errors="replace").strip().splitlines()[-LOG_TAIL_LINE_COUNT:]
    except OSError:
        lines = []
    if not lines:
        return f"It wrote nothing to {job.log_path}. `sacct -j {job.job_id}` shows its exit status."
    return f"Its log, {job.log_path}, ends with:" + "".join(f"\n    {line}" for line in lines)
