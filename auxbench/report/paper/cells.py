"""The statistics of one row in one column."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from auxbench.model.evaluation.records import ResultRecord
from auxbench.numerics.intervals import compute_mean_and_ci95
from auxbench.report.pairing import average_seeds, compute_paired_difference, read_paired_result


@dataclass(frozen=True)
class Cell:
    """The results of one configuration on one set of episodes.

    Attributes:
        accuracy: The mean across training seeds and episodes, in percent.
        sd: The sample standard deviation across training seeds. None for a single seed.
        ci95: The half-width of the 95% confidence interval across episodes, after averaging the seeds.
        seeds: The training seeds, in ascending order.
        files: The result file of each seed.
        is_best: Whether the accuracy is the highest of its column or ties with it. False if the column has one cell.
    """

    accuracy: float
    sd: float | None
    ci95: float
    seeds: list[int]
    files: list[str]
    is_best: bool = False


def build_column[K](records_by_row: dict[K, list[ResultRecord]], results_directory: Path) -> dict[K, Cell]:
    """Returns the cell of each row of one column, from the files of `records_by_row` in `results_directory`.

    Raises:
        AuxbenchError: A file has no accuracy for some episode.
    """
    cells, accuracies = {}, {}
    for row, records in records_by_row.items():
        files = dict(sorted((record.training.seed, record.file) for record in records))
        accuracies[row] = {
            seed: np.array(read_paired_result(results_directory / file).sample_accuracies)
            for seed, file in files.items()
        }
        accuracy, ci95 = compute_mean_and_ci95(average_seeds(accuracies[row]))
        seed_means = [values.mean() for values in accuracies[row].values()]
        sd = round(float(np.std(seed_means, ddof=1)), 4) if len(files) > 1 else None
        cells[row] = Cell(accuracy, sd, ci95, list(files), list(files.values()))
    if len(cells) > 1:
        best_row = max(cells, key=lambda row: cells[row].accuracy)
        for row, cell in cells.items():
            difference, ci95 = compute_paired_difference(accuracies[best_row], accuracies[row])
            cells[row] = replace(cell, is_best=difference <= ci95)
    return cells
