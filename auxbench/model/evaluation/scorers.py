"""Turns a method's predictions into the metrics of its protocol: by episode, or by session."""

from collections.abc import Callable
from dataclasses import astuple, replace
from typing import ClassVar, override

import numpy as np

from auxbench.config.episodes import SAMPLINGS
from auxbench.episodes.sampler import NO_INDEX, Episodes
from auxbench.episodes.sessions import Sessions
from auxbench.episodes.shuffling import shuffle_episodes
from auxbench.episodes.variable_sampler import VariableEpisodes
from auxbench.model.evaluation.metrics import Metrics, compute_group_accuracies, compute_group_metrics
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.store import FeatureSource
from auxbench.model.inference import Accuracies, Predictions, predict_episodes
from auxbench.model.methods import Method
from auxbench.numerics.intervals import compute_mean_and_ci95

QUERY_BATCH_SIZE = 1024

type ProgressCallback = Callable[[int], object] | None


class EpisodeScorer:
    """Scores the episodes of `loader`. Each episode is one sample of a confidence interval.

    Attributes:
        samples_key: The key of the samples' accuracies in a result file.
        json_indent: The indentation of that file.
    """

    samples_key: ClassVar[str] = "episode_accuracies"
    json_indent: ClassVar[int | None] = 2

    def __init__(self, loader: EpisodeLoader) -> None:
        self.loader = loader

    def get_parameters(self) -> Metrics:
        """Returns the parameters of a result that follow from the episodes, and override those of the command."""
        if not isinstance(episodes := self.loader.episodes, VariableEpisodes):
            return {}
        shot_counts = episodes.shot_counts[episodes.shot_counts > 0]
        mean_ways, mean_shots = len(shot_counts) / len(episodes), float(shot_counts.mean())
        return {"sampling": SAMPLINGS[1], "ways": round(mean_ways), "shots": round(mean_shots), "queries": None}

    def predict(self, method: Method, features: FeatureSource, on_progress: ProgressCallback = None) -> Predictions:
        """Returns the predictions of `method` from `features`, reporting completed episodes to `on_progress`."""
        return predict_episodes(method, self.loader, features, on_progress)

    def get_sample_accuracies(self, predictions: Predictions) -> Accuracies:
        """Returns the accuracy, in percent, of each sample in `predictions`."""
        return np.asarray(100 * predictions.is_correct.mean(axis=1, where=self.loader.episodes.labels != NO_INDEX))

    def compute_protocol_metrics(
        self, method: Method, features: FeatureSource, predictions: Predictions, baseline: Predictions
    ) -> Metrics:
        """Returns the metrics beyond accuracy and gain, from the `predictions` of `method` on `features`."""
        empty_pool_fraction = self.loader.episodes.empty_pool_fraction
        return {"empty_pool_share": empty_pool_fraction} | compute_group_metrics(predictions, baseline)


class SessionScorer(EpisodeScorer):
    """Scores `sessions`, whose `loader` has a single episode. Each test image is one sample of an interval."""

    samples_key = "image_accuracies"
    json_indent = None

    def __init__(self, loader: EpisodeLoader, sessions: Sessions) -> None:
        super().__init__(loader)
        self._sessions = sessions

    @override
    def get_parameters(self) -> Metrics:
        return {"ways": self._sessions.way_counts[-1], "queries": None, "episodes": 1, "lists": self._sessions.origins}

    @override
    def predict(self, method: Method, features: FeatureSource, on_progress: ProgressCallback = None) -> Predictions:
        predictions = self._predict_in_batches(method, features, self.loader.episodes)
        if on_progress:
            on_progress(1)
        return predictions

    @override
    def get_sample_accuracies(self, predictions: Predictions) -> Accuracies:
        return np.asarray(100.0 * predictions.is_correct[0])

    @override
    def compute_protocol_metrics(
        self, method: Method, features: FeatureSource, predictions: Predictions, baseline: Predictions
    ) -> Metrics:
        sessions = [self._score_session(method, features, index) for index in range(len(self._sessions.way_counts))]
        accuracies = [session["accuracy"] for session in sessions]
        return {
            "empty_pool_share": None,
            **{key: round(float(values[0]), 4) for key, values in compute_group_accuracies(predictions).items()},
            "sessions": sessions,
            "mean_accuracy": compute_mean_and_ci95(accuracies)[0],
            "drop": round(accuracies[0] - accuracies[-1], 4),
        }

    def _predict_in_batches(self, method: Method, features: FeatureSource, episode: Episodes) -> Predictions:
        episode, query_order = shuffle_episodes(episode)  # otherwise each batch would have only a few classes
        batches = []
        for start in range(0, episode.queries.shape[1], QUERY_BATCH_SIZE):
            columns = slice(start, start + QUERY_BATCH_SIZE)
            batch = replace(episode, queries=episode.queries[:, columns], labels=episode.labels[:, columns])
            batches.append(astuple(predict_episodes(method, self.loader.with_episodes(batch), features)))
        predictions = Predictions(*(np.concatenate(arrays, axis=-1) for arrays in zip(*batches, strict=True)))
        return predictions.restore_order(query_order)

    def _score_session(self, method: Method, features: FeatureSource, session: int) -> Metrics:
        # Session 0 has no way to build a batch from, so it is session 1 restricted to base queries and base classes.
        episode = self._sessions.get_session_episode(max(1, session))
        predictions = self._predict_in_batches(method, features, episode)
        scores = 100.0 * (predictions.is_correct if session else predictions.is_correct_in_group)[0]
        base_scores = scores[~predictions.is_novel[0]]
        novel_scores = scores[predictions.is_novel[0]] if session else scores[:0]
        accuracy, interval = compute_mean_and_ci95(np.concatenate([base_scores, novel_scores]))
        base_accuracy = compute_mean_and_ci95(base_scores)[0]
        novel_accuracy = compute_mean_and_ci95(novel_scores)[0] if session else None
        harmonic_mean = novel_accuracy  # None in session 0, and 0 if no novel query is correct
        if novel_accuracy:
            harmonic_mean = round(2 * base_accuracy * novel_accuracy / (base_accuracy + novel_accuracy), 4)
        return {
            "session": session,
            "classes": self._sessions.way_counts[session] + episode.base.shape[1],
            "images": len(base_scores) + len(novel_scores),
            "accuracy": accuracy,
            "ci95": interval,
            "base": base_accuracy,
            "novel": novel_accuracy,
            "harmonic_mean": harmonic_mean,
        }
