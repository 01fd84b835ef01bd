"""Checks stored results against the data that the workspace has now. This module does not import torch.

Episodes are a function of the shards and a result's parameters, so they are sampled again and compared by
fingerprint. That needs nothing beyond what every release has recorded.
"""

from contextlib import suppress
from enum import Enum, auto
from functools import cache, cached_property
from pathlib import Path

from auxbench.benchmark.manifests import Benchmark
from auxbench.config.common import BASELINE_METHOD
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import TrainConfig
from auxbench.episodes.fingerprints import ImageFingerprints, compute_image_fingerprints
from auxbench.episodes.protocols import load_protocol
from auxbench.episodes.sampler import EpisodeShape
from auxbench.errors import AuxbenchError
from auxbench.model.evaluation.records import ResultRecord
from auxbench.model.runs.training_data import has_current_training_data
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.changed_sources import has_changed_sources
from auxbench.storage.files import read_json
from auxbench.workspace import Workspace

# Under another value of one of these, the same sources give other support and query images.
_EPISODE_IMAGE_KEYS = frozenset({"dataset", "seed", "size", "keep_copies", "stretch"})


class DataStatus(Enum):
    """How the data of a result relates to the workspace's data."""

    CURRENT = auto()
    OTHER_BUILD = auto()  # built with other options, and not known to have changed
    UNVERIFIED = auto()  # the workspace has the benchmark, but cannot reproduce the result's episodes
    NO_BENCHMARK = auto()
    SOURCES_CHANGED = auto()  # it matches the shards, but they no longer match their source files
    CLASSES_CHANGED = auto()
    EPISODES_CHANGED = auto()
    POOL_CHANGED = auto()
    TRAINING_DATA_CHANGED = auto()


class ResultChecker:
    """Compares results with the manifests, shards and checkpoint metadata of the benchmark `name` in `workspace`.

    With `check_sources`, it also compares the shards with their source files.
    """

    def __init__(self, workspace: Workspace, name: str, check_sources: bool = True) -> None:
        self._check_sources = check_sources
        self._benchmark: Benchmark | None = None
        self._data: BenchmarkData | None = None
        self._config = {}
        with suppress(AuxbenchError):  # the results may have been copied without their manifests or shards
            self._benchmark = Benchmark(workspace, name)
            self._config = {"no_aux": False} | self._benchmark.metadata["settings"]
            self._data = BenchmarkData.from_benchmark(self._benchmark)
            self._config |= {"stretch": False} | self._data.shards.metadata["settings"]
            self._config["similarity"] = self._data.neighbours.metadata["similarity"]
        # All methods of an evaluation share these.
        self._compute_image_fingerprints = cache(_compute_image_fingerprints)
        self._is_backbone_current = cache(_is_backbone_current)

    def get_status(self, record: ResultRecord) -> DataStatus:
        """Returns the status of `record`, which must be a result of this benchmark."""
        if not self._benchmark:
            return DataStatus.NO_BENCHMARK
        # These two flags are stored only if they are set.
        recorded_config = (
            {"no_aux": False, "stretch": False} | record.benchmark.to_json() | {"similarity": record.similarity}
        )
        changed_keys = {key for key, value in recorded_config.items() if self._config.get(key, value) != value}
        if changed_keys & _EPISODE_IMAGE_KEYS:
            return DataStatus.OTHER_BUILD
        if self._data:
            with suppress(AuxbenchError):  # a shard is missing, or the classes no longer fill the episodes
                if status := self._compare_images(self._data, record, is_other_build=bool(changed_keys)):
                    return status
        if changed_keys:
            return DataStatus.OTHER_BUILD
        return DataStatus.UNVERIFIED if self._has_same_classes(record) else DataStatus.CLASSES_CHANGED

    def _compare_images(self, data: BenchmarkData, record: ResultRecord, is_other_build: bool) -> DataStatus | None:
        """Returns the status of `record`, or None if its images do not decide it."""
        training, recorded = record.training, record.fingerprints
        train_config = TrainConfig(
            level=training.level,
            no_aux=training.no_aux,
            pseudo_classes=training.pseudo_classes,
            pseudo_shots=training.pseudo_shots,
        )
        config = record.build_eval_config()
        shots = config.shot_counts[0] if config.has_variable_episodes else record.shots
        shape = EpisodeShape(
            config.ways, shots, config.queries, train_config.episode_pseudo_class_count, training.pseudo_shots
        )
        current = self._compute_image_fingerprints(data, config, record.level, shape)
        # A replay file may list any images, so only a match is conclusive for it.
        if (current.episodes, current.unlabelled) != (recorded.episodes, recorded.unlabelled):
            return None if record.replayed else DataStatus.EPISODES_CHANGED
        if is_other_build:
            return DataStatus.OTHER_BUILD
        is_trained_elsewhere = bool(record.external or record.cross_domain)
        is_backbone_current = is_trained_elsewhere or self._is_backbone_current(data, record.embedding, train_config)
        if is_backbone_current is False:
            return DataStatus.TRAINING_DATA_CHANGED
        may_read_pool = "auxiliary-images" in record.outside_knowledge and record.method != BASELINE_METHOD
        if may_read_pool and current.pseudo_shots != recorded.pseudo_shots:
            return None if record.replayed else DataStatus.POOL_CHANGED
        if not (is_backbone_current or self._has_same_classes(record)):
            return None
        return DataStatus.SOURCES_CHANGED if self._has_changed_sources else DataStatus.CURRENT

    @cached_property
    def _has_changed_sources(self) -> bool:
        return self._check_sources and self._data is not None and has_changed_sources(self._data.shards)

    def _has_same_classes(self, record: ResultRecord) -> bool:
        if self._data and self._data.shards.target_image_count != record.target_images:
            return False
        return self._benchmark is not None and self._benchmark.fingerprint == record.fingerprints.benchmark


def _compute_image_fingerprints(
    data: BenchmarkData, config: EvalConfig, level: int, shape: EpisodeShape
) -> ImageFingerprints:
    episodes = load_protocol(config.setting).sample_episodes(data, config, level, shape).episodes
    return compute_image_fingerprints(data.shards, episodes)


def _is_backbone_current(data: BenchmarkData, checkpoint_name: str, config: TrainConfig) -> bool | None:
    """Returns whether the backbone was trained on the images of `data`, or None if its metadata is missing."""
    runs_directory = data.benchmark.workspace.get_runs_directory(data.benchmark.name)
    path = runs_directory / f"{Path(checkpoint_name).name}.json"  # a name from a file must not leave the directory
    if not path.exists():
        return None
    return has_current_training_data(read_json(path), data, config)
