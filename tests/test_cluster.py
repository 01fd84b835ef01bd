"""`shard --cluster` with real Dask workers on loopback, and the lifetime of worker processes."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.helpers import CHECKOUT, find_free_port, make_tar, read_directory, write_files

SHARD_ARGS = ("shard", "--similarity", "wordnet", "--size", 32, "--all")
TIMEOUT_SECONDS = 300
# Stubs for SLURM's commands. A job is a process group, whose ID is the job ID. It stays in the queue while `hold`
# exists. So that machine load cannot affect a test, its walltime counts from when it has used its `SHARD_LIMIT`.
SLURM_SCRIPTS = {
    "sbatch": """#!/bin/bash
[ -e reject ] && { cat reject >&2; exit 1; }
cp "$1" "script.$$"  # Dask deletes the script as soon as sbatch returns
set -m
run-job "script.$$" </dev/null >/dev/null 2>&1 &
touch "job.$!"
echo "Submitted batch job $!"
""",
    "run-job": """#!/bin/bash
while [ -e hold ]; do sleep 0.1; done
SLURM_JOB_ID=$$ bash "$1" >"slurm-$$.out" 2>&1 &
while kill -0 $! && [ ! -e "limit.$$" ]; do sleep 0.1; done
[ -e "limit.$$" ] && sleep "$(sed -n 's/^#SBATCH -t 00:00://p' "$1")"
touch "ended.$$"
kill -KILL 0
""",
    "squeue": """#!/bin/bash
echo >>queries
[ -e outage ] && { cat outage >&2; exit 1; }
for job in job.*; do [ -e "ended.${job#job.}" ] || echo "${job#job.}"; done
""",
    "scancel": """#!/bin/bash
for id; do touch "ended.$id" "cancelled.$id"; kill -KILL -- "-$id"; done
true
""",
}
SITECUSTOMIZE_SOURCE = """
import os, sys, time

sys.modules["torch"] = None  # otherwise webdataset imports it, which takes seconds in each Dask worker

def block_first_writer(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".tar"):
        try:
            os.symlink(str(os.getpid()), os.environ["BLOCKED_WRITER_LINK"])  # atomic, so one process succeeds
        except FileExistsError:
            return
        time.sleep(600)

if "BLOCKED_WRITER_LINK" in os.environ:
    sys.addaudithook(block_first_writer)

renamed_shards = []

def block_at_shard_limit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".tar"):
        renamed_shards.append(arguments[1])
        if len(renamed_shards) > int(os.environ["SHARD_LIMIT"]):
            open("limit." + os.environ["SLURM_JOB_ID"], "w").close()
            time.sleep(600)

if "SLURM_JOB_ID" in os.environ and "SHARD_LIMIT" in os.environ and not any(n[:6] == "ended." for n in os.listdir()):
    sys.addaudithook(block_at_shard_limit)
