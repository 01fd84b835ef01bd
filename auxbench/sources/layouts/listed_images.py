"""An `images/` directory with label files: miniImageNet's CSV files, Tiny-ImageNet's `val`, and CUB."""

import csv
from collections.abc import Iterator

from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.sources.class_source import ClassSource, ListedImages, ScanOptions, join_relative_path
from auxbench.sources.splits import find_split_word
from auxbench.sources.tree import Directory, File
from auxbench.storage.files import wrap_read_errors

type LabelledPaths = Iterator[tuple[str, str]]  # (path relative to `images/`, class label)

_CSV_NAMES = ("train.csv", "val.csv", "test.csv")


def _parse_csv_labels(file: File) -> LabelledPaths:
    lines = file.read_lines()
    delimiter = max(",;\t", key="".join(lines).count)
    rows = csv.reader(lines, delimiter=delimiter)
    for cells in rows:  # skips any rows above the header
        header = [cell.strip().lower() for cell in cells]
        if {"filename", "label"} <= set(header):
            path_column, label_column = header.index("filename"), header.index("label")
            yield from ((row[path_column].strip(), row[label_column].strip()) for row in rows if any(row))


def _parse_tiny_imagenet_labels(file: File) -> LabelledPaths:
    return ((cells[0], cells[1]) for cells in map(str.split, file.read_lines()))


def _parse_cub_labels(file: File) -> LabelledPaths:
    # The list is authoritative, because one distribution has extra files in its class directories.
    for line in file.read_lines():
        _, path = line.split(maxsplit=1)
        yield path, path.partition("/")[0]


def _read_labels(directory: Directory) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Returns the label and the split of each image path, and the label files in `directory` and `directory/split`."""
    files = directory.list_files()
    split_directory = directory.find_directory("split")
    csv_candidates = files | split_directory.list_files() if split_directory else files
    parsers = [(file, _parse_csv_labels) for name, file in csv_candidates.items() if name in _CSV_NAMES]
    if "val_annotations.txt" in files:
        parsers.append((files["val_annotations.txt"], _parse_tiny_imagenet_labels))
    if {"images.txt", "classes.txt"} <= files.keys():
        parsers.append((files["images.txt"], _parse_cub_labels))
    labels: dict[str, str] = {}
    splits: dict[str, str] = {}
    headerless_files: list[File] = []
    hint = "Use the label file that was published with the data set."
    for file, parse_labels in parsers:
        with wrap_read_errors(file.location, hint, IndexError, AttributeError, csv.Error):
            file_labels = dict(parse_labels(file))
            labels.update(file_labels)
            if split := find_split_word(file.name):
                splits = dict.fromkeys(file_labels, split) | splits
            if not file_labels and len(file.read_lines()) > 1:
                headerless_files.append(file)
    if labels and headerless_files:
        raise AuxbenchError(
            f"{headerless_files[0].location} has no `filename` and `label` header. Add the header, or remove the file."
        )
    label_names = [file.name if files.get(file.name) is file else f"split/{file.name}" for file, _ in parsers]
    return labels, splits, label_names


def detect_layout(directory: Directory, relative_path: str, options: ScanOptions) -> Iterator[ClassSource]:
    """Yields each class in the label files of `directory`, which is at `relative_path`. Ignores `options`."""
    if not (image_directory := directory.find_directory("images")):
        return
    labels, splits, label_names = _read_labels(directory)
    if not labels:
        return
    image_files = image_directory.list_files() | {
        f"{name}/{file.name}": file
        for name, subdirectory in image_directory.list_directories().items()
        for file in subdirectory.list_files().values()
    }
    if missing_paths := [path for path in labels if path not in image_files]:
        # If every image has been moved to class directories, in or next to `images`, the label files are obsolete.
        if len(missing_paths) == len(labels) and (
            image_directory.list_directories() or set(labels.values()) <= directory.list_directories().keys()
        ):
            return
        raise AuxbenchError(
            f"{len(missing_paths):,} of the {len(labels):,} images listed in {directory.name} are missing from its "
            f"images directory: {format_truncated_list(missing_paths, 3)}. Download the data set again, or remove "
            "them from the label files."
        )
    files_by_label: dict[str, dict[str, File]] = {}
    for path in sorted(labels):
        files_by_label.setdefault(labels[path], {})[path] = image_files[path]
    label_paths = tuple(join_relative_path(relative_path, name) for name in label_names)
    for label, files in files_by_label.items():
        class_splits = {path: splits[path] for path in files if path in splits}
        yield ListedImages(label, join_relative_path(relative_path, "images"), files, label_paths, class_splits)
