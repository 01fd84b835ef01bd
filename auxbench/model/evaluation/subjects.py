"""What an evaluation scores: this workspace's runs, a named checkpoint, or features and predictions from elsewhere."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from torch import nn

from auxbench.config.common import BASELINE_METHOD, LEVELS
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import TrainConfig
from auxbench.episodes.protocols import load_protocol
from auxbench.errors import UsageError, format_truncated_list
from auxbench.model.evaluation.prediction_files import PredictionFile, PredictionGroup
from auxbench.model.evaluation.records import ExternalKind, ExternalWork
from auxbench.model.features.external import FeatureFile, ModuleFeatures
from auxbench.model.features.store import FeatureSource
from auxbench.model.method_spec import MethodSpec
from auxbench.model.nn.device import Device
from auxbench.model.runs.checkpoints import BackboneCheckpoint
from auxbench.model.runs.history import RunRecord
from auxbench.model.runs.input_size import warn_if_upscaled
from auxbench.model.runs.portable import select_named_checkpoint
from auxbench.model.runs.selection import (
    CheckpointSelection,
    MethodSelection,
    iterate_method_shots,
    list_methods,
    select_checkpoints,
)
from auxbench.model.runs.store import RunStore
from auxbench.numerics.rng import Integers
from auxbench.runtime.progress import log
from auxbench.runtime.registry import METHODS
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.read import Shards

_BACKBONE_INPUTS = frozenset({"images", "pixels"})  # the method runs the backbone itself


class FeatureOrigin(Protocol):
    """Where features come from. Jobs with equal origins share them."""

    @property
    def checksum(self) -> str:
        """Identifies the weights or the features."""

    def open_features(self, image_indices: Integers, device: Device) -> AbstractContextManager[FeatureSource]:
        """Returns the features of `image_indices` on `device`."""


@dataclass(frozen=True)
class BackboneFeatures:
    """The features of `backbone` for `shards`, cached in `runs`. Images are resized to `input_size`, if it is set."""

    runs: RunStore
    backbone: BackboneCheckpoint
    shards: Shards
    input_size: int | None = None

    @property
    def checksum(self) -> str:
        """The checksum of the weights."""
        return self.backbone.checksum

    def open_features(self, image_indices: Integers, device: Device) -> AbstractContextManager[FeatureSource]:
        """Returns the features of `image_indices`, embedding uncached ones on `device`."""
        return self.runs.open_features(self.backbone, self.shards, image_indices, device, self.input_size)


@dataclass(frozen=True)
class Subject:
    """One method, level and shot count to score.

    Attributes:
        selection: The method and its checkpoints. With `predictions`, the method is only their baseline.
        origin: The features. None for predictions that come without any.
        external: What the user supplied, unless it is a run of this workspace.
        source: The benchmark that the checkpoints were trained on, if it is not the evaluated one.
        predictions: The user's predictions.
    """

    selection: MethodSelection
    origin: FeatureOrigin | None
    external: ExternalWork | None = None
    source: BenchmarkData | None = None
    predictions: PredictionGroup | None = None

    @property
    def method_label(self) -> str:
        """The method's name in the result."""
        if not (self.predictions and self.external):
            return self.selection.method.label
        return f"{self.external.label} ({self.predictions.method})" if self.predictions.method else self.external.label


def list_checkpoint_subjects(
    data: BenchmarkData, runs: RunStore, config: EvalConfig, records: list[RunRecord] | None
) -> list[Subject]:
    """Returns the checkpoints that `config` selects for `data`, from `runs` or `records` unless it names others."""
    runs = replace(runs, backbone_files=(*runs.backbone_files, *config.backbone))
    source = _open_source(data, config) if config.trained_on else None
    source_runs = replace(runs, name=source.benchmark.name) if source else runs
    if config.checkpoint:
        selections = select_named_checkpoint(source or data, source_runs, config, data)
    else:
        selections = select_checkpoints(
            source or data, source_runs, config, (records or None) if source else records, data
        )
    origins: dict[BackboneCheckpoint, BackboneFeatures] = {}
    subjects = []
    for selection in selections:
        if (backbone := selection.model.backbone) not in origins:
            backbone.check_code()
            warn_if_upscaled(backbone.metadata, data.shards)
            input_size = None if config.uses_own_runs else _select_input_size(backbone, data.shards)
            origins[backbone] = BackboneFeatures(runs, backbone, data.shards, input_size)
        _check_base_classes(selection, data, config)
        subjects.append(
            Subject(selection, origins[backbone], _describe_checkpoint(selection, source_runs, config), source)
        )
    return subjects


