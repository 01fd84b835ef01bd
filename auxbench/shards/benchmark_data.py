"""The stored data of one benchmark, as episode sampling, training and evaluation read it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from auxbench.benchmark.levels import find_changed_inputs
from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.neighbours import Neighbours
from auxbench.errors import AuxbenchError
from auxbench.shards.changed_sources import has_changed_sources
from auxbench.shards.read import ClassShard, Shards
from auxbench.workspace import Workspace


def check_sources_unchanged(benchmark: Benchmark, shards: Shards | None) -> None:
    """Raises `AuxbenchError` if the sources have changed since `benchmark` or its `shards`, if any, were built."""
    shard_command = shards.format_shard_command() if shards else benchmark.format_command("shard")
    if change := find_changed_inputs(benchmark):
        raise AuxbenchError(f"{change} Run `{benchmark.format_command('build-levels')}`, then `{shard_command}`.")
    if shards and has_changed_sources(shards):
        raise AuxbenchError(
            f"Source images of {benchmark.name} have changed since they were sharded. Run `{shard_command}`."
        )


@dataclass(frozen=True)
class BenchmarkData:
    """A benchmark's manifests, image shards and pool rankings."""

    benchmark: Benchmark
    shards: Shards
    neighbours: Neighbours

    @classmethod
    def from_benchmark(cls, benchmark: Benchmark) -> Self:
        """Opens the shards and rankings of `benchmark`. Raises `AuxbenchError` if either is missing or stale."""
        return cls(benchmark, Shards(benchmark), Neighbours(benchmark))

    @classmethod
    def open(cls, workspace: Workspace, name: str | None) -> Self:
        """Opens the benchmark called `name` in `workspace`, or the default benchmark if `name` is None.

        Raises:
            AuxbenchError: It is incomplete, or its sources have changed since it was built. Deleted sources are fine.
        """
        data = cls.from_benchmark(Benchmark.open(workspace, name))
        check_sources_unchanged(data.benchmark, data.shards)
        return data

    def describe_pool_shortage(self, ways: int) -> str | None:
        """Returns why the pool cannot serve episodes of `ways` classes, and the remedy, or None if it can."""
        if not self.benchmark.pool:
            return (
                f"{self.benchmark.name} was built with --no-aux, so it has no pool. Use a method that needs none, or "
                f"run `{self.benchmark.format_rebuild_command([Path('PATH')])}`."
            )
        if self.neighbours.ways < ways:
            return (
                f"An episode can have {ways} ways, but the shards only have the pool classes for episodes of up to "
                f"{self.neighbours.ways} ways. Run `{self.shards.format_shard_command('--ways', ways)}`."
            )
        return None

    def check_pool(self, ways: int) -> None:
        """Raises `AuxbenchError` unless the pool can serve episodes of `ways` classes."""
        if message := self.describe_pool_shortage(ways):
            raise AuxbenchError(message)

    def require_split(self, split: str) -> list[ClassShard]:
        """Returns the shard of every class in `split`. Raises `AuxbenchError` if one is missing or truncated.

        A training class omits its near-duplicates of held-out images. Its tar has one only if that image is also a
        published validation or test image of a base class.
        """
        classes = self.shards.require_classes(split, self.benchmark.list_class_names(split))
        if split != "train" or not classes:
            return classes
        copies, originals = self.shards.duplicate_pairs.T
        leaked_indices = copies[originals >= classes[-1].first_index + classes[-1].image_count]  # train is stored first
        return [shard.drop_images(leaked_indices) for shard in classes]
