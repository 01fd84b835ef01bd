"""The per-episode accuracies in result files, and paired differences between them."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtrit

from auxbench.model.evaluation.records import ResultRecord
from auxbench.numerics.intervals import compute_mean_and_ci95
from auxbench.storage.files import check_format_version, wrap_read_errors

MAX_RESULT_BYTES = 16 << 20

type AccuraciesBySeed = Mapping[int, NDArray[np.float64]]  # the accuracy of each episode, by training seed


def read_paired_result(path: Path) -> ResultRecord:
    """Reads the record at `path`, with `file`, `episodes`, `accuracy` and `ci95` describing the paired samples.

    Raises:
        AuxbenchError: The file is not a result record with an accuracy for each episode.
    """
    with wrap_read_errors(path, "Pass a file that `auxbench eval` wrote to results/.", RecursionError):
        if path.stat().st_size > MAX_RESULT_BYTES:
            raise ValueError(f"the file is larger than {MAX_RESULT_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or "format_version" not in content:
            raise ValueError("expected a JSON object with format_version and episode_accuracies")
        check_format_version(content["format_version"], path)
        record = ResultRecord.from_json(content)
        if (accuracies := record.sample_accuracies) is None:
            raise ValueError("key 'episode_accuracies' is missing")
        # The sessions protocol has a single episode, so its results are paired image by image.
        sample_count = len(accuracies) if record.has_sessions else record.episodes
        if len(accuracies) != sample_count:
            raise ValueError(f"episode_accuracies has {len(accuracies)} values; expected {sample_count}")
        if sample_count < 2 or not np.isfinite(accuracies).all():
            raise ValueError("expected at least 2 accuracies, none of them NaN or infinite")
    accuracy, ci95 = compute_mean_and_ci95(accuracies)
    return record.model_copy(update={"file": path.name, "episodes": sample_count, "accuracy": accuracy, "ci95": ci95})


def average_seeds(accuracies: AccuraciesBySeed) -> NDArray[np.float64]:
    """Returns the accuracy of each episode, averaged across the training seeds of `accuracies`."""
    return np.asarray(np.mean(list(accuracies.values()), axis=0))


def compute_paired_difference(first: AccuraciesBySeed, second: AccuraciesBySeed) -> tuple[float, float]:
    """Returns the mean of `first` - `second`, which have the same episodes, and the half-width of its 95% interval.

    The half-widths across episodes and across training seeds are added in quadrature. Seeds are paired if both
    results have the same ones. With one seed each, this is the interval of `compare`.
    """
    difference, episode_ci95 = compute_mean_and_ci95(average_seeds(first) - average_seeds(second))
    if first.keys() == second.keys():
        seed_samples = [[first[seed].mean() - second[seed].mean() for seed in first]]
    else:
        seed_samples = [[values.mean() for values in result.values()] for result in (first, second)]
    return difference, math.hypot(episode_ci95, *map(_compute_student_ci95, seed_samples))


def _compute_student_ci95(values: Sequence[float]) -> float:
    count = len(values)
    return float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1)) / math.sqrt(count) if count > 1 else 0.0
