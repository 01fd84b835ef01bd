"""Records skipped images, and enforces `--max-skipped`.

A few unreadable images are normal. Many indicate a broken source, which would silently change the benchmark.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from auxbench.benchmark.manifests import build_table
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.shards.jobs import POOL_SPLIT, ShardJob
from auxbench.shards.source_images import NESTED_IMAGE_REASON, PERMISSION_REASON, is_unread_image, make_source_name
from auxbench.sources.unused import UnusedEntry
from auxbench.storage.files import FORMAT_VERSION, write_atomically

SKIPPED_FILE = "skipped.parquet"
MAX_UNREADABLE_CLASS_FRACTION = 0.5  # applies to each class, unless --max-skipped is higher

_SCHEMA = pa.schema(
    dict.fromkeys(("split", "name", "source", "reason"), pa.string()), {"format_version": str(FORMAT_VERSION)}
)


type SkippedRow = tuple[str, ...]


def list_unused_rows(entries_by_split: Mapping[str, Sequence[UnusedEntry]]) -> list[SkippedRow]:
    """Returns the rows of `skipped.parquet` for `entries_by_split`, which belong to no class and so have no name."""
    return [
        (split, "", make_source_name("", entry.path), entry.reason)
        for split, entries in entries_by_split.items()
        for entry in entries
    ]


def read_unused_rows(directory: Path) -> list[SkippedRow]:
    """Returns the rows without a class name in the `skipped.parquet` of `directory`."""
    rows = pq.ParquetFile(directory / SKIPPED_FILE).read().to_pylist()
    return [tuple(row.values()) for row in rows if not row["name"]]


class SkippedImageStats:
    """Accumulates the skipped files of shards. `max_skipped` is the maximum fraction of unreadable images.

    The limit applies separately to the target classes and to the pool. `unused_rows` do not count towards it.

    Attributes:
        rows: The split, class name, source file name and reason of each skipped file.
    """

    def __init__(self, max_skipped: float, unused_rows: Sequence[SkippedRow] = ()) -> None:
        self._max_skipped = max_skipped
        self.rows = list(unused_rows)
        self._unreadable_counts: Counter[str] = Counter()
        self._total_counts: Counter[str] = Counter()
        self._empty_classes: list[str] = []
        self._classes_over_limit: list[str] = []
        self._metadata_paths_to_retry: list[Path] = []

    def add_shard(self, job: ShardJob, shard_metadata: dict[str, Any]) -> None:
        """Adds the skipped files that `shard_metadata` records for `job`."""
        skipped_files = shard_metadata["skipped"]
        self.rows += [(job.split, job.name, source, reason) for source, reason in skipped_files]
        # A shard's fingerprint may not change when a permission or the content of a subdirectory does.
        if any(reason in (PERMISSION_REASON, NESTED_IMAGE_REASON) for _, reason in skipped_files):
            self._metadata_paths_to_retry.append(job.metadata_path)
        unreadable_count = sum(is_unread_image(reason) for _, reason in skipped_files)
        readable_count = len(shard_metadata["source"]) + len(shard_metadata["copies"])
        total_count = unreadable_count + readable_count
        group = "pool" if job.split == POOL_SPLIT else "benchmark"
        self._unreadable_counts[group] += unreadable_count
        self._total_counts[group] += total_count
        if not readable_count:
            self._empty_classes.append(f"{job.split} class {job.name}")
        elif unreadable_count > max(MAX_UNREADABLE_CLASS_FRACTION, self._max_skipped) * total_count:
            self._classes_over_limit.append(f"{job.split} class {job.name} ({unreadable_count:,} of {total_count:,})")

    def write_and_check(self, directory: Path) -> None:
        """Writes `skipped.parquet` to `directory`, then raises `AuxbenchError` if too many images are unreadable."""
        path = directory / SKIPPED_FILE
        with write_atomically(path) as partial_path:
            pq.write_table(build_table(self.rows, _SCHEMA), partial_path)
        try:
            self._check_limits(path)
        except AuxbenchError:
            for metadata_path in self._metadata_paths_to_retry:  # so that the next run sees the repair
                metadata_path.unlink(missing_ok=True)
            raise

    def _check_limits(self, path: Path) -> None:
        repair_hint = f"{path} lists the reasons. Repair the source and run the command again."
        limit_hint = "To continue without these images, increase --max-skipped."
        if self._empty_classes:
            raise AuxbenchError(f"The {format_truncated_list(self._empty_classes)} has no usable image. {repair_hint}")
        if self._classes_over_limit:
            raise AuxbenchError(
                f"Most images are unreadable in the {format_truncated_list(self._classes_over_limit)}. "
                f"{repair_hint} {limit_hint}"
            )
        for group, unreadable_count in self._unreadable_counts.items():
            if unreadable_count > self._max_skipped * self._total_counts[group]:
                raise AuxbenchError(
                    f"{unreadable_count:,} of the {group}'s {self._total_counts[group]:,} images are unreadable, which "
                    f"exceeds {100 * self._max_skipped:g}% (--max-skipped {self._max_skipped:g}). "
                    f"{repair_hint} {limit_hint}"
                )
