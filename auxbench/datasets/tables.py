"""Readers for the packaged tables of the standard data sets. README.md in this directory credits their sources."""

import csv
from functools import cache
from pathlib import Path

import pyarrow.parquet as pq

from auxbench.datasets.specs import get_dataset_spec

TABLE_DIRECTORY = Path(__file__).parent


def _read_csv(stem: str) -> list[dict[str, str]]:
    with (TABLE_DIRECTORY / f"{stem}.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def read_class_rows(dataset: str) -> list[dict[str, str]]:
    """Returns the rows of the class table of the standard data set `dataset`, one per class."""
    return _read_csv(dataset)


@cache
def read_release_counts(release: str) -> dict[str, int]:
    """Returns the image count of each wnid in the ImageNet-22k `release`."""
    table = pq.ParquetFile(TABLE_DIRECTORY / "releases.parquet").read().to_pydict()
    return {wnid: count for wnid, count in zip(table["wnid"], table[release], strict=True) if count}


def read_mini_ranks() -> dict[str, list[int]]:
    """Returns, by miniImageNet wnid, the 1-based ranks of its images among the class's ILSVRC-2012 training files."""
    table = pq.ParquetFile(TABLE_DIRECTORY / "mini_ranks.parquet").read().to_pydict()
    return dict(zip(table["wnid"], table["ranks"], strict=True))


def read_image_lists(dataset: str, part: str) -> dict[str, list[str]]:
    """Returns, by class name, the file stems in the published list `part` ("val", "test" or "shots") of `dataset`."""
    table = pq.read_table(
        TABLE_DIRECTORY / "image_lists.parquet", filters=[("dataset", "=", dataset), ("part", "=", part)]
    )
    return dict(zip(table["name"].to_pylist(), table["images"].to_pylist(), strict=True))


def read_class_sessions(dataset: str) -> dict[str, int]:
    """Returns the incremental session of each class of `dataset`, or an empty dict if it has no sessions."""
    if not get_dataset_spec(dataset).has_sessions:
        return {}
    return {row["name"]: int(row["session"]) for row in read_class_rows(dataset)}


@cache
def read_published_accuracies() -> dict[tuple[str, str, int, int], float]:
    """Returns the published 5-way accuracies, keyed by (dataset, method, level, shots)."""
    return {
        (row["dataset"], row["method"], int(row["level"]), int(row["shots"])): float(row["accuracy"])
        for row in _read_csv("published")
    }