"""


@pytest.fixture(autouse=True)
def subprocess_hooks(tmp_path, monkeypatch):
    """Makes every Python subprocess run `SITECUSTOMIZE_SOURCE` at startup."""
    directory = write_files(tmp_path / "site", {"sitecustomize.py": SITECUSTOMIZE_SOURCE.encode()})
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)


@contextmanager
def start_with_blocked_writer(cli, *flags):
    """Starts `shard`, and yields its process and the first worker to write a tar, blocked before it renames that."""
    link = cli.workspace.with_name("blocked-writer")
    with cli.start_process(*SHARD_ARGS, *flags, env=os.environ | {"BLOCKED_WRITER_LINK": str(link)}) as process:
        try:
            wait_until(lambda: link.is_symlink() or process.poll() is not None)
            assert link.is_symlink(), process.communicate()
            worker = psutil.Process(int(link.readlink().name))
            try:
                yield process, worker
            finally:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
        finally:
            process.kill()


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_a_local_cluster_listens_only_on_loopback_and_survives_a_killed_worker(cli, sources, sharded_once):
    cli.build_levels(sources)
    with start_with_blocked_writer(cli, "--cluster", "local", "--workers", 2) as (process, worker):
        parent = psutil.Process(process.pid)
        processes = [parent, *parent.children(recursive=True)]
        connections = [connection for member in processes for connection in member.net_connections()]
        worker.kill()
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, stderr
    listening_ips = {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    assert listening_ips == {"127.0.0.1"}
    assert read_directory(cli.shards) == read_directory(sharded_once.shards)


@pytest.mark.slow
def test_an_external_scheduler_shards_a_gzipped_pool_identically_to_local_workers(cli, sources, tmp_path):
    from distributed import LocalCluster  # imported here to keep test collection fast

    class_tars = {f"{path.name}.tar": make_tar(read_directory(path)) for path in (sources / "pool").iterdir()}
    (pool_path := tmp_path / "pool.tar.gz").write_bytes(make_tar(class_tars, "w:gz"))
    cli.build_levels(sources, aux=[pool_path])
    reference_cli = cli.copy_to(tmp_path / "reference")
    reference_cli(*SHARD_ARGS, "--workers", 1)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, scheduler_kwargs={"dashboard": False}, **loopback) as cluster:
        cli(*SHARD_ARGS, "--cluster", cluster.scheduler_address)
    assert read_directory(cli.shards) == read_directory(reference_cli.shards)


@pytest.fixture
def slurm_directory(cli, sources, tmp_path, monkeypatch):
    """The working directory, which holds the state of the SLURM stubs. Dask has the documented settings."""
    cli.build_levels(sources)
    launcher = (
        f'#!/bin/bash\nexec {sys.executable} -m auxbench "$@" {" ".join(cli.build_arguments(SHARD_ARGS[1:-1]))}\n'
    )
    scripts = {name: script.encode() for name, script in (SLURM_SCRIPTS | {"auxbench": launcher}).items()}
    for path in write_files(tmp_path / "bin", scripts).iterdir():
        path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    (directory := tmp_path / "slurm").mkdir()
    monkeypatch.chdir(directory)
    yield directory
    for job_id in set(list_job_ids(directory)) - set(list_job_ids(directory, "ended")):
        with suppress(ProcessLookupError):
            os.killpg(job_id, signal.SIGKILL)


def list_job_ids(slurm_directory, state="job"):
    return sorted(int(path.suffix[1:]) for path in slurm_directory.glob(f"{state}.*"))


def read_documented_script():
    """Returns the script in docs/clusters.md, scaled down to one job of two cores on loopback, with a 1 s walltime."""
    [script] = re.findall(r"```sh\n([^`]*--cluster slurm[^`]*)```", (CHECKOUT / "docs" / "clusters.md").read_text())
    for prefix, value in {"CORES=": "2", "WALLTIME=": "00:00:01", "INTERFACE=": "lo", "--workers ": "2"}.items():
        script, count = re.subn(rf"{prefix}\S+", prefix + value, script)
        assert count == 1
    return script


@pytest.fixture
def run_failing_slurm(cli, slurm_directory, monkeypatch):
    """A function that returns the error of an in-process `shard`. Its keywords override the documented settings."""
    import dask.config

    monkeypatch.setattr("auxbench.runtime.slurm.MIN_POLL_SECONDS", 0.01)
    monkeypatch.setattr("auxbench.runtime.slurm.MAX_POLL_SECONDS", 0.05)
    monkeypatch.setattr("auxbench.runtime.parallel.CAPACITY_POLL_SECONDS", 0.05)

    def run_shard(**overrides):
        variables = dict(re.findall(r"(DASK_\w+)=(\S+)", read_documented_script()))
        settings = dask.config.collect_env(variables)["jobqueue"]["slurm"] | overrides
        with dask.config.set({f"jobqueue.slurm.{key}": value for key, value in settings.items()}):
            return cli.run_failing(*SHARD_ARGS, "--cluster", "slurm", "--workers", 4)

    return run_shard


@pytest.mark.slow
def test_the_documented_script_waits_in_the_queue_and_replaces_an_expired_job(cli, slurm_directory, sharded_once):
    (slurm_directory / "hold").touch()
    (queries_path := slurm_directory / "queries").touch()
    command, environment = ["bash", "-c", read_documented_script()], os.environ | {"SHARD_LIMIT": "3"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            wait_until(lambda: len(queries_path.read_text()) >= 2 or process.poll() is not None)
            (slurm_directory / "hold").unlink()
            _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0 and "Traceback" not in stderr, stderr
    shards, expected_shards = read_directory(cli.shards), read_directory(sharded_once.shards)
    assert shards.keys() == expected_shards.keys()
    assert all(shards[name] == expected_shards[name] for name in shards if name != "_info.json")  # has --per-class
    [expired_id], [cancelled_id] = (list_job_ids(slurm_directory, state) for state in ("limit", "cancelled"))
    assert list_job_ids(slurm_directory) == sorted([expired_id, cancelled_id])
    assert "--nworkers 2" in next(slurm_directory.glob("script.*")).read_text()


def test_jobs_that_end_before_connecting_stop_the_command_with_their_log(run_failing_slurm, slurm_directory):
    message = run_failing_slurm(python="/missing/python")
    assert "No SLURM job is queued or running" in message and "/missing/python: No such file" in message
    assert 3 <= len(list_job_ids(slurm_directory)) <= 4  # two jobs, and at most one replacement of each


def test_a_rejected_job_is_reported(run_failing_slurm, slurm_directory):
    (slurm_directory / "reject").write_text("sbatch: error: invalid partition specified")
    assert "submission failed: `sbatch` exited with status 1: sbatch: error: invalid partition" in run_failing_slurm()


def test_an_unavailable_queue_is_reported_and_the_jobs_are_cancelled(run_failing_slurm, slurm_directory, monkeypatch):
    monkeypatch.setattr("auxbench.runtime.slurm.QUEUE_OUTAGE_TIMEOUT_SECONDS", 0.3)
    write_files(slurm_directory, {"hold": b"", "outage": b"Unable to contact slurm controller"})
    assert "Unable to contact slurm controller" in run_failing_slurm()
    assert list_job_ids(slurm_directory, "cancelled") == list_job_ids(slurm_directory) != []


def test_an_unknown_interface_is_reported(run_failing_slurm):
    assert "INTERFACE=missing0" in run_failing_slurm(interface="missing0")


def test_an_unavailable_cluster_is_reported(cli, sources, monkeypatch):
    monkeypatch.setattr("auxbench.runtime.cluster.CONNECT_TIMEOUT_SECONDS", 0.2)
    cli.build_levels(sources)
    assert "local, slurm" in cli.run_failing(*SHARD_ARGS, "--cluster", "pbs", status=2)
    assert "DASK_JOBQUEUE__SLURM__CORES" in cli.run_failing(*SHARD_ARGS, "--cluster", "slurm", status=2)
    address = f"tcp://127.0.0.1:{find_free_port()}"
    assert f"Cannot connect to a Dask scheduler at {address}" in cli.run_failing(*SHARD_ARGS, "--cluster", address)
    monkeypatch.setitem(sys.modules, "auxbench.runtime.cluster", None)  # as if Dask were not installed
    assert "`pip install '.[cluster]'` in the auxbench checkout" in cli.run_failing(*SHARD_ARGS, "--cluster", "local")


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX reparenting of orphaned processes")
def test_workers_exit_when_their_parent_is_killed(cli, sources):
    cli.build_levels(sources)
    with start_with_blocked_writer(cli, "--workers", 1) as (process, worker):
        process.kill()
        wait_until(lambda: has_exited(worker), timeout_seconds=20)
