"""Selects the column of a table that names each image's class."""

from collections.abc import Collection, Mapping

from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.sources.class_source import ScanOptions, fold_class_name, normalize_class_name

LABEL_HEADERS = frozenset(
    {"label", "labels", "label_name", "class", "classes", "class_name", "classname", "category", "target", "wnid"}
)


class AmbiguousLabelError(AuxbenchError):
    """Reports that several columns could name the classes."""


def select_label_column(
    location: object,
    labels_by_column: Mapping[str, Collection[str]],
    options: ScanOptions,
    *,
    are_all_labels: bool = False,
) -> str:
    """Returns the column that the user named, or that names the benchmark's classes, or that is the only candidate.

    Args:
        location: The table, for error messages.
        labels_by_column: The distinct values of each column that could hold labels. It must not be empty.
        options: The options of the scan.
        are_all_labels: Whether every column is known to hold labels, so that its header is no reason to prefer it.

    Raises:
        AuxbenchError: The named column does not exist, several columns fit, or the labels are only numbers.
    """
    if options.label_column is not None:
        requested_name = fold_class_name(options.label_column)
        columns = [column for column in labels_by_column if fold_class_name(column) == requested_name]
        if not columns:
            raise AuxbenchError(
                f"{location} has no label column {options.label_column!r}. "
                f"Choose from: {format_truncated_list(labels_by_column)}."
            )
    else:
        columns = (
            _list_benchmark_columns(labels_by_column, options.class_names)
            or [column for column in labels_by_column if are_all_labels or fold_class_name(column) in LABEL_HEADERS]
            or list(labels_by_column)
        )
        columns = [column for column in columns if not _are_numbers(labels_by_column[column])] or columns
    if len(columns) > 1:
        raise AmbiguousLabelError(
            f"{location} has several columns that could be the label: {format_truncated_list(columns)}. Append the "
            f"column to the path of the source, as in PATH#{columns[0]}."
        )
    if not options.is_classifier and _are_numbers(labels_by_column[columns[0]]):
        raise AuxbenchError(
            f"{location} does not name its classes: the column {columns[0]} has only numbers, and pruning requires "
            "class names. Add a column of names, and select it with PATH#COLUMN."
        )
    return columns[0]


def _list_benchmark_columns(labels_by_column: Mapping[str, Collection[str]], class_names: Collection[str]) -> list[str]:
    """Returns the columns that contain the most of `class_names`, or an empty list if none contains any."""
    if not class_names or len(labels_by_column) == 1:
        return []
    match_counts = {
        column: len(set(map(normalize_class_name, labels)).intersection(class_names))
        for column, labels in labels_by_column.items()
    }
    max_count = max(match_counts.values())
    return [column for column, count in match_counts.items() if count == max_count > 0]


def _are_numbers(labels: Collection[str]) -> bool:
    return bool(labels) and all(label.removeprefix("-").replace(".", "", 1).isdecimal() for label in labels)
