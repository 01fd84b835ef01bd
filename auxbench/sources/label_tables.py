"""Reads tables of file names and labels that lie beside the images: CSV, TSV, JSON Lines or plain text."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from auxbench.errors import AuxbenchError
from auxbench.sources.class_source import (
    ClassSource,
    ImageContent,
    ListedImages,
    ScanOptions,
    fold_class_name,
    join_relative_path,
)
from auxbench.sources.label_columns import LABEL_HEADERS, select_label_column
from auxbench.sources.splits import find_split_word
from auxbench.sources.tree import Directory, File, has_image_below, has_image_suffix
from auxbench.sources.walk import MAX_SCAN_DEPTH, parse_split_name
from auxbench.storage.files import wrap_read_errors

MAX_TABLE_BYTES = 128 << 20
SAMPLE_ROW_COUNT = 100  # the rows from which the delimiter, the header and the file column are detected
DELIMITERS = ",;\t|"
_TABLE_NAME = re.compile(r"(?!.*submission)(.*\.(csv|tsv|jsonl)|.*(label|train|val|test).*\.txt)", re.IGNORECASE)
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "data_set", "dataset")
_NULL_LABELS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", "-1")

type Row = tuple[int, list[str]]  # a line number and the cells of that line
type Match = tuple[str, File]  # a file, and its path relative to the table's directory


def _fold_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@dataclass(frozen=True)
class _FileFinder:
    """Finds the files that a table names in `directory`, which is at `path` relative to the table."""

    directory: Directory
    path: str

    def find_file(self, cell: str) -> Match | None:
        """Resolves the path in `cell`, less any leading directories that are not here, as in an absolute path."""
        *parents, name = re.split(r"[/\\]+", cell)
        finder = self
        for parent in parents:
            if subdirectory := finder.subdirectories.get(parent):
                finder = subdirectory
            elif finder is not self:
                return None
        file = finder._files.get(name) or finder._files.get(_fold_file_name(name))
        return (join_relative_path(finder.path, file.name), file) if file else None

    @cached_property
    def subdirectories(self) -> dict[str, _FileFinder]:
        return {
            name: _FileFinder(directory, join_relative_path(self.path, name))
            for name, directory in self.directory.list_directories().items()
        }

    @cached_property
    def _files(self) -> dict[str, File]:
        """The files by name, by folded name, and by folded name without the image suffix."""
        files = self.directory.list_files()
        folded = {_fold_file_name(name): file for name, file in files.items()}
        return (
            {name.rpartition(".")[0]: file for name, file in folded.items() if has_image_suffix(name)} | folded | files
        )


def _parse_rows(table: File) -> list[Row]:
    """Returns the rows of `table` that are not empty or comments. The keys of JSON Lines become a header row."""
    with wrap_read_errors(table.location, "Save it as CSV with UTF-8 encoding.", csv.Error, RecursionError):
        if table.size > MAX_TABLE_BYTES:
            raise AuxbenchError(f"{table.location} is over the limit of {MAX_TABLE_BYTES >> 20} MiB. Split the table.")
        lines = table.read().decode("utf-8-sig").splitlines(keepends=True)
        if table.name.lower().endswith(".jsonl"):
            records = [(number, dict(json.loads(line))) for number, line in enumerate(lines, 1) if line.strip()]
            keys = list(dict.fromkeys(key for _, record in records[:SAMPLE_ROW_COUNT] for key in record))
            return [(0, keys)] + [
                (number, ["" if record.get(key) is None else str(record[key]) for key in keys])
                for number, record in records
            ]
        line_counts = {mark: sum(mark in line for line in lines[:SAMPLE_ROW_COUNT]) for mark in DELIMITERS[::-1]}
        delimiter = max(line_counts, key=line_counts.__getitem__) if any(line_counts.values()) else " "
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(number, cells) for number, cells in rows if any(cells) and not cells[0].startswith("# ")]


def _get_cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _find_file_column(table: File, rows: list[Row], root: _FileFinder) -> tuple[int, list[_FileFinder]] | None:
    """Returns the index of the column that names the most images, and the directories that those images are in."""
    # `train/1.png` and `test/1.png` may both exist, so the directory that the table is named after comes first.
    table_name = table.name.lower()
    subdirectories = sorted(
        root.subdirectories.values(),
        key=lambda finder: (re.split(r"[\W_]", finder.path.lower())[0] not in table_name, "train" not in finder.path),
    )
    best_score, best_column = (0, 0), None
    for index in range(max(len(cells) for _, cells in rows[:SAMPLE_ROW_COUNT])):
        values = {_get_cell(cells, index) for _, cells in rows[:SAMPLE_ROW_COUNT]}
        found_values: set[str] = set()
        finders = []
        for finder in (root, *subdirectories):
            matches = {value for value in values if (match := finder.find_file(value)) and match[1].is_image()}
            if found_values.isdisjoint(matches):
                found_values |= matches
                finders.append(finder)
        # A column of row numbers or numeric labels can match files such as `1.png` too, but only without the suffix.
        if (score := (sum(map(has_image_suffix, found_values)), len(found_values))) > best_score:
            best_score, best_column = score, (index, finders)
    return best_column


@dataclass(frozen=True)
class _Table:
    """The `rows` of `file` below its `header`. The column `file_index` names files in the directories of `finders`."""

    file: File
    header: list[str]
    rows: list[Row]
    file_index: int
    finders: list[_FileFinder]

    def find_file(self, cells: list[str]) -> Match | None:
        """Returns the file that the row `cells` names, or None if it does not exist."""
        cell = _get_cell(cells, self.file_index)
        return next(filter(None, (finder.find_file(cell) for finder in self.finders)), None)

    def is_image_row(self, cells: list[str]) -> bool:
        """Returns whether the row `cells` names an image, which may be missing."""
        return has_image_suffix(_get_cell(cells, self.file_index)) or self.find_file(cells) is not None

    @cached_property
    def column_indices(self) -> dict[str, int]:
        """The index of each column but that of the files, by folded header, or by number if it has no unique header."""
        indices: dict[str, int] = {}
        for index in range(max(len(self.header), *(len(cells) for _, cells in self.rows[:SAMPLE_ROW_COUNT]))):
            name = fold_class_name(_get_cell(self.header, index))
            if index != self.file_index:
                indices[name if name and name not in indices else str(index + 1)] = index
        return indices

    def iterate_labels(self, column: str) -> Iterator[tuple[int, list[str], str]]:
        """Yields the line number, cells and label of each row that has a value in `column`, if there is one."""
        if column in self.column_indices:
            for line_number, cells in self.rows:
                if (label := _get_cell(cells, self.column_indices[column])).lower() not in _NULL_LABELS:
                    yield line_number, cells, label

    def get_split(self, line_number: int, cells: list[str]) -> str | None:
        """Returns the split of the row `cells`, from a split column or else from the table's name, or None.

        Raises:
            AuxbenchError: The column `split` has an unknown value, which might be meant to hold the image out.
        """
        value = _get_cell(cells, self.column_indices["split"]) if "split" in self.column_indices else ""
        if value.lower() not in _NULL_LABELS and not find_split_word(value):
            raise AuxbenchError(
                f"{self.file.location}, line {line_number}: the split {value!r} is unknown. Use train, val or test, "
                "or rename the column."
            )
        indices = (self.column_indices[header] for header in _SPLIT_HEADERS if header in self.column_indices)
        names = (*(_get_cell(cells, index) for index in indices), self.file.name)
        return next(filter(None, map(find_split_word, names)), None)


def _read_table(file: File, root: _FileFinder) -> _Table | None:
    """Parses `file`, or returns None if it names no image in or below `root`."""
    if not (rows := _parse_rows(file)) or not (file_column := _find_file_column(file, rows, root)):
        return None
    table = _Table(file, [], rows, *file_column)
    first_image_index = next(index for index, (_, cells) in enumerate(rows) if table.is_image_row(cells))
    header_index = _find_header([cells for _, cells in rows[:first_image_index]])
    header = [] if header_index is None else rows[header_index][1]
    has_suffixes = has_image_suffix(_get_cell(rows[first_image_index][1], table.file_index))
    # This drops repeated headers, totals and notes. Without suffixes, a note cannot be told from a missing file.
    image_rows = [
        (line_number, cells)
        for line_number, cells in rows[0 if header_index is None else header_index + 1 :]
        if table.is_image_row(cells) or not (has_suffixes or cells == header)
    ]
    return replace(table, header=header, rows=image_rows)


def _find_header(leading_rows: list[list[str]]) -> int | None:
    """Returns the index of the widest row, preferring one with a usual label header, and then the first."""

    def get_priority(index: int) -> tuple[int, bool, int]:
        cells = leading_rows[index]
        return sum(map(bool, cells)), not LABEL_HEADERS.isdisjoint(map(fold_class_name, cells)), -index

    return max(range(len(leading_rows)), key=get_priority, default=None)


def _find_label_column(tables: list[_Table], options: ScanOptions) -> str | None:
    """Returns the label column of `tables`, which that of a test split may lack, or None if they have no labels."""
    labels_by_column = {
        column: {label for table in tables for _, _, label in table.iterate_labels(column)}
        for column in dict.fromkeys(column for table in tables for column in table.column_indices)
    }
    # An empty `label` column remains a candidate, so that an unrelated column does not replace it.
    candidates = {
        column: labels
        for column, labels in labels_by_column.items()
        if column in LABEL_HEADERS or not all(map(parse_split_name, labels))
    }
    return select_label_column(tables[0].file.location, candidates, options) if candidates else None


def _select_splits(splits: dict[str, str], paths: Iterable[str]) -> dict[str, str]:
    return {path: splits[path] for path in paths if path in splits}


def read_label_tables(directory: Directory, relative_path: str, options: ScanOptions) -> list[ClassSource]:
    """Returns the classes that the tables in `directory`, which is at `relative_path`, assign its images to.

    A table may name files in `directory` or below it, with or without the first directory and the suffix. `options`
    determine the label column, if there are several.

    Raises:
        AuxbenchError: A table is unreadable, its label column is ambiguous, or an image has two labels.
    """
    files = [file for name, file in directory.list_files().items() if _TABLE_NAME.fullmatch(name)]
    if not (files and has_image_below(directory)):
        return []
    root = _FileFinder(directory, "")
    tables = [table for file in files if (table := _read_table(file, root))]
    return _group_by_label(tables, relative_path, options)


def read_label_table(file: File, root: Directory, options: ScanOptions) -> list[ClassSource]:
    """Returns the classes that the table `file`, which may be anywhere, assigns the images under `root` to.

    Raises:
        AuxbenchError: The table names no image under `root` or has no labels, or as for `read_label_tables`.
    """
    directory, relative_path = root, ""
    while not (table := _read_table(file, _FileFinder(directory, ""))):
        if len(subdirectories := directory.list_directories()) != 1 or relative_path.count("/") > MAX_SCAN_DEPTH:
            raise AuxbenchError(
                f"No column of {file.location} names an image in {root.name}. Pass the directory or archive that "
                "contains the images, and a table with a column of their file names."
            )
        [(name, directory)] = subdirectories.items()  # an archive usually wraps its content in one directory
        relative_path = join_relative_path(relative_path, name)
    if not (sources := _group_by_label([table], relative_path, options)):
        raise AuxbenchError(f"{file.location} has no labels. Add a column called `label`, with each image's class.")
    return sources


def _group_by_label(tables: list[_Table], relative_path: str, options: ScanOptions) -> list[ClassSource]:
    """Returns a source for each label in `tables`, whose file names are relative to `relative_path`."""
    if (column := _find_label_column(tables, options)) is None:
        return []
    first_rows: dict[str, tuple[str, str, int]] = {}
    images_by_label: dict[str, dict[str, ImageContent]] = {}
    splits: dict[str, str] = {}
    for table in tables:
        for line_number, cells, label in table.iterate_labels(column):
            # A missing file gets empty content, so that it counts as an unreadable image.
            path, content = table.find_file(cells) or (_get_cell(cells, table.file_index), b"")
            first_label, first_table, first_line = first_rows.setdefault(path, (label, table.file.name, line_number))
            if first_label != label and fold_class_name(first_label) != fold_class_name(label):
                raise AuxbenchError(
                    f"{table.file.location}, line {line_number}: {path} has the label {label!r}, but {first_table}, "
                    f"line {first_line} gives it {first_label!r}. An image must have one label; remove one of the rows."
                )
            images_by_label.setdefault(first_label, {})[path] = content
            if options.is_classifier and (split := table.get_split(line_number, cells)) and splits.get(path) != "train":
                splits[path] = split
    table_paths = tuple(join_relative_path(relative_path, table.file.name) for table in tables)
    return [
        ListedImages(label, relative_path, dict(sorted(images.items())), table_paths, _select_splits(splits, images))
        for label, images in sorted(images_by_label.items())
    ]
