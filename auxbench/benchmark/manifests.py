"""Reads a built benchmark, and reads and writes fingerprinted Parquet tables."""

import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
lazy import pyarrow.compute as pc

from auxbench.benchmark.target_classes import TargetClass
from auxbench.datasets.specs import DatasetSpec, get_dataset_spec
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.runtime.progress import log
from auxbench.storage.files import FORMAT_VERSION, read_json, wrap_read_errors, write_atomically
from auxbench.storage.remote_path import PathOrUrl
from auxbench.workspace import Workspace


def build_table(rows: Sequence[tuple[object, ...]], schema: pa.Schema) -> pa.Table:
    """Returns a table with `schema` from `rows`, tuples in column order."""
    return pa.table([[row[column] for row in rows] for column in range(len(schema))], schema=schema)


def write_table(path: Path, table: pa.Table, fingerprint: str) -> None:
    """Writes `table` atomically to the Parquet file `path`, with `fingerprint` in its schema metadata."""
    metadata = {"format_version": str(FORMAT_VERSION), "fingerprint": fingerprint}
    with write_atomically(path) as temporary_path:
        pq.write_table(table.replace_schema_metadata(metadata), temporary_path, compression="zstd")


def read_table(path: Path, fingerprint: str, command: str, columns: list[str] | None = None) -> pa.Table:
    """Reads a table that `write_table` wrote.

    Args:
        path: The Parquet file.
        fingerprint: The expected fingerprint, from the JSON file that was written with the table.
        command: The command that regenerates the table, for the error message.
        columns: The columns to read, or None for all.

    Raises:
        AuxbenchError: The file is unreadable or has a different fingerprint.
    """
    with wrap_read_errors(path, f"Run `{command}` again."), pq.ParquetFile(path) as file:
        if (file.schema_arrow.metadata or {}).get(b"fingerprint") != fingerprint.encode():
            raise ValueError("its fingerprint belongs to a different build")
        return file.read(columns)


class Benchmark:
    """The manifests of the built benchmark `name` in `workspace`.

    Attributes:
        directory: The manifests directory.
        metadata: The contents of `benchmark.json`.
        fingerprint: The hash of the classes, the pool and the build options.
        dataset: The data set name, which differs from `name` if the benchmark was built with `--name`.
        is_standard: Whether it has the published classes of `dataset`. A custom benchmark may be called `cub` too.
        spec: The properties of the standard data set, or the defaults for a custom benchmark.
        image_size: The default side of a stored image, in pixels.
    """

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace = workspace
        self.name = name
        self.directory = workspace.get_manifests_directory(name)
        self.metadata = read_json(self.directory / "benchmark.json")
        self.fingerprint: str = self.metadata["fingerprint"]
        self.dataset: str = self.metadata["settings"]["dataset"]
        self.is_standard = "seed" not in self.metadata["settings"]  # only custom classes are split by a seed
        self.spec = get_dataset_spec(self.dataset) if self.is_standard else DatasetSpec()
        self.image_size: int = self.metadata["image_size"]

    @classmethod
    def open(cls, workspace: Workspace, name: str | None) -> Self:
        """Opens the benchmark `name` in `workspace`, or the workspace's default benchmark if `name` is None."""
        name = name or workspace.get_default_benchmark()
        if name not in (available_names := workspace.list_benchmarks()):
            raise AuxbenchError(
                f"Workspace {workspace.root} has no benchmark named {name!r} (available: "
                f"{format_truncated_list(available_names) or 'none'}). Build it with `auxbench build-levels`."
            )
        log.info("Benchmark: %s, in %s", name, workspace.root)
        return cls(workspace, name)

    @cached_property
    def classes(self) -> list[TargetClass]:
        """The target classes, sorted by split and name."""
        return [
            TargetClass(row["name"], tuple(row["wnids"]), row["pinned"], row["split"])
            for row in self._read_manifest("classes").to_pylist()
        ]

    def list_class_names(self, split: str) -> list[str]:
        """Returns the sorted names of the classes in `split`."""
        return [target.name for target in self.classes if target.split == split]

    @cached_property
    def pool(self) -> list[str]:
        """The wnids of the pool classes, ascending. The pool axis of every mask has this order."""
        return list(self._read_level_column(0, "wnid").to_pylist())

    def read_pool_counts(self) -> dict[str, int]:
        """Returns the image count of each pool class, by wnid."""
        return dict(zip(self.pool, self._read_level_column(0, "images").to_pylist(), strict=True))

    def read_allowed_mask(self, level: int) -> NDArray[np.bool_]:
        """Returns the mask, of shape [pool class], of the classes that are not pruned at `level`."""
        return np.array(self._read_level_column(level, "allowed"))

    def read_pruning_classes(self, level: int) -> dict[str, list[str]]:
        """Returns, by pool wnid, the names of the target classes that prune it at `level`."""
        return dict(zip(self.pool, self._read_level_column(level, "pruned_by").to_pylist(), strict=True))

    def compute_trainable_mask(self, level: int) -> NDArray[np.bool_]:
        """Returns the mask, of shape [pool class], of the classes allowed at `level` that are not training classes."""
        train_wnids = {wnid for target in self.classes if target.split == "train" for wnid in target.wnids}
        return self.read_allowed_mask(level) & ~np.isin(self.pool, list(train_wnids))

    def compute_excluded_mask(self, level: int, split: str) -> NDArray[np.bool_]:
        """Returns the pool classes that an episode cannot use at `level` if it contains a given class of `split`.

        The mask has shape [class of the split, pool class].
        """
        name_lists = self._read_level_column(level, "unusable_for").combine_chunks()
        class_indices = pc.index_in(name_lists.flatten(), pa.array([target.name for target in self.classes])).to_numpy()
        full_mask = np.zeros((len(self.classes), len(self.pool)), dtype=bool)
        full_mask[class_indices, name_lists.value_parent_indices().to_numpy()] = True
        splits = np.array([target.split for target in self.classes])
        excluded_mask: NDArray[np.bool_] = full_mask[splits == split]
        if split == "val":  # validation selects the model, so it must not use anything that a test class prunes
            excluded_mask |= full_mask[splits == "test"].any(axis=0)
        return excluded_mask

    def format_command(self, subcommand: str, *flags: object) -> str:
        """Returns the shell command that runs `subcommand` with `flags` on this benchmark, for use in messages."""
        dataset_flags = ["--dataset", self.name]
        if subcommand == "build-levels" and self.name != self.dataset:
            dataset_flags = ["--dataset", self.dataset, "--name", self.name]
        location_flags: list[object] = [] if self.workspace.root == Path.cwd() else ["--workspace", self.workspace.root]
        if self.workspace.external_shards_location and subcommand in ("shard", "verify", "train", "eval"):
            location_flags += ["--shards", self.workspace.external_shards_location]
        return shlex.join(map(str, ["auxbench", subcommand, *dataset_flags, *flags, *location_flags]))

    def format_rebuild_command(self, aux: Sequence[PathOrUrl]) -> str:
        """Returns the `build-levels` command that rebuilds this benchmark with the pool from the sources `aux`."""
        return self.format_command("build-levels", *(argument for path in aux for argument in ("--aux", path)))

    def _read_level_column(self, level: int, column: str) -> pa.ChunkedArray:
        return self._read_manifest(f"level-{level}", [column])[column]

    def _read_manifest(self, stem: str, columns: list[str] | None = None) -> pa.Table:
        return read_table(self.directory / f"{stem}.parquet", self.fingerprint, "auxbench build-levels", columns)
