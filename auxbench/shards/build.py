"""The `shard` command: determines which classes are required, and writes their missing or stale shards."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.neighbours import Neighbours
from auxbench.benchmark.rank_pool import rank_pool
from auxbench.benchmark.targets import make_missing_classes_error
from auxbench.config.benchmark import ShardConfig
from auxbench.errors import AuxbenchError
from auxbench.runtime.parallel import WorkerPool
from auxbench.runtime.progress import log
from auxbench.shards.builder import Builder
from auxbench.shards.estimate import estimate_cost
from auxbench.shards.index import DUPLICATES_FILE, check_skipped_images, is_index_current, write_index
from auxbench.shards.jobs import ShardJob
from auxbench.shards.plan import ShardPlanner
from auxbench.shards.read import Shards
from auxbench.shards.saved_settings import apply_saved_settings
from auxbench.shards.skipped import SKIPPED_FILE, list_unused_rows
from auxbench.shards.target_duplicates import DuplicatePair, apply_exclusions
from auxbench.shards.upload import ShardUploader
from auxbench.sources.unused import suppress_unused_entry_log
from auxbench.storage.files import wrap_write_errors
from auxbench.storage.remote_path import PathOrUrl
from auxbench.workspace import Workspace


def build_shards(workspace: Workspace, config: ShardConfig, *, use_saved_settings: bool = True) -> Shards:
    """Writes a benchmark's missing or stale shards and their index, ranking the pool first if necessary.

    Args:
        workspace: The workspace that contains the benchmark. If it has an external shards location, the shards are
            also uploaded there.
        config: The options of `auxbench shard`.
        use_saved_settings: Whether the settings that `config` omits keep their values from the previous run.

    Returns:
        The complete shards in the workspace.

    Raises:
        AuxbenchError: A required class is missing from the sources, or too many images are unreadable.
    """
    benchmark = Benchmark.open(workspace, config.dataset)
    planner = ShardPlanner(benchmark, apply_saved_settings(benchmark, config) if use_saved_settings else config)
    keep_duplicates = planner.settings["keep_copies"]
    target_jobs, extra_split_jobs = planner.make_target_jobs(), planner.make_extra_split_jobs()
    unused_rows = list_unused_rows(planner.list_unused_entries())  # an invalid path fails here, before it is saved
    workspace.save_state(benchmark.name, images=config.images, aux=config.aux)
    required_wnids = planner.list_required_pool_classes(rank_pool(benchmark, config))
    make_target_error = partial(make_missing_classes_error, planner.images_path, dataset=benchmark.dataset)
    worker_pool = WorkerPool(config.workers, config.cluster)
    with (
        workspace.acquire_lock("shards", benchmark.name),
        wrap_write_errors(planner.directory),
        Builder(planner.directory, worker_pool) as builder,
    ):
        # Writing a shard deletes _info.json, so the run that resumes this one needs another record of the settings.
        workspace.save_state(benchmark.name, shard_settings={"dataset": benchmark.dataset} | planner.settings)
        complete_jobs = []
        for title, jobs in [(benchmark.dataset, target_jobs), *extra_split_jobs.items()]:
            complete_jobs += builder.write_shards(title, jobs, {job.name for job in jobs}, make_target_error)
        check_skipped_images(planner.directory, complete_jobs, config.max_skipped, unused_rows)
        target_pairs = _exclude_target_duplicates(builder, complete_jobs, benchmark, keep_duplicates, make_target_error)
        held_out_jobs = [job for job in complete_jobs if job.split != "train"]
        pool_jobs = planner.make_pool_jobs(builder.prepare_duplicate_check(held_out_jobs, keep_duplicates))
        complete_jobs += builder.write_shards(
            "Pool", pool_jobs, required_wnids, planner.make_missing_pool_classes_error
        )
        builder.remove_obsolete_shards(complete_jobs)
        if not is_index_current(planner.directory, complete_jobs, planner.metadata, unused_rows):
            write_index(
                planner.directory, complete_jobs, planner.metadata, config.max_skipped, target_pairs, unused_rows
            )
        shards = Shards(benchmark, planner.directory)
        if (destination := workspace.get_shards_location(benchmark.name)) != planner.directory:
            ShardUploader(planner.directory, destination).upload_files(shards.files)
    _log_warnings(shards, planner.images_path)
    return shards


def estimate_shards(workspace: Workspace, config: ShardConfig) -> dict[str, Any]:
    """Estimates the remaining work of `build_shards(workspace, config)`, without writing any shard.

    Ranks the pool first if necessary. Returns `classes`, `images`, `bytes`, `workers` and `seconds`.
    """
    benchmark = Benchmark.open(workspace, config.dataset)
    config = apply_saved_settings(benchmark, config)
    pending_jobs = ShardPlanner(benchmark, config).list_pending_jobs(rank_pool(benchmark, config))
    return estimate_cost(pending_jobs, benchmark.read_pool_counts(), config.workers)


@suppress_unused_entry_log()
def is_sharding_current(neighbours: Neighbours, config: ShardConfig) -> bool:
    """Returns whether the shards for `neighbours` are up to date with `config`, without saved settings."""
    with suppress(AuxbenchError):
        planner = ShardPlanner(neighbours.benchmark, config)
        metadata = Shards(neighbours.benchmark, planner.directory).metadata
        return planner.metadata.items() <= metadata.items() and not any(planner.list_pending_jobs(neighbours))
    return False


def _exclude_target_duplicates(
    builder: Builder,
    jobs: list[ShardJob],
    benchmark: Benchmark,
    keep_duplicates: bool,
    make_missing_error: Callable[[list[str]], AuxbenchError],
) -> list[DuplicatePair]:
    """Removes near-duplicates from the shards of the target `jobs`, and returns the pairs for `copies.parquet`."""
    pairs = [
        pair for pair in builder.find_target_duplicates(jobs) if pair.similarity >= benchmark.spec.min_copy_similarity
    ]
    if not keep_duplicates:
        pairs = apply_exclusions(pairs, benchmark)
    excluded_pairs = {pair.image[:2]: pair for pair in pairs if not pair.is_kept}  # one example per class
    builder.exclude_images(jobs, (pair.image for pair in pairs if not pair.is_kept), make_missing_error)
    for job in jobs:
        if (pair := excluded_pairs.get((job.split, job.name))) and not job.read_metadata()["source"]:
            raise AuxbenchError(
                f"Every image of the {job.split} class {job.name} is a near-duplicate of an image in another class. "
                f"For example, {pair.image.source} matches {pair.original.source}. Add other images of the class, or "
                "remove it and run `auxbench build-levels` again."
            )
    return pairs


def _log_warnings(shards: Shards, images_path: PathOrUrl) -> None:
    metadata, dataset = shards.metadata, shards.benchmark.dataset
    if metadata["skipped"]:
        log.warning(f"Files skipped: {metadata['skipped']:,}. {shards.location / SKIPPED_FILE} lists the reasons.")
    if metadata["copies"]:
        action = "KEPT" if metadata["settings"]["keep_copies"] else "excluded"
        log.warning(
            f"Pool images that are near-duplicates of a val or test image, {action}: {metadata['copies']:,}. "
            f"See {shards.location / DUPLICATES_FILE}."
        )
    if excluded_count := metadata["target_copies"]["excluded"]:
        log.warning(
            f"Images of the benchmark's own classes that are near-duplicates of another, excluded: {excluded_count:,}. "
            f"See {shards.location / DUPLICATES_FILE}."
        )
    published_count = shards.benchmark.spec.published_image_count
    if published_count is not None and shards.target_image_count != published_count:
        log.warning(
            f"{images_path} provided {shards.target_image_count:,} images, but the published {dataset} has "
            f"{published_count:,}. Scores are not comparable with published results."
        )
