"""Downloads NumberBatch text files, and caches each as a memory-mapped Arrow file."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import Progress
from auxbench.storage.download import download_file
from auxbench.storage.files import (
    FORMAT_VERSION,
    compute_fingerprint,
    compute_sha256,
    get_cache_directory,
    get_stat_signature,
    wrap_read_errors,
    write_atomically,
)

OFFICIAL_NAME = "numberbatch-en-19.08.txt.gz"
OFFICIAL_URL = f"https://conceptnet.s3.amazonaws.com/downloads/2019/numberbatch/{OFFICIAL_NAME}"
OFFICIAL_CHECKSUM = "sha256:90e57611eb71077ada9fd0b011fd0206de8ec13d035aced40b81b1a4d549c6a2"
MAX_LINE_LENGTH = 1 << 16
_FORMAT_HINT = f"--vectors must be a NumberBatch text file, such as {OFFICIAL_NAME}, with a term and a vector per line."

type Vector = NDArray[np.float64]
type _Batch = tuple[pa.Array, NDArray[np.float32]]  # terms, and their vectors of shape [term, dimension]


def download_official_vectors() -> Path:
    """Downloads the English NumberBatch file unless it is cached, and returns its path."""
    try:
        return download_file(OFFICIAL_URL, get_cache_directory() / OFFICIAL_NAME, OFFICIAL_CHECKSUM)
    except AuxbenchError as error:
        raise AuxbenchError(
            f"{error} Rerun the command to resume, or download {OFFICIAL_NAME} (325 MB) manually and pass it as "
            "--vectors FILE. `--similarity wordnet` needs no download, but ranks the classes differently."
        ) from error


class VectorFile:
    """The word vectors of the NumberBatch text file at `path`, which is converted to Arrow on first use.

    Attributes:
        path: The text file.
        checksum: The SHA-256 checksum of the text file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_read_errors(path, _FORMAT_HINT):
            cache_key = compute_fingerprint(FORMAT_VERSION, str(path.resolve()), get_stat_signature(path))
        arrow_path = get_cache_directory() / "vectors" / f"{cache_key}.arrow"
        if not arrow_path.exists():
            _convert_to_arrow(path, arrow_path)
        with wrap_read_errors(arrow_path, "Delete this cache file to have it regenerated."):
            self._table = pa.ipc.open_file(pa.memory_map(str(arrow_path))).read_all()
        self.checksum: str = self._table.schema.metadata[b"sha256"].decode()

    def get_unit_vectors(self, terms: Iterable[str]) -> dict[str, Vector]:
        """Returns the L2-normalized vector of each of `terms` that has a nonzero vector in the file."""
        matches = self._table.filter(pc.is_in(self._table["term"], pa.array(list(terms), pa.string())))
        dimension = matches.schema.field("vector").type.list_size
        vectors = pc.list_flatten(matches["vector"]).to_numpy().reshape(-1, dimension).astype(np.float64)
        norms = np.linalg.norm(vectors, axis=1)
        matched_terms = matches["term"].to_pylist()
        return {
            term: vector / norm for term, vector, norm in zip(matched_terms, vectors, norms, strict=True) if norm > 0
        }


def _convert_to_arrow(text_path: Path, arrow_path: Path) -> None:
    with wrap_read_errors(text_path, _FORMAT_HINT):
        expected_count, dimension, batches = _parse_text_file(text_path)
    schema = pa.schema(
        {"term": pa.string(), "vector": pa.list_(pa.float32(), dimension)}, {"sha256": compute_sha256(text_path)}
    )
    term_count = 0
    with (
        write_atomically(arrow_path) as temporary_path,
        pa.ipc.new_file(str(temporary_path), schema) as writer,
        Progress("Caching word vectors", expected_count or 0, "terms") as progress,
    ):
        for terms, values in batches:
            vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), dimension)
            terms = pc.replace_substring_regex(terms, "^/c/en/", "")
            is_english = pc.invert(pc.starts_with(terms, "/c/"))
            writer.write_batch(pa.record_batch([terms, vectors], schema=schema).filter(is_english))
            term_count += len(terms)
            progress.advance(len(terms))
        if expected_count is not None and term_count != expected_count:
            raise AuxbenchError(
                f"{text_path} has {term_count:,} terms, but its header declares {expected_count:,}. "
                "Download it again if it is truncated, or correct the header."
            )


def _parse_text_file(path: Path) -> tuple[int | None, int, Iterator[_Batch]]:
    """Returns the term count in the header (None without a header), the vector dimension, and the row batches."""
    with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig") as stream:
        lines = iter(lambda: stream.readline(MAX_LINE_LENGTH), "")
        rows = ((index, line.rstrip("\n")) for index, line in enumerate(lines) if line.strip())
        first_row_index, first_line = next(rows, (0, ""))
        has_header = [word.isdecimal() for word in first_line.split()] == [True, True]
        first_row_index, first_row = next(rows, (0, "")) if has_header else (first_row_index, first_line)
    dimension = len(first_row.split()) - 1
    if dimension < 1:
        raise ValueError("the first row is not a term followed by space-separated numbers")
    column_types = {"0": pa.string()} | {str(column + 1): pa.float32() for column in range(dimension)}
    # Lines that end in a space have more columns than `column_types`.
    column_names = [str(column) for column in range(first_row.count(" ") + 1)]

    def iterate_batches() -> Iterator[_Batch]:
        with wrap_read_errors(path, _FORMAT_HINT):
            for batch in pyarrow.csv.open_csv(
                path,
                pyarrow.csv.ReadOptions(column_names=column_names, skip_rows=first_row_index, block_size=1 << 23),
                pyarrow.csv.ParseOptions(
                    delimiter=" ",
                    quote_char=False,
                    invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=column_types, include_columns=list(column_types), null_values=[]
                ),
            ):
                if len(batch):
                    yield batch["0"], batch.drop_columns("0").to_tensor().to_numpy()

    expected_count = int(first_line.split()[0]) if has_header else None
    return expected_count, dimension, iterate_batches()
