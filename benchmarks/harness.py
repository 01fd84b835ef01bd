"""Runs each implementation in a separate process, to isolate its time and its peak memory."""

import importlib
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

PROJECT_ROOT = Path(__file__).parents[1]
AUXBENCH_EXECUTABLE = Path(sys.executable).with_name("auxbench")


@dataclass(frozen=True)
class Measurement:
    """The duration of one run, the peak resident memory of its largest process, and its output."""

    seconds: float
    peak_mb: int
    output: Any = None

    def divide_by(self, item_count: int) -> Self:
        """Returns the measurement with the duration per item, for a run that processed `item_count` items."""
        return replace(self, seconds=self.seconds / item_count)


def measure_function(function, *arguments, thread_count=None, timeout=None) -> Measurement:
    """Calls `function(*arguments)` in a new process. It times itself, and returns its seconds and its output.

    `thread_count` sets `OMP_NUM_THREADS`. Raises `subprocess.SubprocessError` on failure or after `timeout` seconds.
    """
    module_spec = sys.modules[function.__module__].__spec__  # has the importable name even under `python -m`
    assert module_spec
    environment = os.environ | ({"OMP_NUM_THREADS": str(thread_count)} if thread_count else {})
    with tempfile.TemporaryDirectory() as temporary_directory:
        message_path = Path(temporary_directory, "message.pickle")
        message_path.write_bytes(pickle.dumps((module_spec.name, function.__name__, arguments)))
        command = [sys.executable, "-m", __name__, str(message_path)]
        subprocess.run(command, cwd=PROJECT_ROOT, env=environment, timeout=timeout, check=True)
        return Measurement(*pickle.loads(message_path.read_bytes()))


def measure_command(*command) -> Measurement:
    """Times the whole process of `command`. The output is its stdout."""
    return measure_function(_time_command, list(map(str, command)))


def measure_cli(workspace, *arguments) -> Measurement:
    """Times `auxbench` with `arguments` in `workspace`."""
    return measure_command(AUXBENCH_EXECUTABLE, *arguments, "--workspace", workspace)


def measure_fastest(measure, repeat_count=3) -> Measurement:
    """Calls `measure` `repeat_count` times, and returns the shortest measurement."""
    return min((measure() for _ in range(repeat_count)), key=lambda measurement: measurement.seconds)


def time_call(function, *arguments, **keywords):
    """Calls `function` in this process, and returns the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start_time, result


def format_row(task, actual: Measurement, reference_name="", reference: Measurement | None = None, *, target, check=""):
    """Returns the table row that compares auxbench's `actual` measurement of `task` with the `reference`, if any.

    `target` is a minimum speedup or a maximum time. `check` says how well the two outputs agree.
    """
    return {
        "task": task,
        "reference": reference_name,
        "auxbench": _format_duration(actual.seconds),
        "reference result": _format_duration(reference.seconds) if reference else "",
        "speedup": f"{reference.seconds / actual.seconds:.1f}" if reference else "",
        "target": str(target),
        "peak MB": " / ".join(f"{measurement.peak_mb:,}" for measurement in (actual, reference) if measurement),
        "check": check,
    }


def get_legacy_executable(name) -> Path:
    """Returns the program `name` in the environment of the reference libraries that need an older Python."""
    return Path(os.environ["OLDER_PEERS"], name)


def create_linked_workspace(workspace, parent_directory) -> Path:
    """Creates a workspace in `parent_directory` that links to the manifests and shards of `workspace`."""
    linked_workspace = Path(tempfile.mkdtemp(dir=parent_directory))
    for name in ("manifests", "shards"):
        (linked_workspace / name).symlink_to(Path(workspace, name).resolve())
    return linked_workspace


def _format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def _time_command(command):
    seconds, process = time_call(subprocess.run, command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return seconds, process.stdout


def _run_requested_function(message_path):
    """Runs the call that `message_path` holds, and overwrites the file with the fields of a `Measurement`."""
    module_name, function_name, arguments = pickle.loads(message_path.read_bytes())
    seconds, output = getattr(importlib.import_module(module_name), function_name)(*arguments)
    # A process inherits its parent's `ru_maxrss`, whereas VmHWM is reset by exec.
    process_peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    peak_kb = max(process_peak_kb, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    message_path.write_bytes(pickle.dumps((seconds, peak_kb >> 10, output)))


if __name__ == "__main__":
    _run_requested_function(Path(sys.argv[1]))
