"""One method, level and shot count of an evaluation, and its file in `results/`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from auxbench.config.common import BASELINE_METHOD
from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.base_split import split_base_images
from auxbench.episodes.protocols import EpisodeSample, Protocol
from auxbench.errors import AuxbenchError
from auxbench.model.evaluation.metrics import Metrics, compute_accuracy_metrics, count_confusions, count_ways
from auxbench.model.evaluation.prediction_files import compute_predictions_checksum
from auxbench.model.evaluation.provenance import build_provenance, describe_build
from auxbench.model.evaluation.records import ResultRecord
from auxbench.model.evaluation.scorers import EpisodeScorer, SessionScorer
from auxbench.model.evaluation.source_inputs import SourceMeanProvider
from auxbench.model.evaluation.subjects import BackboneFeatures, Subject
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.inputs import InputContext, InputProvider
from auxbench.model.features.store import FeatureSource
from auxbench.model.inference import Predictions
from auxbench.model.methods import Method
from auxbench.model.methods.support_only import SupportOnly
from auxbench.model.nn.device import Device, wrap_out_of_memory
from auxbench.model.nn.distributed import get_distributed_context
from auxbench.model.runs.text_encoders import select_text_encoder
from auxbench.runtime.progress import Progress
from auxbench.runtime.registry import INPUTS
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint, read_json, sanitize_file_stem, write_json

_FILE_ONLY_KEYS = (EpisodeScorer.samples_key, SessionScorer.samples_key, "confusions", "builds")


class JobOutcome(NamedTuple):
    """A job's `record`, and its `predictions` if the evaluation saves them."""

    record: ResultRecord
    predictions: Predictions | None


