"""A Hugging Face data set: Parquet files with a column of encoded images, and a label column.

The rows of a class are usually spread over all row groups. Counting reads only the label column, and extraction copies
the required classes to one temporary file each in a single pass.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import override

from auxbench.runtime.progress import Progress
from auxbench.sources.class_source import (
    UNLABELLED,
    ClassSource,
    ScanOptions,
    SequentialArchive,
    join_relative_path,
    normalize_class_name,
)
from auxbench.sources.label_columns import LABEL_HEADERS, select_label_column
from auxbench.sources.parquet_files import PARQUET_SUFFIX, make_row_name, open_parquet
from auxbench.sources.spool import SpooledClass, append_image
from auxbench.sources.tree import Directory, File
from auxbench.storage.remote_path import map_concurrently

_SHARD_NAME = re.compile(r"([^\W\d]\w*)(?:-\d+-of-\d+.*|-\d+)?\.parquet", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ParquetSplit(SequentialArchive):
    """The `files` of one split. An image is named `<split_path>/<row of the split>/<file name, if any>`.

    Attributes:
        split_path: The directory of the files, joined to the name of the split if the file names have one.
        file_paths: The path of each file, relative to the source root.
        label_column: The column that names the classes, or None if the rows have no label.
        use_wnids: Whether ILSVRC's classes are named by wnid.
    """

    split_path: str
    file_paths: tuple[str, ...]
    label_column: str | None
    use_wnids: bool

    is_data_set = True

    @override
    def count_images(self, scratch_directory: Path) -> Counter[str]:
        return sum(map_concurrently(self._count_labels, self.files), Counter())

    @override
    def extract_classes(
        self, class_names: Collection[str] | None, scratch_directory: Path
    ) -> Iterator[list[ClassSource]]:
        spool_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
        spool_paths: dict[str, Path] = {}
        first_row = 0
        with Progress(f"Reading {self.split_path or 'Parquet'}", len(self.files), "files") as progress:
            for file in self.files:
                with open_parquet(file) as table:
                    labels = list(table.read_labels(self.label_column, use_wnids=self.use_wnids))
                    required_labels = set(filter(partial(_is_required, class_names), set(labels)))
                    rows = {row for row, label in enumerate(labels) if label in required_labels}
                    for row, file_name, data in table.iterate_images(rows):
                        if labels[row] not in spool_paths:
                            spool_paths[labels[row]] = spool_directory / str(len(spool_paths))
                        append_image(spool_paths[labels[row]], make_row_name(first_row + row, file_name), data)
                first_row += len(labels)
                progress.advance()
        sources_by_name: dict[str, list[ClassSource]] = {}
        for label, spool_path in sorted(spool_paths.items()):
            source = SpooledClass(label, self.split_path, spool_path)
            sources_by_name.setdefault(normalize_class_name(label), []).append(source)
        yield from sources_by_name.values()

    @override
    def get_change_key(self) -> object:
        return [super().get_change_key(), self.label_column, self.use_wnids]

    @override
    def list_used_paths(self) -> Collection[str]:
        return self.file_paths

    def _count_labels(self, file: File) -> Counter[str]:
        with open_parquet(file) as table:
            return table.count_labels(self.label_column, use_wnids=self.use_wnids)


def _is_required(class_names: Collection[str] | None, label: str) -> bool:
    return label != UNLABELLED and (class_names is None or normalize_class_name(label) in class_names)


def _read_label_candidates(file: File, options: ScanOptions) -> dict[str, Collection[str]] | None:
    """Returns the labels in each column of `file` that could be the label column, or None if it has no images."""
    with open_parquet(file) as table:
        if not table.image_column:
            return None
        columns = table.list_scalar_columns()
        # A column whose metadata has no class names must be read, so it is a candidate only if it has to be.
        if options.label_column is None:
            columns = list(table.class_names) or [name for name in columns if name.lower() in LABEL_HEADERS] or columns
        return {
            column: table.class_names.get(column) or table.count_labels(column).keys() - {UNLABELLED}
            for column in columns
        }


def detect_layout(directory: Directory, relative_path: str, options: ScanOptions) -> Iterator[SequentialArchive]:
    """Yields each split of the Parquet files in `directory`, which is at `relative_path`.

    `options` determine the label column, if there are several.
    """
    files_by_split: dict[str, dict[str, File]] = {}
    for name, file in directory.list_files().items():
        if name.lower().endswith(PARQUET_SUFFIX):
            match = _SHARD_NAME.fullmatch(name)
            files_by_split.setdefault(match[1] if match else "", {})[name] = file
    if not files_by_split or directory.has_class_directories():
        return
    first_files = {split: next(iter(files.values())) for split, files in files_by_split.items()}
    candidates_by_split = {
        split: candidates
        for split, file in first_files.items()
        if (candidates := _read_label_candidates(file, options)) is not None
    }
    labels_by_column: dict[str, set[str]] = {}
    for candidates in candidates_by_split.values():
        for column, labels in candidates.items():
            labels_by_column.setdefault(column, set()).update(labels)
    label_column = None
    if labels_by_column:
        location = first_files[next(iter(candidates_by_split))].location
        label_column = select_label_column(location, labels_by_column, options, are_all_labels=True)
    for split, candidates in candidates_by_split.items():
        files, split_path = files_by_split[split], join_relative_path(relative_path, split).rstrip("/")
        yield ParquetSplit(
            join_relative_path(split_path, next(iter(files))),  # the split is read from the parents of this path
            tuple(files.values()),
            split_path=split_path,
            file_paths=tuple(join_relative_path(relative_path, name) for name in files),
            label_column=label_column if label_column in candidates else None,
            use_wnids=not options.is_classifier,
        )
