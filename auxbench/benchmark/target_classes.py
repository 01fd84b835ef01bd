"""The target classes of a benchmark, and their loader for the standard data sets."""

from dataclasses import dataclass

from auxbench.datasets.tables import read_class_rows
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.wordnet import load_wordnet

SPLITS = ("train", "val", "test")
EXTRA_SPLITS = ("base-val", "base-test")  # additional images of the training classes, which some sources provide


@dataclass(frozen=True)
class TargetClass(Concept):
    """A class of the benchmark, as opposed to the pool. `split` is one of `SPLITS`."""

    split: str


def sort_classes(classes: list[TargetClass]) -> list[TargetClass]:
    """Returns `classes` sorted by split, in the order of `SPLITS`, and then by name."""
    return sorted(classes, key=lambda target: (SPLITS.index(target.split), target.name))


def load_standard_classes(dataset: str) -> list[TargetClass]:
    """Returns the classes of the standard data set `dataset`, sorted by split and name."""
    return sort_classes(
        [TargetClass(row["name"], _resolve_wnids(row), False, row["split"]) for row in read_class_rows(dataset)]
    )


def _resolve_wnids(row: dict[str, str]) -> tuple[str, ...]:
    if row["name"] in load_wordnet():
        return (row["name"],)
    return tuple(sorted(row["wnids"].split() or load_wordnet().list_senses(row["name"])))
