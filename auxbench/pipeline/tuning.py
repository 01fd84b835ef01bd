"""`tune`: selects a method's options on validation episodes, and scores only the selected values on test episodes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from auxbench.config.common import LEVELS, WAY_RANGE
from auxbench.config.evaluation import EvalConfig
from auxbench.config.options import get_option_fields
from auxbench.config.training import TrainConfig
from auxbench.config.tuning import SearchConfig, TuneConfig
from auxbench.episodes.protocols import load_protocol
from auxbench.episodes.sampler import EpisodeShape
from auxbench.errors import UsageError
from auxbench.runtime.plugins import compute_plugin_checksum
from auxbench.runtime.progress import log
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace
lazy from auxbench.model.evaluation.evaluator import Evaluator
lazy from auxbench.model.evaluation.records import ResultRecord
lazy from auxbench.model.method_spec import MethodSpec, resolve_options
lazy from auxbench.model.runs.history import RunRecord
lazy from auxbench.model.runs.selection import MethodSelection
lazy from auxbench.model.runs.store import RunStore
lazy from auxbench.model.training.trainer import Trainer

type Options = Mapping[str, float]


@dataclass(frozen=True)
class _Trial:
    options: Options
    result: ResultRecord


class Tuner:
    """Tunes the evaluation `config` over `search`, separately for each of its methods, levels and shot counts.

    `data`, `runs` and `records` are as for `Evaluator`. A method that has none of the searched options is only scored.
    `objectives` are the user's files or modules that retraining may load an objective from.
    """

    def __init__(
        self,
        data: BenchmarkData,
        runs: RunStore,
        config: EvalConfig,
        search: SearchConfig,
        records: list[RunRecord] | None = None,
        objectives: tuple[str, ...] = (),
    ) -> None:
        check_search(data, config, search)
        self._data, self._runs, self._config, self._search, self._records = data, runs, config, search, records
        self._selections = [job.selection for job in Evaluator(data, runs, config, records).jobs]
        if config.save_predictions and len(self._selections) > 1:
            raise UsageError("With tune, --save-predictions requires a single --method, --level and --shots.")
        if records is None:  # the training configs come from the history
            named_code = {"backbone": config.backbone, "objective": objectives}
            self._selections = [
                _bind_named_code(selection, named_code) if self._is_retrained(selection) else selection
                for selection in self._selections
            ]

    def run(self) -> list[ResultRecord]:
        """Returns the test result of each method, level and shot count, with the search under `tuning`."""
        return [self._tune_selection(selection) for selection in self._selections]

    def _tune_selection(self, selection: MethodSelection) -> ResultRecord:
        config = replace(self._config, method=(selection.method.name,), level=(selection.level,))
        if not config.has_variable_episodes:
            config = replace(config, shots=(selection.shots,))
        if not selection.reads_text:
            config = replace(config, text_model=None)
        declared_names = {name.lower().replace("_", "-"): name for name in selection.method.method_class.defaults}
        fixed_options = {name: value for name, value in config.options.items() if name in declared_names}
        space = {name: values for name, values in self._search.search_space.items() if name in declared_names}
        has_listed_option = bool(space)
        fixed_options |= {name: values[0] for name, values in space.items() if len(values) == 1}
        space = {name: values for name, values in space.items() if len(values) > 1}
        if not space:
            return self._create_evaluator(config, selection, fixed_options, is_searched=has_listed_option).run()[0]

        validation_config = _build_validation_config(self._data, config, self._search)
        trials = []
        for values in product(*space.values()):
            options = dict(zip(space, values, strict=True))
            evaluator = self._create_evaluator(validation_config, selection, fixed_options | options, is_searched=True)
            trials.append(_Trial(options, result := evaluator.run(write_files=False)[0]))
            log.info("%s: %.2f ± %.2f on val", ", ".join(_format_options(options)), result.accuracy, result.ci95)
        best_trial = max(trials, key=lambda trial: trial.result.accuracy)  # the first of equals
        self._warn_ineffective_search(selection, trials)

        def restore_names[T](options: Mapping[str, T]) -> dict[str, T]:
            return {declared_names[name]: value for name, value in options.items()}

        tuning = {
            "options": restore_names(space),
            "split": validation_config.split,
            "episodes": validation_config.episodes,
            "ways": validation_config.ways,
            "retrained": self._is_retrained(selection),
            "selected": restore_names(best_trial.options),
            "trials": [
                {"options": restore_names(trial.options), "accuracy": trial.result.accuracy, "ci95": trial.result.ci95}
                for trial in trials
            ],
        }
        evaluator = self._create_evaluator(
            config, selection, fixed_options | dict(best_trial.options), is_searched=True
        )
        return evaluator.run(tuning=tuning)[0]

    def _is_retrained(self, selection: MethodSelection) -> bool:
        return self._search.retrain and selection.method.has_checkpoint

    def _create_evaluator(
        self, config: EvalConfig, selection: MethodSelection, options: Options, is_searched: bool = False
    ) -> Evaluator:
        """Returns the evaluator of `options`. With `--retrain`, it first trains the method with searched options."""
        records = self._records
        if is_searched and self._is_retrained(selection):
            train_options = _format_options(selection.train_config.options | dict(options))
            train_config = replace(selection.train_config, option=train_options, device=config.device)
            trainer = Trainer(self._data, self._runs, train_config)
            trainer.run()  # the selected values come last, so `eval` then uses their checkpoint
            records = trainer.list_run_records()
        return Evaluator(self._data, self._runs, replace(config, option=_format_options(options)), records)

    def _warn_ineffective_search(self, selection: MethodSelection, trials: list[_Trial]) -> None:
        if all(trial.result.sample_accuracies == trials[0].result.sample_accuracies for trial in trials):
            is_frozen = selection.method.has_checkpoint and not self._search.retrain
            hint = " If the options affect only training, pass --retrain." if is_frozen else ""
            log.warning("All values scored the same in every validation episode, so the first is selected.%s", hint)


def _bind_named_code(selection: MethodSelection, named_code: Mapping[str, tuple[str, ...]]) -> MethodSelection:
    """Returns `selection` with each custom file of its training config replaced by the same code from `named_code`."""
    assert selection.model
    config, metadata = selection.train_config, selection.model.backbone.metadata
    files: dict[str, Any] = {}
    for name, candidates in named_code.items():
        if (stored_name := getattr(config, name)) and get_option_fields(TrainConfig)[name].option.runs_code(
            stored_name
        ):
            matches = [file for file in candidates if compute_plugin_checksum(file) == metadata.get(f"{name}_code")]
            if not matches:
                raise UsageError(
                    f"--retrain needs the {name} {stored_name}, and the training history never runs code. Pass that "
                    f"file, as it was in training, to --{name}."
                )
            files[name] = matches[0]
    return replace(selection, train_config=replace(config, **files))


def _build_validation_config(data: BenchmarkData, config: EvalConfig, search: SearchConfig) -> EvalConfig:
    if (class_count := len(data.benchmark.list_class_names("val"))) < WAY_RANGE[0]:
        raise UsageError(
            f"tune needs at least {WAY_RANGE[0]} validation classes, and {data.benchmark.name} has {class_count}. "
            "Run `auxbench build-levels` with a val split."
        )
    ways = config.ways if config.has_variable_episodes else min(config.ways, class_count)
    return replace(config, split="val", ways=ways, episodes=search.validation_episodes, save_predictions=None)


def check_search(data: BenchmarkData, config: EvalConfig, search: SearchConfig) -> None:
    """Raises `AuxbenchError` unless `search` can tune the evaluation `config` on `data`."""
    if not config.method:
        raise UsageError("tune requires --method: the method whose options are searched.")
    if config.split != EvalConfig.split:
        raise UsageError("tune selects on val and scores on test. Remove --split.")
    if config.replay or config.predictions:
        raise UsageError("tune samples and scores its own validation episodes. Remove --replay and --predictions.")
    if search.retrain and not config.uses_own_runs:
        raise UsageError("--retrain requires a method that was trained on this benchmark in this workspace.")
    if conflicts := config.options.keys() & search.search_space.keys():
        raise UsageError(f"The option {min(conflicts)} is both fixed in [eval] and searched in [tune]. Remove one.")
    protocol = load_protocol(config.setting)
    protocol.check_options(config)
    protocol.check_options(replace(config, split="val"))
    validation_config = replace(_build_validation_config(data, config, search), episodes=2)
    shape = EpisodeShape(validation_config.ways, max(config.shots), config.queries, 1, 1)
    protocol.sample_episodes(data, validation_config, (config.level or LEVELS)[0], shape)
    methods = list(map(MethodSpec.resolve, config.method))
    for name, values in search.search_space.items():
        for value in values:
            resolve_options(methods, {name: value})


def _format_options(options: Options) -> tuple[str, ...]:
    return tuple(f"{name}={value!r}" for name, value in options.items())


def tune(workspace: Workspace, config: TuneConfig) -> list[dict[str, Any]]:
    """Runs the search that `config` requests in `workspace`, and returns the test result records as JSON objects."""
    data = BenchmarkData.open(workspace, config.dataset)
    runs = RunStore(workspace, data.benchmark.name)
    tuner = Tuner(data, runs, config.build_eval_config(), config, objectives=config.objective)
    return [record.to_json() for record in tuner.run()]
