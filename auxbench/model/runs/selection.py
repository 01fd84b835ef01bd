"""Selects the checkpoints for an evaluation: the latest ones, provided that they are not stale."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from auxbench.config.common import BASELINE_METHOD, DEFAULT_METHOD, LEVELS
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import BACKBONE_OVERRIDES, TrainConfig
from auxbench.episodes.protocols import Protocol, load_protocol
from auxbench.episodes.sampler import EpisodeShape
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import Method
from auxbench.model.nn.device import Device
from auxbench.model.runs.checkpoints import TrainedModel
from auxbench.model.runs.history import RunHistory, RunRecord
from auxbench.model.runs.staleness import is_run_current
from auxbench.model.runs.store import RunStore
from auxbench.model.runs.text_encoders import needs_text_encoder
from auxbench.runtime.progress import log
from auxbench.runtime.registry import METHODS
from auxbench.shards.benchmark_data import BenchmarkData

SUGGESTED_METHODS = (DEFAULT_METHOD, "meta-inc")  # an error about untrained methods names these first


@dataclass(frozen=True)
class MethodSelection:
    """The `method` to score at `level` and `shots`, with the `model`, if any, that was trained under `train_config`.

    `is_verified` says whether the training data is known to be what the benchmark allows at `level`.
    """

    method: MethodSpec
    level: int
    shots: int
    train_config: TrainConfig
    model: TrainedModel | None
    is_verified: bool = True

    @property
    def trained_options(self) -> dict[str, float]:
        """The options that the method's weights were trained with, where they differ from its defaults."""
        return self.model.method.options if self.model and self.model.method else {}

    @property
    def reads_text(self) -> bool:
        """Whether the method uses the text model that `--text-model` names."""
        return needs_text_encoder(self.method, self.train_config.kernel)

    def get_episode_shape(self, ways: int, queries: int) -> EpisodeShape:
        """Returns the shape with `ways` and `queries`, and with the pseudo shots that the model was trained for."""
        config = self.train_config
        return EpisodeShape(ways, self.shots, queries, config.episode_pseudo_class_count, config.pseudo_shots)

    def load_method(self, channels: int, device: Device) -> Method:
        """Returns the method for features of `channels` channels, with its weights, on `device`, in evaluation mode."""
        base_class_count = len(self.model.base_classes) if self.model else 0
        method = self.method.create_method(channels, base_class_count, self.trained_options)
        if self.model and self.model.method:
            self.model.method.restore_weights(method, device)
        device.move_module(method.eval())
        return method


@dataclass(frozen=True)
class CheckpointSelection(MethodSelection):
    """A selection that has checkpoints."""

    model: TrainedModel


@dataclass(frozen=True)
class _SkipReason:
    method: MethodSpec
    level: int
    message: str
    is_stale: bool


def select_checkpoints(
    data: BenchmarkData,
    runs: RunStore,
    config: EvalConfig,
    records: list[RunRecord] | None = None,
    target: BenchmarkData | None = None,
) -> list[CheckpointSelection]:
    """Selects checkpoints for each level, shot count and method of an evaluation.

    Args:
        data: The data that the checkpoints must have been trained on.
        runs: The store of the checkpoints.
        config: The evaluation. If it omits the methods or the levels, all that can run are selected.
        records: Runs to select from in place of the history. Whatever they cannot supply is skipped.
        target: The benchmark that is evaluated. Default: `data`.

    Raises:
        AuxbenchError: Without `records`, nothing can run, or a method or level that `config` names cannot.
    """
    history = runs.read_history() if records is None else RunHistory(records)
    methods = list_methods(target or data, config, records or [])
    is_current = cache(lambda record, method: is_run_current(data, runs, record, method))
    selections: list[CheckpointSelection] = []
    skip_reasons: list[_SkipReason] = []
    for level, (method, shots) in product(sorted(set(config.level or LEVELS)), iterate_method_shots(methods, config)):
        record = _find_record(history, method, level, shots)
        if record is None:
            command = data.benchmark.format_command("train", *_suggest_train_config(history, method, level).to_flags())
            message = f"{method.name} is not trained at level {level}. Run `{command}`."
            skip_reasons.append(_SkipReason(method, level, message, is_stale=False))
        elif record.config.no_aux and method.method_class.uses_pool and not config.method:
            continue  # a --no-aux backbone stands for having no pool
        elif is_current(record, method if method.has_checkpoint else None):
            model = runs.get_model(record.backbone_checkpoint, record.method_checkpoint)
            selections.append(CheckpointSelection(method, level, shots, record.config, model))
        else:
            message = (
                f"A checkpoint of level {level} is stale: its classes, images or code have changed, or its files are "
                f"missing. Run `{data.benchmark.format_command('train', *record.config.to_flags())}`."
            )
            skip_reasons.append(_SkipReason(method, level, message, is_stale=True))
    if records is None:
        _report_skipped(skip_reasons, selections, config)
    return selections


