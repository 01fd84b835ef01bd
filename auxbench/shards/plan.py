"""Locates a benchmark's image sources, and creates one shard job per class."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.neighbours import Neighbours
from auxbench.benchmark.pool import find_pool_sources
from auxbench.benchmark.target_classes import EXTRA_SPLITS, SPLITS, TargetClass
from auxbench.benchmark.targets import build_ilsvrc_subsets, find_target_sources
from auxbench.config.benchmark import ShardConfig
from auxbench.datasets.specs import get_dataset_spec
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.shards.jobs import POOL_SPLIT, PREPROCESSING_VERSION, DuplicateCheck, ShardJob
from auxbench.shards.saved_settings import resolve_settings
from auxbench.shards.stored_thumbnails import compute_thumbnails_fingerprint
from auxbench.sources.scan import SourceIndex, scan_extra_split, scan_sources
from auxbench.sources.unused import UnusedEntry
from auxbench.storage.remote_path import PathOrUrl


class ShardPlanner:
    """Creates the shard jobs of `benchmark` for `config`. It scans each source when it is first needed.

    Attributes:
        directory: The output directory.
        settings: The `size`, `per_class`, `keep_copies` and, if set, `stretch` of the shards, with defaults resolved.
        metadata: What `_info.json` records of the benchmark, the settings and the version of the checks.
    """

    def __init__(self, benchmark: Benchmark, config: ShardConfig) -> None:
        if config.aux and not benchmark.pool:
            raise UsageError(
                f"{benchmark.name} was built with --no-aux. Remove --aux, or add the pool with "
                f"`{benchmark.format_rebuild_command(config.aux)}`."
            )
        self._benchmark, self._config = benchmark, config
        self.directory = benchmark.workspace.get_shards_directory(benchmark.name)
        self.settings = resolve_settings(benchmark, config)
        self._make_job = partial(
            ShardJob, directory=self.directory, image_size=self.settings["size"], stretch=bool(config.stretch)
        )
        self.metadata = {
            "benchmark": benchmark.fingerprint,
            "settings": self.settings,
            "checks_version": PREPROCESSING_VERSION,
        }

    @cached_property
    def images_path(self) -> PathOrUrl:
        """The source of the target classes."""
        benchmark, paths = self._benchmark, [self._config.images] if self._config.images else []
        return _resolve_source_paths(benchmark, "images", paths, benchmark.name, benchmark.dataset)[0]

    @cached_property
    def aux_paths(self) -> Sequence[PathOrUrl]:
        """The sources of the pool."""
        return _resolve_source_paths(self._benchmark, "aux", self._config.aux, "aux")

    @cached_property
    def pool_sources(self) -> SourceIndex:
        """The class sources of each pool class that `aux_paths` contain."""
        if not self._benchmark.pool:
            return SourceIndex()
        named_classes = self._benchmark.metadata["named_pool_classes"]
        return find_pool_sources(self.aux_paths, self._benchmark.pool, named_classes, worker_count=self._config.workers)

    @cached_property
    def _target_sources(self) -> SourceIndex:
        return self._find_target_sources(self._benchmark.classes)

    def _find_target_sources(self, classes: list[TargetClass]) -> SourceIndex:
        dataset = self._benchmark.dataset
        return find_target_sources(self.images_path, classes, dataset, worker_count=self._config.workers)

    def list_unused_entries(self) -> dict[str, list[UnusedEntry]]:
        """Returns the entries that belong to no class: those of `images_path` under "", and the pool's."""
        return {"": self._target_sources.unused_entries, POOL_SPLIT: self.pool_sources.unused_entries}

    def make_target_jobs(self, classes: list[TargetClass] | None = None) -> list[ShardJob]:
        """Returns the job of each of `classes`, by default all. Raises `AuxbenchError` if one has no images."""
        benchmark = self._benchmark
        sources = self._target_sources if classes is None else self._find_target_sources(classes)
        subsets = build_ilsvrc_subsets(benchmark.dataset, benchmark.classes)
        return [
            self._make_job(split=split, name=name, label=label, sources=sources[name], subset=subsets.get(name))
            for split in SPLITS
            for label, name in enumerate(benchmark.list_class_names(split))
            if name in sources
        ]

    def make_available_target_jobs(self) -> list[ShardJob]:
        """Returns the jobs of the target classes that still have images in the source."""
        try:
            return self.make_target_jobs()
        except AuxbenchError:
            names = [target.name for target in self._benchmark.classes]
            source_index = scan_sources(
                [self.images_path], "--images", worker_count=self._config.workers, class_names=names
            )
        keys = {key for key, sources in source_index.items() if any(source.has_image() for source in sources)}
        return self.make_target_jobs(
            [target for target in self._benchmark.classes if keys & {target.name, *target.wnids}]
        )

    def list_required_pool_classes(self, neighbours: Neighbours) -> set[str]:
        """Returns the wnids to shard: the candidates in `neighbours`, or the entire pool with `--all`."""
        required_wnids = set(self._benchmark.pool) if self._config.all else neighbours.list_candidate_classes()
        if missing_wnids := sorted(required_wnids - self.pool_sources.keys()):
            raise self.make_missing_pool_classes_error(missing_wnids)
        return required_wnids

    def list_pending_jobs(self, neighbours: Neighbours) -> list[list[ShardJob]]:
        """Returns two lists of incomplete jobs: those of the target classes, and those of the required pool classes."""
        jobs = list(chain(self.make_target_jobs(), *self.make_extra_split_jobs().values()))
        target_jobs = [job for job in jobs if not job.is_complete(job.compute_fingerprint())]
        required_wnids = self.list_required_pool_classes(neighbours)
        if any(job.split != "train" for job in target_jobs):
            # Pool shards depend on the held-out images, so all of them count as pending until those are written.
            return [target_jobs, [job for job in self.make_pool_jobs(None) if job.name in required_wnids]]
        fingerprint = compute_thumbnails_fingerprint(job for job in jobs if job.split != "train")
        check = DuplicateCheck(fingerprint, self.directory, self.settings["keep_copies"])
        pool_jobs = [job for job in self.make_pool_jobs(check) if job.name in required_wnids]
        return [target_jobs, [job for job in pool_jobs if not job.is_complete(job.compute_fingerprint())]]

    def make_pool_jobs(self, duplicate_check: DuplicateCheck | None) -> list[ShardJob]:
        """Returns a job with `duplicate_check` for every pool class that has a source."""
        return [
            self._make_job(
                split=POOL_SPLIT,
                name=wnid,
                label=int(wnid[1:]),  # the WordNet offset, so that a shard does not depend on the rest of the pool
                sources=self.pool_sources[wnid],
                max_image_count=self.settings["per_class"] or None,
                duplicate_check=duplicate_check,
            )
            for wnid in self._benchmark.pool
            if wnid in self.pool_sources
        ]

    def make_extra_split_jobs(self) -> dict[str, list[ShardJob]]:
        """Returns the jobs of each extra split for which the source has every training class."""
        if not get_dataset_spec(self._benchmark.dataset).has_extra_base_splits:
            return {}
        names = self._benchmark.list_class_names("train")
        jobs = {}
        for split in EXTRA_SPLITS:
            sources = scan_extra_split(self.images_path, split, worker_count=self._config.workers)
            if sources.keys() >= set(names):
                jobs[split] = [
                    self._make_job(split=split, name=name, label=label, sources=sources[name])
                    for label, name in enumerate(names)
                ]
        return jobs

    def make_missing_pool_classes_error(self, missing_wnids: list[str]) -> AuxbenchError:
        """Returns the error for the required classes `missing_wnids`, which are not in `aux_paths`."""
        benchmark, aux_paths = self._benchmark, self.aux_paths
        return AuxbenchError(
            f"The pool in {format_truncated_list(aux_paths)} is missing {len(missing_wnids):,} required classes: "
            f"{format_truncated_list(missing_wnids, 20)}. The levels were built for "
            f"{format_truncated_list(benchmark.metadata['sources'])}. Pass that pool as --aux, or rebuild the levels "
            f"for this one: `{benchmark.format_rebuild_command(aux_paths)}`."
        )


def _resolve_source_paths(
    benchmark: Benchmark, flag: str, explicit_paths: Sequence[PathOrUrl], *default_names: str
) -> Sequence[PathOrUrl]:
    """Returns `explicit_paths`, or the paths saved for `flag`, or the first of `default_names` that is in `data/`."""
    workspace = benchmark.workspace
    if paths := explicit_paths or workspace.get_saved_paths(benchmark.name, flag):
        return paths
    default_directories = [workspace.root / "data" / name for name in default_names]
    for directory in default_directories:
        if directory.exists():
            return [directory]
    subject = "the pool" if flag == "aux" else benchmark.dataset
    raise AuxbenchError(
        f"No image source is set for {subject}. Pass --{flag} PATH, or put the images in {default_directories[-1]}."
    )