class EvaluationJob:
    """Scores one `subject` on one `sample` of episodes. Its file is named after everything that decides the result.

    Args:
        data: The benchmark.
        config: The options of the evaluation.
        protocol: The protocol that `config` names.
        device: The device, whose precision is part of the result.
        subject: The method, level and shot count, and its checkpoints, features or predictions.
        sample: The episodes.
    """

    def __init__(
        self,
        data: BenchmarkData,
        config: EvalConfig,
        protocol: Protocol,
        device: Device,
        subject: Subject,
        sample: EpisodeSample,
    ) -> None:
        self.selection = selection = subject.selection
        self._supplied = subject.predictions.match_episodes(data.shards, sample) if subject.predictions else None
        if self._supplied and subject.external:
            checksum = compute_predictions_checksum(self._supplied)[:16]
            subject = replace(subject, external=subject.external.model_copy(update={"checksum": checksum}))
        self.subject, self.sample, self._keeps_predictions = subject, sample, bool(config.save_predictions)
        self._options = selection.method.get_options(selection.trained_options | config.options)
        kernels = selection.train_config.kernel
        text_encoder = select_text_encoder(selection.method, config.text_model, selection.model, kernels)
        context = InputContext(
            data, sample.class_set, selection.level, selection.method, text_encoder=text_encoder, kernels=kernels
        )
        self._providers = {name: self._create_provider(name, context) for name in selection.method.input_names}
        self.loader = EpisodeLoader(context, sample.episodes, self._providers)
        self._scorer = SessionScorer(self.loader, sample.sessions) if sample.sessions else EpisodeScorer(self.loader)
        self._parameters = self._build_parameters(data, config, protocol)
        self._provenance = build_provenance(data, config, device, subject, self.loader)
        if text_encoder:
            self._provenance["text_model"] = text_encoder.to_json()
        self._builds = [describe_build(build) for build in (data, subject.source) if build]
        label = subject.method_label
        stem = sanitize_file_stem(label if protocol.name == EvalConfig.setting else f"{protocol.name}-{label}")
        self._file_prefix = f"{data.benchmark.name}-{stem}-level{selection.level}-{self._parameters['shots']}shot"
        self._directory = data.benchmark.workspace.results_directory

    @property
    def path(self) -> Path:
        """The result file."""
        result_id = compute_fingerprint(self._parameters, self._provenance)[:8]
        return self._directory / f"{self._file_prefix}-{result_id}.json"

    def set_tuning(self, tuning: dict[str, Any] | None) -> None:
        """Records `tuning`, the search that selected the options, in the result. None removes it."""
        self._provenance.pop("tuning", None)
        if tuning is not None:
            self._provenance["tuning"] = tuning

    def load_cached_result(self) -> ResultRecord | None:
        """Returns the stored result, if any. An external method has none, as the files that it imports may change."""
        if not (self.selection.method.is_external or self._keeps_predictions):
            with suppress(AuxbenchError, ValueError):
                content = read_json(self.path)
                return ResultRecord.from_json({key: content[key] for key in content if key not in _FILE_ONLY_KEYS})
        return None

    def prepare_inputs(self, device: Device) -> None:
        """Computes, on `device`, the inputs that come from another benchmark's images. It must precede `run`."""
        for provider in self._providers.values():
            if isinstance(provider, SourceMeanProvider):
                provider.compute_mean(device)

    def run(
        self, features: FeatureSource | None, support_only_cache: dict[int, Predictions], write_file: bool = True
    ) -> JobOutcome:
        """Scores the subject and its baseline on `features`, and writes the result if `write_file` is true.

        `support_only_cache` holds the predictions of `support-only` by shot count. The jobs of one backbone share it,
        since their support and queries are the same at every level. Only supplied predictions need no `features`.
        """
        scorer = self._scorer
        with wrap_out_of_memory("Lower --ways, --shots, --queries or --unlabelled."):
            predictions, metrics = self._score_subject(features, support_only_cache)
        record = ResultRecord.from_json(self._parameters | metrics | self._provenance | {"file": self.path.name})
        samples = {scorer.samples_key: scorer.get_sample_accuracies(predictions).round(4).tolist()}
        if not write_file:
            record = record.model_copy(update=samples)
        elif not get_distributed_context().rank:
            class_names = [shard.name for shard in self.sample.class_set.classes]
            confusions = count_confusions(predictions, self.loader.episodes, class_names)
            content = record.to_json() | {"builds": self._builds} | samples | {"confusions": confusions}
            write_json(self.path, content, indent=scorer.json_indent)
        return JobOutcome(record, predictions if self._keeps_predictions else None)

    def _score_subject(
        self, features: FeatureSource | None, cache: dict[int, Predictions]
    ) -> tuple[Predictions, Metrics]:
        if features is None:
            assert self._supplied
            empty_pool_fraction = self.loader.episodes.empty_pool_fraction
            metrics = self._compute_metrics(self._supplied, None, {})
            return self._supplied, metrics | {"empty_pool_share": empty_pool_fraction}
        method = self.selection.load_method(features.channels, features.device)
        method.options = self._options
        baseline = self._predict_baseline(method.baseline(), features, cache) if self.selection.shots else None
        predictions, ablations = self._supplied, dict[str, Predictions]()
        if not predictions and self.selection.method.name == BASELINE_METHOD:
            predictions = baseline
        if not predictions:
            predictions, ablations = self._predict_variants(method, features)
        protocol_metrics = self._scorer.compute_protocol_metrics(method, features, predictions, baseline or predictions)
        return predictions, self._compute_metrics(predictions, baseline, ablations) | protocol_metrics

    def _compute_metrics(
        self, predictions: Predictions, baseline: Predictions | None, ablations: dict[str, Predictions]
    ) -> Metrics:
        """Returns the accuracy and the gains. Without a `baseline`, they are gains over chance."""
        get_accuracies = self._scorer.get_sample_accuracies
        accuracies = get_accuracies(predictions)
        ablation_accuracies = {name: get_accuracies(ablation) for name, ablation in ablations.items()}
        if baseline:
            return compute_accuracy_metrics(accuracies, get_accuracies(baseline), ablation_accuracies)
        chance_accuracies = np.asarray(100 / count_ways(self.loader.episodes.classes))
        return compute_accuracy_metrics(accuracies, chance_accuracies, ablation_accuracies) | {"baseline": "chance"}

    def _predict_baseline(
        self, baseline: Method, features: FeatureSource, cache: dict[int, Predictions]
    ) -> Predictions:
        if type(baseline) is not SupportOnly:  # any other may depend on the method's weights or options
            return self._scorer.predict(baseline, features)
        if self.selection.shots not in cache:
            cache[self.selection.shots] = self._scorer.predict(baseline, features)
        return cache[self.selection.shots]

    def _predict_variants(self, method: Method, features: FeatureSource) -> tuple[Predictions, dict[str, Predictions]]:
        """Returns the predictions of the method, and of each of its ablations."""
        selection, ablations = self.selection, method.build_ablations()
        variants = list(ablations.values()) or [method]
        title = f"Scoring {selection.method.name}, level {selection.level}, {self._parameters['shots']}-shot"
        with Progress(title, len(self.loader.episodes) * len(variants), "episodes") as progress:
            predictions = [self._scorer.predict(variant, features, progress.advance) for variant in variants]
        return predictions[-1], dict(zip(ablations, predictions, strict=False))

    def _create_provider(self, name: str, context: InputContext) -> InputProvider:
        subject, episodes = self.subject, self.sample.episodes
        if name == "feature-mean" and subject.source and isinstance(subject.origin, BackboneFeatures):
            return SourceMeanProvider(context, episodes, subject.source, subject.origin)
        provider: InputProvider = INPUTS.load(name)(context, episodes)
        return provider

    def _build_parameters(self, data: BenchmarkData, config: EvalConfig, protocol: Protocol) -> dict[str, Any]:
        parameters = {
            "dataset": data.benchmark.name,
            "method": self.subject.method_label,
            "setting": protocol.name,
            "split": config.split,
            "level": self.selection.level,
            "ways": config.ways,
            "shots": self.selection.shots,
            "queries": config.queries,
            "episodes": config.episodes,
            "seed": config.seed,
            **protocol.get_parameters(config, self.selection.shots),
            "options": self._options,
        }
        if protocol.scores_base_classes:
            base_class_count = self.loader.episodes.base.shape[1]
            parameters |= {"base_classes": base_class_count, "base_split": split_base_images(data.shards).origin}
        return parameters | self._scorer.get_parameters()
