"""The `verify` command: checks the size and checksum of every shard and table."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from auxbench.benchmark.manifests import Benchmark
from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import Progress
from auxbench.shards.jobs import METADATA_DIRECTORY
from auxbench.shards.read import Shards
from auxbench.shards.stores import StoredFile
from auxbench.shards.upload import ShardUploader
from auxbench.storage.files import read_json, write_json
from auxbench.storage.remote_path import map_concurrently
from auxbench.workspace import Workspace


def verify_shards(workspace: Workspace, dataset: str | None) -> dict[str, Any]:
    """Checks every file of a benchmark's shards, and marks the corrupt ones so that `shard` rewrites them.

    Args:
        workspace: The workspace that contains the benchmark.
        dataset: The benchmark's name, or None for the default benchmark.

    Returns:
        `dataset`, `files`, `bytes`, `damaged` and `remedy`. `damaged` lists each bad `file` with its `problem`:
        `missing`, `cut` (truncated) or `altered`. `remedy` is the repair command, or None if no file is bad.
    """
    shards = Shards(Benchmark.open(workspace, dataset))

    def find_problem(entry: StoredFile) -> str | None:
        if (size := shards.store.get_file_size(entry.file)) is None:
            return "missing"
        if size < entry.bytes:
            return "cut"
        return "altered" if shards.store.compute_checksum(entry.file) != entry.sha256 else None

    problems: dict[str, str] = {}
    with Progress("Verifying", len(shards.files), "files") as progress:
        for entry, problem in zip(shards.files, map_concurrently(find_problem, shards.files), strict=True):
            if problem:
                problems[entry.file] = problem
            progress.advance()
    if problems:
        with suppress(OSError):  # the workspace may be read-only
            _mark_corrupt_files(shards, list(problems))
    return {
        "dataset": shards.benchmark.name,
        "files": len(shards.files),
        "bytes": sum(entry.bytes for entry in shards.files),
        "damaged": [{"file": file_name, "problem": problem} for file_name, problem in problems.items()],
        "remedy": shards.format_shard_command() if problems else None,
    }


def _mark_corrupt_files(shards: Shards, file_names: list[str]) -> None:
    """Makes the next `shard` command rewrite `file_names`, or upload them again.

    It would otherwise trust a file whose size and modification time are unchanged, and a failing disk changes neither.
    """
    benchmark = shards.benchmark
    local_directory = benchmark.workspace.get_shards_directory(benchmark.name)
    with benchmark.workspace.acquire_lock("shards", benchmark.name):
        if shards.location != local_directory:
            ShardUploader(local_directory, shards.location).invalidate_files(file_names)
            return
        for file_name in file_names:
            with suppress(AuxbenchError):  # a table has no metadata file
                metadata_path = local_directory / METADATA_DIRECTORY / f"{Path(file_name).stem}.json"
                write_json(metadata_path, read_json(metadata_path) | {"revision": None}, indent=None)
