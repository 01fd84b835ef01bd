"""Reads the images and labels of one Parquet file in the format of Hugging Face `datasets`, in bounded memory."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from auxbench.datasets.tables import read_class_rows
from auxbench.sources.archives import check_decompressed_size
from auxbench.sources.class_source import UNLABELLED
from auxbench.sources.tree import File
from auxbench.storage.files import wrap_read_errors

PARQUET_SUFFIX = ".parquet"
PARQUET_SIGNATURE = b"PAR1"
IMAGE_BATCH_SIZE = 32
READ_BUFFER_BYTES = 8 << 20
_IMAGE_HEADERS = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")
_HINT = "Download it again. If it is in a Git clone, run `git lfs pull`."


class ParquetImages:
    """An open Parquet file. Use `open_parquet` to create one.

    Attributes:
        image_column: The column of encoded images, or None if there is none.
        class_names: The names that the metadata gives to the numbers in each `ClassLabel` column.
    """

    def __init__(self, file: File, reader: pq.ParquetFile) -> None:
        self._file, self._reader, self._schema = file, reader, reader.schema_arrow
        check_decompressed_size("row index", 8 * reader.metadata.num_rows, file)
        image_columns = [field.name for field in self._schema if _is_image_field(field)]
        # A second image column is usually a segmentation mask.
        self.image_column: str | None = min(image_columns, key=lambda name: name not in _IMAGE_HEADERS, default=None)
        metadata = json.loads((self._schema.metadata or {}).get(b"huggingface", "{}"))
        self.class_names: dict[str, list[str]] = {
            column: _correct_names(list(map(str, feature["names"])))
            for column, feature in (metadata.get("info", {}).get("features") or {}).items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and column in self._schema.names
        }

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return int(self._reader.metadata.num_rows)

    def list_scalar_columns(self) -> list[str]:
        """Returns the columns of text or integers, which could hold labels."""
        return [field.name for field in self._schema if _is_label_type(field.type)]

    def read_labels(self, column: str | None, *, use_wnids: bool = False) -> Iterator[str]:
        """Yields the label in `column` of each row, or `UNLABELLED` if it has none or `column` is None.

        With `use_wnids`, ILSVRC's classes are named by wnid instead of by the metadata's ambiguous phrases.
        """
        if column is None:
            yield from (UNLABELLED for _ in range(self.row_count))
            return
        if column not in self._schema.names:
            raise ValueError(f"it lacks the column {column}, which the other files have")
        names = self.class_names.get(column)
        if use_wnids and names and names[0].startswith("tench"):
            wnids = [row["name"] for row in read_class_rows("ilsvrc")]
            names = wnids if len(wnids) == len(names) else names
        for batch in self._reader.iter_batches(columns=[column], use_threads=False):
            for value in batch[column].to_pylist():
                if value is None or value == -1:
                    yield UNLABELLED
                elif names is None:
                    yield str(value).strip()
                elif 0 <= value < len(names):
                    yield names[value]
                else:
                    raise ValueError(f"the column {column} has the label {value}, but only {len(names):,} class names")

    def count_labels(self, column: str | None, *, use_wnids: bool = False) -> Counter[str]:
        """Counts the rows of each label that `read_labels` yields, without reading any image."""
        return Counter(self.read_labels(column, use_wnids=use_wnids))

    def iterate_images(self, rows: Collection[int]) -> Iterator[tuple[int, str, bytes]]:
        """Yields the index, file name and bytes of each of `rows`, and reads only the row groups that contain one.

        The file name or the bytes are empty if the row has none.
        """
        first_row, total_bytes = 0, 0
        for group_index in range(self._reader.num_row_groups):
            group = self._reader.metadata.row_group(group_index)
            group_rows = range(first_row, first_row := first_row + group.num_rows)
            if not any(row in rows for row in group_rows):
                continue
            check_decompressed_size(f"row group {group_index}", group.total_byte_size, self._file)
            batches = self._reader.iter_batches(IMAGE_BATCH_SIZE, [group_index], [self.image_column], use_threads=False)
            for row, cell in zip(group_rows, (cell for batch in batches for cell in batch[0]), strict=True):
                if row in rows:
                    name, data = _parse_image_cell(cell.as_py())
                    total_bytes += len(data)  # dictionary encoding can repeat one value any number of times
                    check_decompressed_size(str(self.image_column), total_bytes, self._file)
                    yield row, name, data


@contextmanager
def open_parquet(file: File) -> Iterator[ParquetImages]:
    """Opens `file`, and converts the errors of reading it in the block to an AuxbenchError that names it."""
    with wrap_read_errors(file.location, _HINT, pa.ArrowException, AttributeError), file.open_unbuffered() as stream:
        yield ParquetImages(file, pq.ParquetFile(stream, buffer_size=READ_BUFFER_BYTES, pre_buffer=False))


def make_row_name(row: int, file_name: str) -> str:
    """Returns the name of the image in `row`. The published session lists of CIFAR-100 refer to such row numbers."""
    return f"{row:06d}/{file_name}" if file_name else f"{row:06d}"


def _is_image_field(field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return sorted(field.type.names) == ["bytes", "path"] and field.name != "audio"
    return field.name in _IMAGE_HEADERS and field.type in (pa.binary(), pa.large_binary())


def _is_label_type(data_type: pa.DataType) -> bool:
    value_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    return bool(pa.types.is_integer(value_type) or value_type in (pa.string(), pa.large_string()))


def _parse_image_cell(cell: Any) -> tuple[str, bytes]:
    if not isinstance(cell, dict):
        return "", cell or b""
    name = re.split(r"[/\\]", cell["path"] or "")[-1]
    # The hub's ImageNet appends the wnid to each name, but the published file lists use the original names.
    return re.sub(r"(?<=\d)_n\d{8}(?=\.\w+$)", "", name), cell["bytes"] or b""


def _correct_names(names: list[str]) -> list[str]:
    """Corrects the hub's CIFAR-100, whose metadata misspells `crab`."""
    return [*names[:26], "crab", *names[27:]] if names[25:28] == ["couch", "cra", "crocodile"] else names
