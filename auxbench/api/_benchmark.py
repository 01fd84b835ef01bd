"""Building, sharding and checking a benchmark."""

from pathlib import Path

from auxbench.api._options import AcceptOptions, JsonObject, WorkspaceLike, open_workspace
from auxbench.audit.leakage import audit_benchmark
from auxbench.audit.pruning import explain_pruning
from auxbench.benchmark import levels
from auxbench.benchmark.rank_pool import find_neighbours
from auxbench.config.benchmark import BuildLevelsConfig, NeighboursConfig, ShardConfig
from auxbench.config.episodes import EpisodeDatasetConfig, ExportEpisodesConfig
from auxbench.episodes.export import export_episodes
from auxbench.model.episode_dataset import EpisodeDataset
from auxbench.shards import build
from auxbench.shards.verify import verify_shards
from auxbench.sources.downloads import download_dataset
from auxbench.workspace import Workspace


def download(workspace: WorkspaceLike, name: str) -> Path:
    """Downloads the data set `name` to the data/ directory of `workspace`, verifies it, and returns its path."""
    return download_dataset(open_workspace(workspace), name)


@AcceptOptions(BuildLevelsConfig)
def build_levels(workspace: Workspace, config: BuildLevelsConfig) -> JsonObject:
    """Prunes the auxiliary pool with WordNet at levels 0 to 3, and returns the benchmark's metadata."""
    return levels.build_levels(workspace, config).metadata


@AcceptOptions(NeighboursConfig)
def neighbours(workspace: Workspace, config: NeighboursConfig) -> JsonObject:
    """Ranks the pool classes by similarity to each benchmark class, and returns a summary of the ranking."""
    return find_neighbours(workspace, config).build_summary()


@AcceptOptions(ShardConfig)
def shard(workspace: Workspace, config: ShardConfig) -> JsonObject:
    """Writes the benchmark and pool images to WebDataset shards, and returns the shards' metadata."""
    return build.build_shards(workspace, config).metadata


@AcceptOptions(ShardConfig)
def estimate_shards(workspace: Workspace, config: ShardConfig) -> JsonObject:
    """Returns the estimated image count, disk usage and time of `shard`, without writing shards."""
    return build.estimate_shards(workspace, config)


def audit(workspace: WorkspaceLike, dataset: str | None = None) -> JsonObject:
    """Checks a benchmark for test data leakage, and returns the findings.

    Args:
        workspace: The workspace directory, or a `Workspace`.
        dataset: Benchmark name. Default: the most recently built one.
    """
    return audit_benchmark(open_workspace(workspace), dataset)


def verify(workspace: WorkspaceLike, dataset: str | None = None) -> JsonObject:
    """Verifies the checksum of every shard of a benchmark, and returns the findings.

    Args:
        workspace: The workspace directory, or a `Workspace`.
        dataset: Benchmark name. Default: the most recently built one.
    """
    return verify_shards(open_workspace(workspace), dataset)


def why(workspace: WorkspaceLike, wnid: str, dataset: str | None = None) -> list[JsonObject]:
    """Returns the benchmark classes that prune a pool class, and the ancestor through which each does.

    Args:
        workspace: The workspace directory, or a `Workspace`.
        wnid: The pool class's WordNet ID or name.
        dataset: Benchmark name. Default: the most recently built one.
    """
    return explain_pruning(open_workspace(workspace), dataset, wnid)


@AcceptOptions(ExportEpisodesConfig)
def episodes(workspace: Workspace, config: ExportEpisodesConfig) -> Path:
    """Exports the episodes that `evaluate` samples, as lists of file names, and returns the output file's path."""
    return export_episodes(workspace, config)


@AcceptOptions(EpisodeDatasetConfig)
def episode_dataset(workspace: Workspace, config: EpisodeDatasetConfig) -> EpisodeDataset:
    """Returns a PyTorch dataset of episodes. Its val and test episodes are those that `evaluate` samples."""
    return EpisodeDataset(workspace, config)
