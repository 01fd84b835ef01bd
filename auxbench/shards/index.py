"""Merges per-shard metadata into the index, the tables of skipped and near-duplicate images, and `_info.json`.

`_info.json` is written last, and deleted before any shard changes. If it exists, it describes complete shards.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from auxbench.benchmark.manifests import build_table
from auxbench.errors import AuxbenchError
from auxbench.shards.jobs import POOL_SPLIT, ShardJob, list_readable_sources, make_sample_key
from auxbench.shards.skipped import SKIPPED_FILE, SkippedImageStats, SkippedRow, read_unused_rows
from auxbench.shards.target_duplicates import DuplicatePair
from auxbench.storage.files import (
    FORMAT_VERSION,
    compute_fingerprint,
    compute_sha256,
    read_json,
    write_atomically,
    write_json,
)

INFO_FILE, INDEX_FILE, DUPLICATES_FILE = "_info.json", "index.parquet", "copies.parquet"
ROWS_PER_GROUP = 100_000

_SCHEMA_METADATA = {"format_version": str(FORMAT_VERSION)}
_IMAGE_COLUMNS = dict.fromkeys(("split", "name", "source"), pa.string())
_ORIGINAL_COLUMNS = {f"original_{column}": data_type for column, data_type in _IMAGE_COLUMNS.items()}
_LOCATION_COLUMNS = {
    "shard": pa.string(),
    "key": pa.string(),
    "offset": pa.int64(),
    "length": pa.int32(),
    "crc32": pa.uint32(),
}
_INDEX_SCHEMA = pa.schema(_IMAGE_COLUMNS | _LOCATION_COLUMNS, _SCHEMA_METADATA)
_DUPLICATES_SCHEMA = pa.schema(
    _IMAGE_COLUMNS | _ORIGINAL_COLUMNS | {"similarity": pa.float64(), "kept": pa.bool_()}, _SCHEMA_METADATA
)


def is_index_current(
    directory: Path, jobs: Sequence[ShardJob], metadata: dict[str, Any], unused_rows: list[SkippedRow]
) -> bool:
    """Returns whether the index in `directory` is intact, and has exactly `jobs`, `metadata` and `unused_rows`."""
    with suppress(AuxbenchError, OSError, KeyError):
        info = read_json(directory / INFO_FILE)
        file_names = [file_name for split in info["splits"].values() for file_name in split["filenames"]]
        return (
            metadata.items() <= info.items()
            and file_names == [f"{job.stem}.tar" for job in jobs]
            and info["tables"] == _describe_tables(directory)
            and read_unused_rows(directory) == unused_rows
        )
    return False


def write_index(
    directory: Path,
    jobs: Sequence[ShardJob],
    metadata: dict[str, Any],
    max_skipped: float,
    target_pairs: Sequence[DuplicatePair],
    unused_rows: list[SkippedRow],
) -> None:
    """Writes `index.parquet`, `copies.parquet`, `skipped.parquet` and `_info.json`.

    Args:
        directory: The directory of the shards.
        jobs: The complete jobs, in split order: train, val, test, any extra splits, pool.
        metadata: The benchmark fingerprint, shard settings and version of the checks to record in `_info.json`.
        max_skipped: Maximum fraction of unreadable images.
        target_pairs: The near-duplicates among the target images, which `copies.parquet` lists after the pool's.
        unused_rows: The rows of `skipped.parquet` for the entries that belong to no class.

    Raises:
        AuxbenchError: Too many images are unreadable. `_info.json` is then not written.
    """
    (directory / INFO_FILE).unlink(missing_ok=True)
    skipped_stats = SkippedImageStats(max_skipped, unused_rows)
    splits: dict[str, dict[str, Any]] = {}
    held_out_images: list[tuple[str, str, str]] = []
    duplicate_rows: list[tuple[object, ...]] = []
    row_group: list[pa.Table] = []
    keep_duplicates = metadata["settings"]["keep_copies"]
    with (
        write_atomically(directory / INDEX_FILE) as partial_path,
        pq.ParquetWriter(partial_path, _INDEX_SCHEMA, compression="zstd") as writer,
    ):
        for job in jobs:
            shard_metadata = job.read_metadata()
            if job.split == POOL_SPLIT:
                duplicate_rows += [
                    (job.split, job.name, source, *held_out_images[original_index], similarity, keep_duplicates)
                    for source, original_index, similarity in shard_metadata["copies"]
                ]
            elif job.split != "train":
                held_out_images += [(job.split, job.name, source) for source in list_readable_sources(shard_metadata)]
            skipped_stats.add_shard(job, shard_metadata)
            split_info = splits.setdefault(job.split, {"name": job.split, "num_samples": 0})
            _append_shard_info(split_info, job, shard_metadata)
            row_group.append(_build_index_rows(job, shard_metadata))
            if sum(map(len, row_group)) >= ROWS_PER_GROUP or job is jobs[-1]:
                writer.write_table(pa.concat_tables(row_group))
                row_group.clear()
    target_rows = [(*pair.image, *pair.original, pair.similarity, pair.is_kept) for pair in target_pairs]
    with write_atomically(directory / DUPLICATES_FILE) as partial_path:
        pq.write_table(build_table([*duplicate_rows, *target_rows], _DUPLICATES_SCHEMA), partial_path)
    skipped_stats.write_and_check(directory)
    summary = {
        "skipped": len(skipped_stats.rows),
        "copies": len(duplicate_rows),
        "target_copies": {
            "excluded": sum(not pair.is_kept for pair in target_pairs),
            "kept": sum(pair.is_kept for pair in target_pairs),
        },
        "fingerprint": compute_fingerprint(splits),
        "splits": splits,
        "tables": _describe_tables(directory),
    }
    write_json(directory / INFO_FILE, metadata | summary)


def check_skipped_images(
    directory: Path, jobs: Sequence[ShardJob], max_skipped: float, unused_rows: list[SkippedRow]
) -> None:
    """Raises `AuxbenchError` if the fraction of unreadable images in `jobs` exceeds `max_skipped`.

    This reports a broken target source before the much larger pool is sharded. It does nothing if `directory` has
    complete shards. See `write_index` for `unused_rows`.
    """
    if not (directory / INFO_FILE).exists():
        skipped_stats = SkippedImageStats(max_skipped, unused_rows)
        for job in jobs:
            skipped_stats.add_shard(job, job.read_metadata())
        skipped_stats.write_and_check(directory)


def _describe_tables(directory: Path) -> dict[str, dict[str, object]]:
    paths = [directory / name for name in (INDEX_FILE, SKIPPED_FILE, DUPLICATES_FILE)]
    return {path.name: {"bytes": path.stat().st_size, "sha256": compute_sha256(path)} for path in paths}


def _append_shard_info(split_info: dict[str, Any], job: ShardJob, shard_metadata: dict[str, Any]) -> None:
    # timm reads the keys `name`, `num_samples`, `filenames` and `shard_lengths`.
    split_info["num_samples"] += len(shard_metadata["source"])
    shard_info = {
        "classes": job.name,
        "filenames": job.path.name,
        "shard_lengths": len(shard_metadata["source"]),
        "shard_bytes": job.path.stat().st_size,
        "sha256": shard_metadata["sha256"],
    }
    for field, value in shard_info.items():
        split_info.setdefault(field, []).append(value)


def _build_index_rows(job: ShardJob, shard_metadata: dict[str, Any]) -> pa.Table:
    row_count, stem = len(shard_metadata["source"]), job.stem
    columns = shard_metadata | {
        "split": [job.split] * row_count,
        "name": [job.name] * row_count,
        "shard": [job.path.name] * row_count,
        "key": [make_sample_key(stem, index) for index in range(row_count)],
    }
    return pa.table({name: columns[name] for name in _INDEX_SCHEMA.names}, schema=_INDEX_SCHEMA)
