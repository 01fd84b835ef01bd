"""Checks a GPU host in under ten minutes: the CUDA tests, the step benchmarks, then a short training and `eval`.

    python -m benchmarks.host_check IMAGES [--logs DIRECTORY] [--device DEVICE] [--part NAME]... [--timeout-scale X]

IMAGES is CIFAR-100 in any layout that `shard` reads, or a directory from `benchmarks.strips`. Each part runs in its own
process group, under its own timeout, and a failure loses only its own row of the table.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from auxbench.report.tables import format_table
from benchmarks.harness import PROJECT_ROOT
from benchmarks.strips import unpack_strips

TRAINING_STEP_COUNT = 2000


@dataclass(frozen=True)
class Part:
    """Python `commands` that run in order within `timeout` seconds. `summary_pattern` selects lines of their output."""

    name: str
    timeout: float
    commands: list[list[object]]
    summary_pattern: str


def list_parts(images: Path, directory: Path, device: str) -> list[Part]:
    """Returns the parts for the CIFAR-100 in `images`, with workspaces in `directory`. Their timeouts total 570 s."""

    def make_command(size, *arguments):
        return ["-m", "auxbench", *arguments, "--workspace", directory / f"{size}px"]

    def make_shard_part(size):
        build = make_command(size, "build-levels", "--dataset", "cifar-fs", "--no-aux", "--images", images)
        return Part(
            f"shard-{size}", 30, [build, make_command(size, "shard", "--size", size)], r"^(?:train|val|test) .*"
        )

    def make_step_part(name, timeout, size, *flags):
        command = ["-m", "benchmarks.gpu", directory / f"{size}px", *flags]
        return Part(name, timeout, [command], r"^(?:auxbench.* \||Speedup|At that rate).*")

    tests = ["-m", "pytest", "-q", "--tb=short", "--numprocesses=auto", "--maxprocesses=8", "tests/test_gpu.py"]
    train = make_command(32, "train", "--steps", TRAINING_STEP_COUNT, "--device", device)
    evaluate = make_command(32, "eval", "--method", "support-only", "--device", device)
    return [
        Part("tests", 130, [tests], r"^\d+ (?:passed|failed|skipped).*"),
        make_shard_part(32),
        make_shard_part(84),
        make_step_part("step-32", 130, 32),
        make_step_part("step-84", 150, 84),
        make_step_part("streamed", 40, 84, 1000, "--streamed"),
        Part("train-eval", 60, [train, evaluate], r"^.*support-only.*\d\.\d.*"),
    ]


def run_part(part: Part, log_directory: Path) -> dict[str, str]:
    """Runs `part` with its output in a file of `log_directory`, and returns its table row."""
    log_path, start_time, status = log_directory / f"{part.name}.log", time.monotonic(), "passed"
    with log_path.open("w") as log_file:
        for command in part.commands:
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, command)],
                cwd=PROJECT_ROOT,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
            try:
                if process.wait(start_time + part.timeout - time.monotonic()):
                    status = "failed"
            except subprocess.TimeoutExpired:
                status = "timeout"
            finally:
                with suppress(ProcessLookupError):  # workers that outlive the command would keep GPU memory
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            if status != "passed":
                break
    output = log_path.read_text()
    if status == "passed" and re.search(r"^(Skipped:|\d+ skipped)", output, re.MULTILINE):
        status = "skipped"
    lines = re.findall(part.summary_pattern, output, re.MULTILINE) or output.splitlines()[-1:]
    summary = "; ".join(" ".join(line.split()) for line in lines)
    return {"part": part.name, "status": status, "seconds": f"{time.monotonic() - start_time:.0f}", "result": summary}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--logs", type=Path, default=Path("host-check"), help="directory for the output of each part")
    parser.add_argument("--device", default="cuda", help="of the training and eval")
    parser.add_argument("--part", action="append", help="run only this part; repeatable")
    parser.add_argument("--timeout-scale", type=float, default=1, help="multiplies every timeout, for a slow host")
    arguments = parser.parse_args()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, images = Path(temporary_directory), arguments.images.resolve()
        if any(images.glob("*.jpg")):
            unpack_strips(images, images := directory / "images")
        parts = {part.name: part for part in list_parts(images, directory, arguments.device)}
        if unknown_names := set(arguments.part or ()) - parts.keys():
            parser.error(f"--part must be one of {', '.join(parts)}, not {', '.join(unknown_names)}")
        rows = []
        for name in arguments.part or parts:
            part = replace(parts[name], timeout=parts[name].timeout * arguments.timeout_scale)
            rows.append(run_part(part, arguments.logs))
            print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    print(format_table(rows))
    sys.exit(any(row["status"] != "passed" for row in rows))


if __name__ == "__main__":
    main()
