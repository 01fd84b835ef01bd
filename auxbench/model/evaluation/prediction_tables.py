"""Reads and writes tables of per-query predictions as Parquet, CSV or JSON Lines."""

import csv
import json
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from auxbench.errors import format_truncated_list
from auxbench.storage.files import write_atomically

MAX_FILE_BYTES = 2 << 30
MAX_HEADER_LINE = 50
DELIMITERS = ",;\t|"
_FORMULA_START = r"'*[=+\-@\t\r]"  # a spreadsheet evaluates such a cell unless an apostrophe precedes it


def write_prediction_table(path: Path, table: pd.DataFrame) -> None:
    """Writes `table` to `path` atomically, in the format that its suffix names."""
    with write_atomically(path) as partial_path:
        match path.suffix.lower():
            case ".parquet":
                table.to_parquet(partial_path, index=False, compression="zstd")
            case ".jsonl":
                table.to_json(partial_path, orient="records", lines=True)
            case _:
                escaped = {
                    str(name): column.str.replace(f"^({_FORMULA_START})", r"'\1", regex=True)
                    for name, column in table.items()
                    if pd.api.types.is_string_dtype(column)
                }
                table.assign(**escaped).to_csv(partial_path, index=False)


def read_prediction_table(path: Path) -> pd.DataFrame:
    """Returns the table at `path` with one row for each query, lower-case column names and stripped text in each cell.

    A file of exported episodes with an added `predictions` field is expanded to that form.

    Raises:
        ValueError: The file is malformed or too large.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the file exceeds the size limit of {MAX_FILE_BYTES >> 30} GiB")
    match path.suffix.lower():
        case ".parquet":
            table = pq.read_table(path).to_pandas()
            table = table.reset_index() if any(table.index.names) else table
        case ".jsonl" | ".json":
            table = _read_json_lines(path)
        case _:
            table = _read_csv(path)
    if table.columns.empty:
        raise ValueError("it is empty")
    table.columns = list(map(_normalize_column_name, table.columns))
    if len(repeated := table.columns[table.columns.duplicated() & (table.columns != "")]):
        raise ValueError(f"it has more than one column `{repeated[0]}`")
    table = table.loc[:, table.columns != ""]
    if "predictions" in table and "queries" in table:
        table = _expand_episodes(table)
    table = table.astype("string").fillna("").apply(lambda column: column.str.strip())
    return pd.DataFrame(table[(table != "").any(axis=1)])


def _normalize_column_name(name: object) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def _read_json_lines(path: Path) -> pd.DataFrame:
    text = path.read_text("utf-8-sig")
    if text.lstrip().startswith("["):
        records = json.loads(text)
    else:
        records = [_parse_json_line(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("each record must be a JSON object")
    return pd.DataFrame(records, dtype=object)


def _parse_json_line(line: str, line_number: int) -> object:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {line_number} is not JSON ({error.msg})") from error


def _read_csv(path: Path) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig", newline="") as stream:
        leading_lines = list(islice(stream, MAX_HEADER_LINE))
    headers = (
        (index, delimiter)
        for index, line in enumerate(leading_lines)
        for delimiter in DELIMITERS
        if len(cells := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])) > 1
        and "episode" in map(_normalize_column_name, cells)
    )
    if not (header := next(headers, None)):
        raise ValueError("it has no header row with a column `episode`")
    rows = pd.read_csv(
        path, sep=header[1], skiprows=header[0], header=None, dtype=str, na_filter=False, skipinitialspace=True
    )
    # Concatenated files repeat the header.
    is_data = (rows != rows.iloc[0]).any(axis=1) & ~rows[0].str.startswith("#")
    table = rows[is_data].set_axis(list(rows.iloc[0]), axis=1)
    return pd.DataFrame(table.apply(lambda column: column.str.replace(f"^'({_FORMULA_START})", r"\1", regex=True)))


def _expand_episodes(episodes: pd.DataFrame) -> pd.DataFrame:
    """Converts rows of `auxbench episodes` that have `predictions`, ordered like `queries`, to one row per query."""
    rows = []
    for record in episodes.to_dict("records"):
        queries, predictions = _flatten_lists(record["queries"]), _flatten_lists(record["predictions"])
        if len(queries) != len(predictions):
            raise ValueError(
                f"episode {record.get('episode')} has {len(queries)} `queries` but {len(predictions)} `predictions`"
            )
        row = {name: value for name, value in record.items() if not pd.api.types.is_list_like(value)}
        if "support" in record and (ways := len(record["support"])):
            shots = len(_flatten_lists(record["support"])) // ways
            row |= {"ways": ways, "shots": shots, "queries_per_class": len(queries) // ways}
        rows.append(row | {"query": queries, "prediction": predictions})
    return pd.DataFrame(rows).explode(["query", "prediction"]) if rows else episodes


def _flatten_lists(value: Any) -> list[Any]:
    if not pd.api.types.is_list_like(value):
        return [value]
    return [leaf for item in value for leaf in _flatten_lists(item)]


def require_columns(table: pd.DataFrame, *names: str) -> None:
    """Raises `ValueError` unless `table` has at least one of the columns `names`."""
    if not any(name in table for name in names):
        expected = " or ".join(f"`{name}`" for name in names)
        raise ValueError(f"it has no column {expected}, only {format_truncated_list(table.columns)}")