def list_methods(data: BenchmarkData, config: EvalConfig, records: Sequence[RunRecord] = ()) -> list[MethodSpec]:
    """Returns the methods that `config` names, or else the default ones and those of `records` that `data` allows."""
    methods = _resolve_methods(config, load_protocol(config.setting), records)
    if not (config.method or config.trained_on or data.benchmark.list_class_names("train")):
        methods = [method for method in methods if "feature-mean" not in method.method_class.inputs]
    ways = min(config.max_ways, len(data.benchmark.list_class_names(config.split)))
    if not config.method and (shortage := data.describe_pool_shortage(ways)):
        methods = [method for method in methods if not method.reads_pool]
        if data.benchmark.pool:
            log.warning("Skipped the methods that use the pool. %s", shortage)
    return methods


def iterate_method_shots(methods: list[MethodSpec], config: EvalConfig) -> Iterator[tuple[MethodSpec, int]]:
    """Yields each of `methods` with each shot count of `config` that it supports. Raises `UsageError` if none has 0."""
    _check_zero_shots(methods, config)
    for shots, method in product(config.shot_counts, methods):
        if shots or method.method_class.supports_zero_shots:
            yield method, shots


def _check_zero_shots(methods: list[MethodSpec], config: EvalConfig) -> None:
    """Raises `UsageError` if `config` requests 0 shots, unless one of `methods` can use them and all can be scored."""
    if 0 not in config.shots:
        return
    if load_protocol(config.setting).scores_base_classes:
        raise UsageError(f"--setting {config.setting} needs support images. Remove --shots 0.")
    unsupported = [method.name for method in methods if not method.method_class.supports_zero_shots]
    if len(unsupported) == len(methods) or (config.method and unsupported and not any(config.shots)):
        built_in = map(MethodSpec.resolve, METHODS.list_names())
        supported = [method.name for method in built_in if method.method_class.supports_zero_shots]
        raise UsageError(
            f"--shots 0 needs a method that classifies from class names, not {format_truncated_list(unsupported)}. "
            f"Pass --method {' or '.join([*supported, 'a file whose class sets supports_zero_shots'])}."
        )


def _resolve_methods(config: EvalConfig, protocol: Protocol, records: Sequence[RunRecord]) -> list[MethodSpec]:
    if config.method:
        methods = list(map(MethodSpec.resolve, config.method))
        for method in methods:
            method.check_protocol(protocol)
            if config.has_variable_episodes and not method.method_class.supports_variable_shots:
                raise UsageError(
                    f"{method.name} needs the same number of shots in every class, so it does not support --sampling "
                    f"{config.sampling}. Use another --method. A custom method can read batch.support_mask and set "
                    "supports_variable_shots = True."
                )
    else:
        built_in = map(MethodSpec.resolve, sorted(METHODS.list_names(), key=lambda name: name != BASELINE_METHOD))
        methods = [method for method in built_in if _is_default_method(method, config)]
        methods += [MethodSpec.resolve(record.config.method_name) for record in records]
    if config.has_variable_episodes:
        methods = [method for method in methods if method.method_class.supports_variable_shots]
    return [method for method in dict.fromkeys(methods) if method.supports_protocol(protocol)]


def _is_default_method(method: MethodSpec, config: EvalConfig) -> bool:
    return method.method_class.run_by_default or (0 in config.shots and method.method_class.supports_zero_shots)


def _find_record(history: RunHistory, method: MethodSpec, level: int, shots: int) -> RunRecord | None:
    if not method.has_checkpoint:
        return history.find_latest_backbone(level)
    preferred_shots = None if shots in method.method_class.always_trained_shots else shots
    record = history.find_latest_method(method.label, level, preferred_shots)
    # An external method is loaded from the path specified now, never from the path in the history.
    return replace(record, config=replace(record.config, method=method.name)) if record else None


def _suggest_train_config(history: RunHistory, method: MethodSpec, level: int) -> TrainConfig:
    """Reuses the latest options, since the defaults would train a new backbone with the long `paper` preset."""
    latest = history.find_latest_backbone(level) or next(reversed(history.records), None)
    config = latest.config if latest else TrainConfig()
    if latest and history.has_shared_backbone(latest) == method.method_class.has_base_classifier:
        config = replace(config, backbone=None, no_fake_unlabelled=False)  # these two kinds share no backbone
    if not method.method_class.backbone_stages:  # it trains from scratch, by a recipe of its own
        overrides: dict[str, Any] = dict.fromkeys(("backbone", "steps", "recipe", *BACKBONE_OVERRIDES))
        config = replace(config, patch_tokens=False, **overrides)
    return replace(
        config,
        method=method.name,
        level=level,
        no_aux=False,
        option=(),
        kernel=(),
        ways=None,
        method_learning_rate=None,
    )


def _report_skipped(reasons: list[_SkipReason], selections: list[CheckpointSelection], config: EvalConfig) -> None:
    methods, levels = {selection.method for selection in selections}, {selection.level for selection in selections}
    for reason in sorted(
        reasons, key=lambda reason: (not reason.is_stale, reason.method.name not in SUGGESTED_METHODS)
    ):
        if (
            not selections
            or (config.method and config.level)
            or (config.method and reason.method not in methods)
            or (config.level and reason.level not in levels)
        ):
            raise AuxbenchError(reason.message)
    for message in dict.fromkeys(reason.message for reason in reasons if reason.is_stale):
        log.warning("Skipped. %s", message)
