"""Updates a directory of shards to match a list of jobs."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, product
from operator import attrgetter
from pathlib import Path
from typing import Self

from auxbench.errors import AuxbenchError
from auxbench.runtime.parallel import WorkerPool
from auxbench.runtime.progress import Progress, log
from auxbench.shards.index import INFO_FILE
from auxbench.shards.jobs import (
    METADATA_DIRECTORY,
    PREPROCESSING_VERSION,
    DuplicateCheck,
    ShardJob,
    get_thumbnails_path,
    list_readable_sources,
)
from auxbench.shards.near_duplicates.index import DuplicateIndex
from auxbench.shards.stored_thumbnails import compute_thumbnails_fingerprint, load_thumbnails
from auxbench.shards.target_duplicates import SPLIT_PRIORITY, DuplicatePair, TargetImage, list_pairs, search_targets
from auxbench.shards.write import WriteTask, remove_images, write_shard
from auxbench.sources.extraction import extract_deferred_sources
from auxbench.storage.files import compute_fingerprint, read_json, remove_partial_files, write_atomically, write_json

MATCHES_FILE = "matches.cache"  # JSON, but that suffix marks the metadata of a shard


class Builder:
    """Context manager that writes shards to `directory` on `worker_pool`, and closes the pool on exit.

    The caller must hold the directory's lock.
    """

    def __init__(self, directory: Path, worker_pool: WorkerPool) -> None:
        self._directory, self._worker_pool = directory, worker_pool
        self._scratch_directory = directory / ".scratch"
        self._pre_write_callbacks: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
        self._remove_partial_files()  # before any write, because they may have filled the disk
        self._scratch_directory.mkdir(parents=True)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._worker_pool.__exit__(error_type, error, traceback)
        shutil.rmtree(self._scratch_directory, ignore_errors=True)

    def write_shards(
        self,
        title: str,
        jobs: list[ShardJob],
        required_names: Collection[str],
        make_missing_error: Callable[[list[str]], AuxbenchError],
        use_cache: bool = True,
    ) -> list[ShardJob]:
        """Runs the required jobs that are incomplete, and any job whose shard was written and is now corrupt.

        Args:
            title: Name of this group of jobs in the log.
            jobs: One job per available class.
            required_names: The classes that must have a shard.
            make_missing_error: Creates the error to raise from the names of the classes that an archive turns out
                not to contain.
            use_cache: Whether to link matching shards from the workspace's other benchmarks.

        Returns:
            Every job in `jobs` that is now complete, in the same order.
        """
        jobs = [job for job in jobs if job.name in required_names or job.metadata_path.exists()]
        # Computed before the images are read, so that a source that changes during the write leaves a stale shard.
        fingerprints = {job.name: job.compute_fingerprint() for job in jobs}
        complete_names = {job.name for job in jobs if job.is_complete(fingerprints[job.name])}
        incomplete_jobs = [
            job
            for job in jobs
            if job.name not in complete_names
            and (job.name in required_names or job.has_matching_metadata(fingerprints[job.name]))
        ]
        if use_cache:
            complete_names |= self._link_cached_shards(incomplete_jobs, fingerprints)
        pending_jobs = {job.name: job for job in incomplete_jobs if job.name not in complete_names}
        while pending_jobs and self._pre_write_callbacks:
            self._pre_write_callbacks.pop()()
        log.info(f"{title}: {len(pending_jobs):,} classes to shard, {len(complete_names):,} already done")
        missing_names: list[str] = []

        def iterate_tasks() -> Iterator[WriteTask]:
            sources_by_name = {name: job.sources for name, job in pending_jobs.items()}
            for name, sources in extract_deferred_sources(sources_by_name, self._scratch_directory):
                if sources:
                    self._invalidate_index()
                    job = pending_jobs[name]
                    yield WriteTask(
                        replace(job, sources=sources), fingerprints[name], job.compute_sources_fingerprint()
                    )
                else:
                    missing_names.append(name)

        with Progress("Sharding", len(pending_jobs), "classes") as progress:
            for _ in self._worker_pool.map_unordered(write_shard, iterate_tasks()):
                progress.advance()
        if missing_names:
            raise make_missing_error(sorted(missing_names))
        return [job for job in jobs if job.name in complete_names or job.name in pending_jobs]

    def find_target_duplicates(self, jobs: list[ShardJob]) -> list[DuplicatePair]:
        """Returns the near-duplicate pairs among the readable images of the complete target `jobs`.

        The search runs only if the images have changed since its result was stored.
        """
        jobs = sorted(jobs, key=lambda job: SPLIT_PRIORITY.index(job.split))
        images = [
            TargetImage(job.split, job.name, source)
            for job in jobs
            for source in list_readable_sources(job.read_metadata())
        ]
        fingerprint = compute_fingerprint(
            PREPROCESSING_VERSION, [job.split for job in jobs], compute_thumbnails_fingerprint(jobs)
        )
        path = self._directory / METADATA_DIRECTORY / MATCHES_FILE
        with suppress(AuxbenchError, KeyError):
            if (stored := read_json(path))["fingerprint"] == fingerprint:
                return list_pairs(images, stored["matches"])
        self._invalidate_index()
        with tempfile.TemporaryDirectory(dir=self._scratch_directory, ignore_cleanup_errors=True) as directory:
            matches = search_targets(load_thumbnails(jobs), images, Path(directory), self._worker_pool)
        write_json(path, {"fingerprint": fingerprint, "matches": matches}, indent=None)
        return list_pairs(images, matches)

    def exclude_images(
        self,
        jobs: list[ShardJob],
        excluded_images: Iterable[TargetImage],
        make_missing_error: Callable[[list[str]], AuxbenchError],
    ) -> None:
        """Makes the shards of the complete target `jobs` store every readable image except `excluded_images`.

        `make_missing_error` is passed to `write_shards`, which restores images that are no longer excluded.
        """
        excluded_sources = defaultdict(set)
        for image in excluded_images:
            excluded_sources[image.split, image.name].add(image.source)
        for job in jobs:
            metadata, sources = job.read_metadata(), excluded_sources[job.split, job.name]
            if (removed_sources := {source for source, _ in metadata["copies"]}) == sources:
                continue
            self._invalidate_index()
            if not removed_sources <= sources or not job.is_complete(metadata["stamp"], trust_mtime=False):
                job.metadata_path.unlink()
        for split, split_jobs in groupby((job for job in jobs if not job.metadata_path.exists()), attrgetter("split")):
            restored_jobs = list(split_jobs)
            names = {job.name for job in restored_jobs}
            self.write_shards(split, restored_jobs, names, make_missing_error, use_cache=False)
        for job in jobs:
            sources = excluded_sources[job.split, job.name]
            if sources and len(sources) != len(job.read_metadata()["copies"]):
                remove_images(job, sources)

    def prepare_duplicate_check(self, held_out_jobs: list[ShardJob], keep_duplicates: bool) -> DuplicateCheck:
        """Returns a check for near-duplicates of the images of `held_out_jobs`, with `keep_duplicates` as its policy.

        Its search index is built only if a later `write_shards` call has a shard to write.
        """
        index_directory = Path(tempfile.mkdtemp(dir=self._scratch_directory))
        self._pre_write_callbacks.append(
            lambda: DuplicateIndex.from_thumbnails(load_thumbnails(held_out_jobs)).save(index_directory)
        )
        return DuplicateCheck(compute_thumbnails_fingerprint(held_out_jobs), index_directory, keep_duplicates)

    def remove_obsolete_shards(self, current_jobs: list[ShardJob]) -> None:
        """Deletes every shard that is not in `current_jobs`. A tar with no metadata file is the user's, and is kept."""
        current_stems = {job.stem for job in current_jobs}
        for metadata_path in (self._directory / METADATA_DIRECTORY).glob("*.json"):
            if metadata_path.stem not in current_stems:
                self._invalidate_index()
                (self._directory / f"{metadata_path.stem}.tar").unlink(missing_ok=True)
                get_thumbnails_path(self._directory, metadata_path.stem).unlink(missing_ok=True)
                metadata_path.unlink()
        self._remove_partial_files()

    def _remove_partial_files(self) -> None:
        remove_partial_files(self._directory)
        remove_partial_files(self._directory / METADATA_DIRECTORY)

    def _link_cached_shards(self, jobs: list[ShardJob], fingerprints: dict[str, str]) -> set[str]:
        """Hard-links identical shards from the workspace's other benchmarks, and returns the names of their classes."""
        info_paths = sorted(self._directory.parent.glob(f"*/{INFO_FILE}"))
        other_directories = [path.parent for path in info_paths if path.parent != self._directory]
        linked_names = set()
        for job, directory in product(jobs, other_directories):
            cached_job = replace(job, directory=directory)
            if job.name not in linked_names and cached_job.is_complete(fingerprints[job.name], trust_mtime=False):
                self._invalidate_index()
                with suppress(OSError):  # on a file system without hard links, the job runs normally
                    job.metadata_path.unlink(missing_ok=True)
                    for cached_path, path in zip(cached_job.output_paths, job.output_paths, strict=True):
                        with write_atomically(path) as partial_path:
                            partial_path.hardlink_to(cached_path)
                    linked_names.add(job.name)
        return linked_names

    def _invalidate_index(self) -> None:
        """Deletes `_info.json`, so that no command reads the shards until they are complete again."""
        (self._directory / INFO_FILE).unlink(missing_ok=True)
