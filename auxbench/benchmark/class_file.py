"""Parses a `--classes` file: a table with a `name` column, or one class name per line."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from auxbench.errors import AuxbenchError
from auxbench.sources.class_source import normalize_class_name
from auxbench.sources.walk import parse_split_name
from auxbench.storage.files import wrap_read_errors

MAX_FILE_BYTES = 8 << 20
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 50
NAME_HEADERS = ("name", "names", "class", "classes", "class_name", "class_names", "label", "labels", "category")
SPLIT_HEADERS = ("splits", "subset", "partition", "set", "phase")  # besides `split`
_SYNSET_PATTERN = re.compile(r"n\d{8}|.+\.n\.\d+")
_NULL_VALUES = ("na", "n/a", "#n/a", "<na>", "nan", "none", "null", "-")  # as R, pandas and spreadsheets write them

type Row = tuple[int, list[str]]  # a line number and the cells of that line


@dataclass(frozen=True)
class ClassEntry:
    """A class as the user specified it, before it is resolved in WordNet.

    Attributes:
        name: The normalized class name.
        split: The split, if specified.
        synsets: The specified senses, as wnids or as names such as `crane.n.05`.
    """

    name: str
    split: str | None = None
    synsets: tuple[str, ...] = ()


def read_class_file(path: Path) -> list[ClassEntry]:
    """Returns the distinct classes in the file at `path`, in file order.

    Raises:
        AuxbenchError: The file is unreadable, too large, empty or malformed, has conflicting rows for a class, or
            specifies a split for only some classes.
    """
    with wrap_read_errors(path, "Save it as CSV or plain text with UTF-8 encoding.", csv.Error):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise AuxbenchError(f"{path} is too large for --classes: the limit is {MAX_FILE_BYTES >> 20} MiB.")
        header, rows = _parse_table(path.read_text("utf-8-sig").splitlines(keepends=True))
    # Concatenated tables repeat the header.
    rows = [(line_number, cells) for line_number, cells in rows if _normalize_cells(cells) != header]
    rows = [(line_number, cells) for line_number, cells in rows if not _is_comment(cells)]
    columns = _resolve_columns(path, header, rows)
    entries: dict[str, tuple[int, ClassEntry]] = {}
    for line_number, cells in rows:
        location = f"{path}, line {line_number}"
        if any(cells[len(columns) :]):
            raise AuxbenchError(
                f"{location}: found {len(cells)} cells, expected {len(columns)}. A table needs a header with a `name` "
                "column, and a name that contains the delimiter must be quoted."
            )
        entry = _parse_entry(dict(zip(columns, cells, strict=False)), location)
        first_line_number, first_entry = entries.setdefault(entry.name, (line_number, entry))
        if first_entry != entry:
            raise AuxbenchError(
                f"{path} has conflicting rows for class {entry.name} on lines {first_line_number} and {line_number}. "
                "Rename or remove one."
            )
    if not entries:
        raise AuxbenchError(f"{path} contains no classes. Use a table with a `name` column, or one name per line.")
    lines_without_split = [line_number for line_number, entry in entries.values() if entry.split is None]
    if 0 < len(lines_without_split) < len(entries):
        raise AuxbenchError(
            f"{path}, line {lines_without_split[0]}: missing split. Specify a split for all classes or for none."
        )
    return [entry for _, entry in entries.values()]


def _normalize_cells(cells: list[str]) -> list[str]:
    return [normalize_class_name(cell) for cell in cells]


def _is_comment(cells: list[str]) -> bool:
    """Returns whether the row starts with `#`. A row number such as `#3` is not a comment."""
    return bool(re.match(r"#(?!\d)", cells[0]))


def _parse_table(lines: list[str]) -> tuple[list[str], list[Row]]:
    """Detects the header and the delimiter. Returns the normalized header (empty if none) and the rows below it."""
    first_index = next((index for index, line in enumerate(lines) if line.strip(DELIMITERS + " \r\n")), 0)
    candidates = [
        (index, delimiter, cells)
        for index, line in enumerate(lines[:MAX_HEADER_LINE])
        for delimiter in DELIMITERS
        for _, cells in _parse_rows([line], delimiter, 0)
        if _is_header(cells, is_first_row=index == first_index)
    ]
    if not candidates:
        delimiter = max(DELIMITERS, key="".join(lines).count)
        rows = _parse_rows(lines, delimiter, 0)
        return [], [(line_number, [cell for cell in cells if cell]) for line_number, cells in rows]

    def get_priority(candidate: tuple[int, str, list[str]]) -> tuple[bool, int, int]:
        """Prefers a header with `name`, then more non-empty cells, then an earlier line."""
        index, _, cells = candidate
        return "name" in _normalize_cells(cells), sum(map(bool, cells)), -index

    header_index, delimiter, header_cells = max(candidates, key=get_priority)
    return _normalize_cells(header_cells), _parse_rows(lines[header_index + 1 :], delimiter, header_index + 1)


def _is_header(cells: list[str], *, is_first_row: bool) -> bool:
    """Returns whether `cells` can be the header.

    A synonym of `name`, such as `label`, can also be a class name. It marks a header only in the first row, or in a row
    with several cells of which none is a split name.
    """
    columns = _normalize_cells(cells)
    if set(columns).isdisjoint(NAME_HEADERS) or columns[0].startswith("#_"):  # "# text" normalizes to "#_text"
        return False
    if is_first_row or "name" in columns:
        return True
    return sum(map(bool, cells)) > 1 and not any(map(parse_split_name, cells))


def _parse_rows(lines: list[str], delimiter: str, line_offset: int) -> list[Row]:
    """Returns the non-empty rows of `lines`, numbered from `line_offset + 1`."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(line_offset + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [(line_number, cells) for line_number, cells in rows if any(cells)]


