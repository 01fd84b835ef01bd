"""timm's WebDataset distributions of ImageNet, in which every class is spread over all the shards.

One pass over the tar headers builds an index, which is sorted by class and cached. The images of a class are then read
directly from the shards. ImageNet-1k's validation samples have only a class number, whose wnid is found from the
training samples.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, override

import pyarrow as pa

from auxbench.errors import AuxbenchError
from auxbench.runtime.parallel import WorkerPool
from auxbench.runtime.progress import Progress
from auxbench.sources.archives import TarMember, list_first_paths, list_tar_members, wrap_archive_errors
from auxbench.sources.class_source import WNID, ClassSource, ScanOptions, join_relative_path
from auxbench.sources.tree import Directory, File, has_image_suffix
from auxbench.storage.files import (
    FORMAT_VERSION,
    compute_fingerprint,
    get_cache_directory,
    wrap_read_errors,
    write_atomically,
)

_INDEX_SCHEMA = pa.schema(
    {"label": pa.string(), "name": pa.string(), "shard": pa.int32(), "offset": pa.int64(), "size": pa.int64()}
)


def _load_index(index_path: Path) -> pa.Table:
    with wrap_read_errors(index_path, "Delete it and run the command again to rebuild it."):
        return pa.ipc.open_file(pa.memory_map(str(index_path))).read_all()


@dataclass(frozen=True)
class IndexedClassSource(ClassSource):
    """A class spread over `shards`, and listed in `image_count` rows from `first_row` of the index at `index_path`."""

    shards: tuple[File, ...]
    index_path: Path
    first_row: int
    image_count: int

    @override
    def list_contents(self) -> dict[str, File]:
        rows = _load_index(self.index_path).slice(self.first_row, self.image_count).to_pylist()
        return {
            row["name"]: TarMember(row["name"], self.shards[row["shard"]], row["offset"], row["size"]) for row in rows
        }

    @override
    def get_change_key(self) -> object:
        return self.index_path.name

    @override
    def count_images(self) -> int:
        return self.image_count

    @override
    def list_used_paths(self) -> Collection[str]:
        if self.first_row:  # all classes have the same shards, and there may be thousands of both
            return []
        return [join_relative_path(self.relative_path, shard.name) for shard in self.shards]


@dataclass(frozen=True)
class _ShardIndex:
    """The samples of one shard.

    Attributes:
        table: The index rows of the samples that name their class.
        numbered_rows: The index rows of the others, whose `label` is the content of their `.cls` file.
        number_files: The `.cls` file of one sample of each named class.
    """

    table: pa.Table
    numbered_rows: list[dict[str, Any]]
    number_files: dict[str, File]


def _raise_unnamed_class(shard: File, path: str) -> NoReturn:
    raise AuxbenchError(
        f"{shard.location} does not name the class of {path}: neither its key nor its JSON has a wnid, and no other "
        "sample gives one for its class number. Use another layout of the data set; see docs/data.md."
    )


def _index_shard(task: tuple[int, File]) -> _ShardIndex:
    shard_index, shard = task
    members = list_tar_members(shard)
    rows, numbered_rows = [], []
    number_files: dict[str, File] = {}
    for path, member in members.items():
        if not has_image_suffix(path):
            continue
        key = path.rpartition(".")[0]
        match = re.match(r"(n\d{8})_\d+\.", member.name)
        label = match[1] if match else None
        if not label and (metadata_file := members.get(f"{key}.json")):
            with wrap_archive_errors(metadata_file):
                label = dict(json.loads(metadata_file.read())).get("class_name")
        row = {"label": label, "name": path, "shard": shard_index, "offset": member.offset, "size": member.length}
        number_file = members.get(f"{key}.cls")
        if isinstance(label, str):
            rows.append(row)
            if number_file:
                number_files.setdefault(label, number_file)
        elif number_file:
            numbered_rows.append(row | {"label": number_file.read().strip()})
        else:
            _raise_unnamed_class(shard, path)
    return _ShardIndex(pa.Table.from_pylist(rows, _INDEX_SCHEMA), numbered_rows, number_files)


def _name_numbered_rows(
    rows: list[dict[str, Any]], number_files: dict[str, File], shards: tuple[File, ...]
) -> pa.Table:
    """Replaces the class number in each of `rows` by the one class whose file in `number_files` has that number."""
    labels_by_number: dict[bytes, list[str]] = {}
    for label, number_file in number_files.items():
        labels_by_number.setdefault(number_file.read().strip(), []).append(label)
    for row in rows:
        if len(labels := labels_by_number.get(row["label"], [])) != 1:
            _raise_unnamed_class(shards[row["shard"]], row["name"])
        row["label"] = labels[0]
    return pa.Table.from_pylist(rows, _INDEX_SCHEMA)


def _ensure_index(shards: tuple[File, ...], worker_count: int | None) -> Path:
    """Returns the path of the index of `shards`, which is built with `worker_count` processes on a cache miss."""
    key = compute_fingerprint(FORMAT_VERSION, [(str(shard.location), shard.get_change_key()) for shard in shards])
    index_path = get_cache_directory() / "indexes" / f"{key}.arrow"
    if not index_path.exists():
        tables, numbered_rows = [], []
        number_files: dict[str, File] = {}
        with (
            Progress("Indexing source shards (first use only)", len(shards), "shards") as progress,
            WorkerPool(worker_count) as workers,
        ):
            for shard_index in workers.map_unordered(_index_shard, enumerate(shards)):
                tables.append(shard_index.table)
                numbered_rows += shard_index.numbered_rows
                number_files |= shard_index.number_files
                progress.advance()
        if numbered_rows:
            tables.append(_name_numbered_rows(numbered_rows, number_files, shards))
        index = pa.concat_tables(tables).sort_by([(column, "ascending") for column in ("label", "name", "shard")])
        with write_atomically(index_path) as partial_path, pa.ipc.new_file(str(partial_path), _INDEX_SCHEMA) as writer:
            writer.write_table(index)
    return index_path


def detect_layout(directory: Directory, relative_path: str, options: ScanOptions) -> Iterator[ClassSource]:
    """Yields each class in the WebDataset shards of `directory`, which is at `relative_path`.

    The first call for a set of shards indexes them with `options.worker_count` processes.
    """
    shards = tuple(
        file for name, file in directory.list_files().items() if re.search(r"-\d+\.tar$", name) and not WNID.match(name)
    )
    if not shards or not any(parts[-1].endswith((".cls", ".json")) for parts in list_first_paths(shards[0])):
        return
    index_path = _ensure_index(shards, options.worker_count)
    value_counts = _load_index(index_path)["label"].value_counts().to_pylist()
    first_row = 0
    for label, image_count in sorted((row["values"], row["counts"]) for row in value_counts):
        yield IndexedClassSource(label, relative_path, shards, index_path, first_row, image_count)
        first_row += image_count
