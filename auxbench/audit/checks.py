"""Lists the leakage checks that a stored benchmark lacks, because an earlier release or an option skipped them."""

from collections.abc import Iterator
from typing import NamedTuple

from auxbench.benchmark.manifests import Benchmark
from auxbench.shards.jobs import PREPROCESSING_VERSION
from auxbench.shards.read import Shards


class MissingCheck(NamedTuple):
    """The check `name`, a `description` of what is not guaranteed without it, and the `command` that applies it."""

    name: str
    description: str
    command: str


def list_missing_checks(benchmark: Benchmark, shards: Shards | None) -> Iterator[MissingCheck]:
    """Yields the checks that `benchmark` and its `shards`, if it has any, were built without."""
    if not benchmark.metadata["settings"]["prune_ancestors"]:
        command = benchmark.format_command("build-levels", "--prune-ancestors")
        yield MissingCheck("ancestors", "ancestors of val and test classes are not pruned", command)
    if not benchmark.is_standard and not benchmark.metadata.get("class_overlap_checked"):
        command = benchmark.format_command("build-levels")
        yield MissingCheck("class_overlap", "not checked for one class under two names", command)
    if shards and shards.checks_version < PREPROCESSING_VERSION:
        command = shards.format_shard_command()
        yield MissingCheck("pool_copies", "pool not checked for mirrored, rotated, padded or cropped copies", command)
        yield MissingCheck("target_copies", "copies among the benchmark's own images are not excluded", command)