def _resolve_columns(path: Path, header: list[str], rows: list[Row]) -> list[str]:
    """Returns `header` with the class name column renamed to `name`, and a column of split names to `split`."""
    columns = header.copy() or ["name"]
    name_header = next(candidate for candidate in NAME_HEADERS if candidate in columns)
    columns[columns.index(name_header)] = "name"
    if "split" not in columns and (split_index := _find_split_column(columns, rows)) is not None:
        columns[split_index] = "split"
    if duplicates := [column for column in ("name", "split", "wnid") if columns.count(column) > 1]:
        raise AuxbenchError(f"{path} has more than one `{duplicates[0]}` column. Remove the duplicates.")
    return columns


def _find_split_column(columns: list[str], rows: list[Row]) -> int | None:
    """Returns the index of the column that has the most split names, or else a header in `SPLIT_HEADERS`, if any.

    Its other values need not be valid: they are reported later, instead of discarding the column.
    """
    match_counts = {}
    for index, column in enumerate(columns):
        values = [cells[index] for _, cells in rows if index < len(cells) and cells[index]]
        match_count = sum(bool(parse_split_name(value)) for value in values)
        # One match in a long column is a label or a note, such as the vehicle `train`.
        has_split_names = match_count > 1 or match_count > len(values) / 5
        if column != "name" and values and (has_split_names or column in SPLIT_HEADERS):
            match_counts[index] = match_count
    return max(match_counts, key=match_counts.__getitem__, default=None)


def _parse_entry(row: dict[str, str], location: str) -> ClassEntry:
    tokens = re.findall(r"[^\s,;|]+", (row.get("wnid") or row.get("wnids", "")).lower())
    synsets = tuple(token for token in tokens if token not in _NULL_VALUES)
    if invalid_synsets := [synset for synset in synsets if not _SYNSET_PATTERN.fullmatch(synset)]:
        raise AuxbenchError(
            f"{location}: invalid wnid {invalid_synsets[0][:80]!r}. Use the form n02012849 or crane.n.05, or leave the "
            "cell empty."
        )
    if not (name := normalize_class_name(row.get("name", ""))):
        raise AuxbenchError(f"{location}: missing class name. Add a name, or remove the line.")
    split = row.get("split", "")
    if split and not parse_split_name(split):
        raise AuxbenchError(
            f"{location}: invalid split {split[:80]!r}. Use train, val or test, or remove the column for random splits."
        )
    return ClassEntry(name, parse_split_name(split), synsets)
