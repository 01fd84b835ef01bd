"""The training and evaluation of one experiment, on finished shards."""

from dataclasses import replace

from auxbench.config.common import BASELINE_METHOD, is_backbone_file
from auxbench.config.training import TrainConfig
from auxbench.episodes.protocols import load_protocol
from auxbench.episodes.replay import read_episodes
from auxbench.episodes.sampler import EpisodeShape
from auxbench.errors import NoPoolError, UsageError, format_truncated_list
from auxbench.model.evaluation.evaluator import Evaluator
from auxbench.model.evaluation.prediction_files import check_output_path
from auxbench.model.evaluation.records import ResultRecord
from auxbench.model.method_spec import MethodSpec, resolve_options
from auxbench.model.nn.device import Device
from auxbench.model.runs.history import RunRecord
from auxbench.model.runs.store import RunStore
from auxbench.model.training.trainer import Trainer
from auxbench.pipeline.load import Experiment
from auxbench.pipeline.tuning import Tuner, check_search
from auxbench.runtime.progress import log
from auxbench.runtime.registry import METHODS
from auxbench.shards.benchmark_data import BenchmarkData


class ExperimentRunner:
    """Runs `experiment` on `data`. Its constructor raises any error that can be known before training.

    Attributes:
        trainers: The trainer of each of the experiment's training configurations.
        untrainable: The label and level of each method that the level leaves no pool to train on.
    """

    def __init__(self, data: BenchmarkData, experiment: Experiment) -> None:
        self._data, self._eval_config, self._search = data, experiment.evaluation, experiment.search
        backbones = dict.fromkeys(config.backbone for config in experiment.trainings if config.backbone)
        self._runs = RunStore(data.benchmark.workspace, data.benchmark.name, tuple(filter(is_backbone_file, backbones)))
        self._check_evaluation(experiment.trainings)
        self.trainers: dict[TrainConfig, Trainer] = {}
        self.untrainable: list[tuple[str, int]] = []
        for config in experiment.trainings:
            try:
                self.trainers[config] = Trainer(data, self._runs, config)
            except NoPoolError:  # the level's other methods still need its backbone
                self.trainers[config] = Trainer(data, self._runs, replace(config, method=BASELINE_METHOD))
                if (method_and_level := (METHODS.get_label(config.method_name), config.level)) not in self.untrainable:
                    log.info("%s cannot be trained at level %s, which leaves no pool class", *method_and_level)
                    self.untrainable.append(method_and_level)

    def run(self) -> list[ResultRecord]:
        """Trains and evaluates whatever is not done yet, and returns all the results."""
        for trainer in self.trainers.values():
            trainer.run()
        if self._search:
            return Tuner(self._data, self._runs, self._eval_config, self._search, self._list_run_records()).run()
        return self._create_evaluator().run(use_cache=True)

    def is_evaluated(self) -> bool:
        """Returns whether `run` would have nothing to compute. A search is always repeated."""
        if self._search:
            return False
        is_trained = all(trainer.is_complete() for trainer in self.trainers.values())
        return is_trained and all(job.load_cached_result() for job in self._create_evaluator().jobs)

    def _list_run_records(self) -> list[RunRecord]:
        return [record for trainer in self.trainers.values() for record in trainer.list_run_records()]

    def _create_evaluator(self) -> Evaluator:
        return Evaluator(self._data, self._runs, self._eval_config, self._list_run_records())

    def _check_evaluation(self, train_configs: list[TrainConfig]) -> None:
        config, protocol = self._eval_config, load_protocol(self._eval_config.setting)
        Device(config.device)
        if self._search:
            check_search(self._data, config, self._search)
        if config.save_predictions:
            check_output_path(config.save_predictions)
        if config.replay:
            read_episodes(config.replay, self._data.shards)
        requested = list(map(MethodSpec.resolve, config.method))
        for method in requested:
            method.check_protocol(protocol)
        for level in config.level if config.uses_own_runs else ():
            trained = [MethodSpec.resolve(other.method_name) for other in train_configs if other.level == level]
            if untrained := [method.name for method in requested if not _has_weights(method, trained)]:
                raise UsageError(
                    f"[eval] requests {format_truncated_list(untrained)} at level {level}, but [train] omits it."
                )
            candidates = requested or [*map(MethodSpec.resolve, METHODS.list_names()), *trained]
            methods = [m for m in candidates if _has_weights(m, trained) and m.supports_protocol(protocol)]
            if not methods:
                raise UsageError(
                    f"[eval] requests {protocol.name} results at level {level}, which [train] does not train."
                )
            resolve_options(methods, config.options)
            for shots in config.shots:
                shape = EpisodeShape(config.ways, shots, config.queries, 1, 1)
                protocol.sample_episodes(self._data, replace(config, episodes=2), level, shape)


def _has_weights(method: MethodSpec, trained: list[MethodSpec]) -> bool:
    """A method without a checkpoint runs on any backbone but that of a method with a base classifier."""
    if method.has_checkpoint:
        return any(other.label == method.label for other in trained)
    return not all(other.method_class.has_base_classifier for other in trained)