def _open_source(data: BenchmarkData, config: EvalConfig) -> BenchmarkData:
    if config.trained_on == data.benchmark.name:
        raise UsageError(
            f"--trained-on {config.trained_on} is the benchmark that is evaluated. Remove it, or select the target "
            "benchmark with --dataset."
        )
    return BenchmarkData.open(data.benchmark.workspace, config.trained_on)


def _select_input_size(backbone: BackboneCheckpoint, shards: Shards) -> int | None:
    if "hub" in backbone.metadata or backbone.image_size == shards.image_size:  # a hub model resizes its own input
        return None
    command = shards.format_shard_command("--size", backbone.image_size)
    log.warning(
        f"{backbone.name} was trained on {backbone.image_size}-pixel images, so these {shards.image_size}-pixel "
        f"images are resized. To resize them only once, from their sources, run `{command}`."
    )
    return backbone.image_size


def _check_base_classes(selection: CheckpointSelection, data: BenchmarkData, config: EvalConfig) -> None:
    has_other_classes = selection.model.base_classes != data.benchmark.list_class_names("train")
    if config.checkpoint and has_other_classes and load_protocol(config.setting).scores_base_classes:
        raise UsageError(
            f"--setting {config.setting} scores the training classes of {data.benchmark.name}, and "
            f"{config.checkpoint} has other base classes. Use --setting inductive."
        )


def _describe_checkpoint(selection: CheckpointSelection, runs: RunStore, config: EvalConfig) -> ExternalWork | None:
    """Returns None for an ordinary run: current checkpoints of `runs` that `train` made for the method and level."""
    backbone, checkpoint = selection.model.backbone, selection.model.checkpoints[-1]
    if not config.checkpoint:
        return None
    is_local = backbone.directory.resolve() == runs.directory.resolve()
    if is_local and selection.is_verified and selection.level == selection.train_config.level and not config.label:
        record = RunRecord(selection.train_config, backbone.name)
        if selection.model.method or runs.read_history().has_shared_backbone(record):
            return None
    return ExternalWork(
        kind="checkpoint",
        label=config.label or backbone.metadata["backbone"],
        file=checkpoint.weights_path.name,
        checksum=checkpoint.checksum[:16],
        is_verified=selection.is_verified,
    )


def list_feature_subjects(data: BenchmarkData, config: EvalConfig, module: nn.Module | None) -> list[Subject]:
    """Returns the methods that `config` requests on `data`, with the features of `module` or else of its file."""
    origin: FeatureOrigin
    if config.features:
        origin = FeatureFile(config.features, data.shards)
        external = _describe_work("features", config.label or config.features.stem, config.features, origin.checksum)
    else:
        assert module is not None
        origin = ModuleFeatures(module, data.shards)
        external = _describe_work("model", config.label or type(module).__name__, None, origin.checksum)
    methods = list_methods(data, config)
    if not config.method:  # an input may need the features of images outside the split
        methods = [method for method in methods if not (method.has_checkpoint or method.input_names)]
    if unsupported := [item.name for item in methods if item.has_checkpoint or _BACKBONE_INPUTS & {*item.input_names}]:
        raise UsageError(
            f"{format_truncated_list(unsupported)} needs weights or a backbone from `auxbench train`, so it cannot "
            f"score external features. Use a method without weights, such as {BASELINE_METHOD} or logistic."
        )
    return [
        Subject(_build_selection(method, level, shots, config), origin, external)
        for level in sorted(set(config.level)) or LEVELS[:1]
        for method, shots in iterate_method_shots(methods, config)
    ]


def list_prediction_subjects(data: BenchmarkData, config: EvalConfig, file: PredictionFile) -> list[Subject]:
    """Returns the groups of `file` that `config` selects. Their baseline uses its features of `data`, if it has any."""
    assert config.predictions
    path, groups = config.predictions, list(file.iterate_groups(config))
    origin = FeatureFile(config.features, data.shards) if config.features else None
    label = config.label or (path.name if path.stem in METHODS.list_names() else path.stem)
    subjects = []
    for group in groups:
        level = (config.level or LEVELS)[0] if group.level is None else group.level
        shots = config.shot_counts[0] if group.shots is None else group.shots
        selection = _build_selection(MethodSpec.resolve(BASELINE_METHOD), level, shots, config)
        external = _describe_work("predictions", label, path, "")  # the job sets the checksum of its rows
        subjects.append(Subject(selection, origin, external, None, group))
    return subjects


def _describe_work(kind: ExternalKind, label: str, path: Path | None, checksum: str) -> ExternalWork:
    return ExternalWork(kind=kind, label=label, file=path.name if path else None, checksum=checksum[:16])


def _build_selection(method: MethodSpec, level: int, shots: int, config: EvalConfig) -> MethodSelection:
    return MethodSelection(method, level, shots, TrainConfig(level=level, seed=config.training_seed), None, False)
