"""The metrics of a result record, computed from predictions."""

from typing import Any

import numpy as np

from auxbench.episodes.sampler import NO_INDEX, Episodes
from auxbench.model.inference import Accuracies, Predictions
from auxbench.numerics.intervals import compute_mean_and_ci95
from auxbench.numerics.rng import Integers

BASE_CLASSES_LABEL = "(a base class)"

type Metrics = dict[str, Any]


def compute_accuracy_metrics(accuracies: Accuracies, baseline: Accuracies, ablations: dict[str, Accuracies]) -> Metrics:
    """Returns the mean of `accuracies`, its gain over `baseline`, and each of `ablations`' gain over the one before."""
    accuracy, interval = compute_mean_and_ci95(accuracies)
    predecessors = [baseline, *ablations.values()]
    component_gains = {
        component: _compute_gain(values, predecessors[index])
        for index, (component, values) in enumerate(ablations.items())
    }
    return {
        "accuracy": accuracy,
        "ci95": interval,
        **_compute_gain(accuracies, baseline),
        "gain_by_part": component_gains,
    }


def count_ways(classes: Integers) -> Integers:
    """Returns the number of ways of each episode of `classes`, [episode, way], whose padding repeats the first way."""
    return np.asarray(1 + (classes != classes[:, :1]).sum(axis=1))


def compute_group_accuracies(predictions: Predictions) -> dict[str, Accuracies]:
    """Returns each episode's base and novel metrics (Ren et al. 2019), if `predictions` has base queries."""
    if predictions.is_novel.all():
        return {}
    masks = {"base": ~predictions.is_novel, "novel": predictions.is_novel}
    separate = {
        f"acc_{group}_{group}": 100 * predictions.is_correct_in_group.mean(axis=1, where=mask)
        for group, mask in masks.items()
    }
    joint = {f"acc_{group}_all": 100 * predictions.is_correct.mean(axis=1, where=mask) for group, mask in masks.items()}
    return separate | joint | {"delta": (np.sum([*joint.values()], axis=0) - np.sum([*separate.values()], axis=0)) / 2}


def compute_group_metrics(predictions: Predictions, baseline: Predictions) -> Metrics:
    """Returns the mean, interval and gain over `baseline` of each group accuracy of `predictions`."""
    metrics: Metrics = {}
    baseline_accuracies = compute_group_accuracies(baseline)
    for key, values in compute_group_accuracies(predictions).items():
        metrics[key], metrics[f"{key}_ci95"] = compute_mean_and_ci95(values)
        metrics.setdefault("gain_by_group", {})[key] = _compute_gain(values, baseline_accuracies[key])
    return metrics


def count_confusions(predictions: Predictions, episodes: Episodes, class_names: list[str]) -> dict[str, dict[str, int]]:
    """Counts the novel queries of `episodes` by true class, then by the class in `predictions`.

    `class_names` names the classes that `episodes` index. All base classes count as `BASE_CLASSES_LABEL`.
    """
    names, ways = [*class_names, BASE_CLASSES_LABEL], episodes.classes.shape[1]
    class_indices = np.pad(episodes.classes, ((0, 0), (0, 1)), constant_values=len(class_names))
    true_classes, predicted_classes = (
        np.take_along_axis(class_indices, labels.clip(max=ways), 1)
        for labels in (episodes.labels, predictions.predicted_labels)
    )
    is_counted = predictions.is_novel & (episodes.labels != NO_INDEX)
    pairs, counts = np.unique((true_classes * len(names) + predicted_classes)[is_counted], return_counts=True)
    confusions: dict[str, dict[str, int]] = {}
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        true_class, predicted_class = divmod(pair, len(names))
        confusions.setdefault(names[true_class], {})[names[predicted_class]] = count
    return confusions


def _compute_gain(accuracies: Accuracies, baseline: Accuracies) -> Metrics:
    gain, interval = compute_mean_and_ci95(accuracies - baseline)
    return {"gain": gain, "gain_ci95": interval}
