"""Metrics of predicted class names against true ones, in percent."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from auxbench.numerics.intervals import compute_wilson_interval


def compute_accuracy(labels: Sequence[str], predictions: Sequence[str]) -> dict[str, Any]:
    """Return the image count, the accuracy of `predictions` and its Wilson interval. `labels` must not be empty."""
    correct_count = sum(label == prediction for label, prediction in zip(labels, predictions, strict=True))
    return {
        "images": len(labels),
        "accuracy": compute_percentage(correct_count, len(labels)),
        "interval": compute_wilson_interval(correct_count, len(labels)),
    }


def count_confusions(labels: Sequence[str], predictions: Sequence[str]) -> list[dict[str, Any]]:
    """Return the image count of each pair of a true class and a different predicted one, the largest first."""
    counts = Counter(pair for pair in zip(labels, predictions, strict=True) if pair[0] != pair[1])
    return [
        {"class": label, "taken_for": prediction, "images": count}
        for (label, prediction), count in counts.most_common()
    ]


def compute_class_metrics(
    classes: Sequence[str], labels: Sequence[str], predictions: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the precision, recall and F1 score of each of `classes`. A metric with no denominator is None."""
    true_counts, predicted_counts = Counter(labels), Counter(predictions)
    correct_counts = Counter(
        label for label, prediction in zip(labels, predictions, strict=True) if label == prediction
    )
    return [
        {
            "class": name,
            "images": true_counts[name],
            "correct": correct_counts[name],
            "precision": compute_percentage(correct_counts[name], predicted_counts[name]),
            "recall": compute_percentage(correct_counts[name], true_counts[name]),
            "f1": compute_percentage(2 * correct_counts[name], true_counts[name] + predicted_counts[name]),
        }
        for name in classes
    ]


def compute_percentage(count: float, total_count: int) -> float | None:
    """Return `count` as a percentage of `total_count`, or None if that is 0."""
    return round(100 * count / total_count, 2) if total_count else None
