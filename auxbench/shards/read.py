"""Random access to stored images by image index, which is the row in `index.parquet`. Every read is CRC-checked."""

import hashlib
import re
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, override

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.target_classes import SPLITS
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.numerics.rng import Integers, Keys
from auxbench.shards.images import Pixels, decode_image
from auxbench.shards.index import DUPLICATES_FILE, INDEX_FILE, INFO_FILE
from auxbench.shards.stores import StoredFile, open_store
from auxbench.storage.files import compute_fingerprint, wrap_read_errors
from auxbench.storage.remote_path import PathOrUrl

_LOCATION_DTYPE = np.dtype([("offset", np.int64), ("length", np.int32), ("crc32", np.uint32)])


@dataclass(frozen=True)
class ClassShard(StoredFile):
    """The shard of the class `name`, whose `image_count` images have consecutive indices from `first_index`."""

    name: str
    image_count: int
    first_index: int

    def list_image_indices(self) -> Integers:
        """Returns the indices of the class's images, with shape [image_count]."""
        return self.first_index + np.arange(self.image_count)

    def select_images(self, image_indices: Integers) -> ClassShard:
        """Returns a view of the class that has only `image_indices`, and a `sha256` that identifies that subset."""
        relative_indices = tuple((image_indices - self.first_index).tolist())
        checksum = compute_fingerprint(self.sha256, relative_indices)
        return _ClassShardSubset(
            self.file, self.bytes, checksum, self.name, len(image_indices), self.first_index, relative_indices
        )

    def drop_images(self, image_indices: Integers) -> ClassShard:
        """Returns a view without `image_indices`. If it has none of them it is returned as is, with its `sha256`."""
        indices = self.list_image_indices()
        is_dropped = np.isin(indices, image_indices)
        return self.select_images(indices[~is_dropped]) if is_dropped.any() else self


@dataclass(frozen=True)
class _ClassShardSubset(ClassShard):
    relative_indices: tuple[int, ...]

    @override
    def list_image_indices(self) -> Integers:
        return self.first_index + np.array(self.relative_indices, dtype=np.int64)


class Shards:
    """Reader for the complete shards of `benchmark` at `location`, which defaults to the workspace's shards location.

    The constructor raises `AuxbenchError` if the shards are missing, incomplete or older than the levels.

    Attributes:
        metadata: The content of `_info.json`.
        image_size: The side of a stored image, in pixels.
        image_count: Number of images in all splits, including the pool.
        target_image_count: Number of train, val and test images, including those excluded as near-duplicates.
        checks_version: The `PREPROCESSING_VERSION` that wrote the shards.
        files: Every shard and table, with its size and checksum.
    """

    def __init__(self, benchmark: Benchmark, location: PathOrUrl | None = None) -> None:
        self.benchmark = benchmark
        self.location = location or benchmark.workspace.get_shards_location(benchmark.name)
        self.store = open_store(self.location)
        self.metadata = self.store.read_metadata() or self._raise_incomplete_error()
        hint = f"Delete it and run `{benchmark.format_command('shard')}`."
        with wrap_read_errors(self.location / INFO_FILE, hint, AttributeError):
            self._parse_metadata()

    def _raise_incomplete_error(self) -> NoReturn:
        benchmark = self.benchmark
        if self.location.exists():
            raise AuxbenchError(
                f"The shards of {benchmark.name} are incomplete. To resume, repeat the interrupted `auxbench shard` or "
                "`auxbench run` command with the same flags."
            )
        raise AuxbenchError(f"There are no shards in {self.location}. Run `{benchmark.format_command('shard')}`.")

    def _parse_metadata(self) -> None:
        if self.metadata["benchmark"] != self.benchmark.fingerprint:
            raise AuxbenchError(
                f"The levels have changed since the shards were written. Run `{self.format_shard_command()}`."
            )
        splits = self.metadata["splits"]
        self.image_size: int = self.metadata["settings"]["size"]
        self.target_image_count: int = sum(info["num_samples"] for split, info in splits.items() if split in SPLITS)
        self.checks_version: int = self.metadata.get("checks_version", 1)
        if self.checks_version > 1:
            self.target_image_count += self.metadata["target_copies"]["excluded"]
        self._shards_by_class: dict[tuple[str, str], ClassShard] = {}
        self.image_count = 0
        for split, info in splits.items():
            columns = (info[field] for field in ("classes", "filenames", "shard_lengths", "shard_bytes", "sha256"))
            for name, file_name, image_count, byte_count, checksum in zip(*columns, strict=True):
                shard = ClassShard(file_name, byte_count, checksum, name, image_count, self.image_count)
                self._shards_by_class[split, name] = shard
                self.image_count += image_count
        self._class_shards = list(self._shards_by_class.values())
        self._first_indices = np.array([shard.first_index for shard in self._class_shards])
        self._tables = {name: StoredFile(name, **info) for name, info in self.metadata["tables"].items()}
        self.files = [*self._class_shards, *self._tables.values()]
        self._checksums = {entry.sha256 for entry in self.files}
        for entry in self.files:  # both values become paths, so they must not contain a separator or a protocol
            if not re.fullmatch(r"[\w-]+\.\w+ [0-9a-f]{64}", f"{entry.file} {entry.sha256}"):
                raise ValueError(f"the entry {entry.file!r} is not a shard file name with a SHA-256 checksum")

    def format_shard_command(self, *flags: object) -> str:
        """Returns the `auxbench shard` command line with `flags`. That command keeps the settings of these shards."""
        return self.benchmark.format_command("shard", *flags)

    def require_classes(self, split: str, names: list[str], *extra_flags: str) -> list[ClassShard]:
        """Returns the shards of the classes `names` in `split`.

        Raises:
            AuxbenchError: A shard is missing or truncated. The message gives the command that writes it, including
                `extra_flags`.
        """
        if missing_names := [name for name in names if (split, name) not in self._shards_by_class]:
            raise AuxbenchError(
                f"{len(missing_names):,} required {split} classes have no shard: "
                f"{format_truncated_list(missing_names)}. Run `{self.format_shard_command(*extra_flags)}`."
            )
        shards = [self._shards_by_class[split, name] for name in names]
        if corrupt_files := [shard.file for shard in shards if self.store.get_file_size(shard.file) != shard.bytes]:
            raise AuxbenchError(
                f"Shards in {self.location} are missing or truncated: {format_truncated_list(corrupt_files)}. "
                f"Run `{self.format_shard_command(*extra_flags)}`."
            )
        return shards

    def read_images(self, image_indices: Integers) -> Pixels:
        """Returns the RGB pixels of `image_indices`, with shape [image, height, width, 3].

        Raises:
            AuxbenchError: An image fails its CRC check.
        """
        pixels = np.empty((len(image_indices), self.image_size, self.image_size, 3), dtype=np.uint8)
        shards = [self._class_shards[index] for index in self._find_shard_indices(image_indices)]
        offsets, lengths, expected_crcs = (
            self.locations[column][image_indices].tolist() for column in ("offset", "length", "crc32")
        )
        encoded_images = self.store.read_ranges(list(zip(shards, offsets, lengths, strict=True)), self._checksums)
        for index, (shard, data, expected_crc) in enumerate(zip(shards, encoded_images, expected_crcs, strict=True)):
            if zlib.crc32(data) != expected_crc:
                raise self._make_corrupt_file_error(shard)
            pixels[index] = decode_image(data)
        return pixels

    def read_source_names(self, image_indices: Integers) -> dict[int, tuple[str, str]]:
        """Returns the class name and source file name of each of `image_indices`, keyed by image index."""
        source_names = self.open_table(INDEX_FILE).read(["source"])["source"].take(image_indices).to_pylist()
        class_names = (self._class_shards[index].name for index in self._find_shard_indices(image_indices))
        return dict(zip(image_indices.tolist(), zip(class_names, source_names, strict=True), strict=True))

    def compute_image_keys(self, image_indices: Integers) -> Keys:
        """Returns a 64-bit key for each of `image_indices`, from its shard's checksum and its index in that shard.

        Unlike an image index, the key does not depend on which other classes are sharded.
        """
        shard_indices = self._find_shard_indices(image_indices)
        shard_keys = np.array([int(shard.sha256[:16], 16) for shard in self._class_shards], dtype=np.uint64)
        relative_indices = image_indices - self._first_indices[shard_indices]
        image_keys: Keys = shard_keys[shard_indices] + relative_indices.astype(np.uint64)
        return image_keys

    def compute_images_fingerprint(self, image_indices: Integers) -> str:
        """Returns a fingerprint of the content and order of the images at `image_indices`."""
        return hashlib.sha256(self.compute_image_keys(image_indices).astype("<u8").tobytes()).hexdigest()[:16]

    @cached_property
    def locations(self) -> NDArray[np.void]:
        """The `offset`, `length` and `crc32` of every image, as a structured array of shape [image_count]."""
        locations, start = np.empty(self.image_count, _LOCATION_DTYPE), 0
        for batch in self.open_table(INDEX_FILE).iter_batches(columns=_LOCATION_DTYPE.names):
            for column in batch.schema.names:
                locations[column][start : start + len(batch)] = batch[column]
            start += len(batch)
        return locations

    @cached_property
    def duplicate_pairs(self) -> Integers:
        """The indices of each two stored target images that are near-duplicates, with shape [pair, 2].

        The second is in the same split as the first, or in one of higher priority. There are none in shards of version
        1 or with `--keep-copies`, because every image of those is used.
        """
        metadata = self.metadata
        if self.checks_version == 1 or metadata["settings"]["keep_copies"] or not metadata["target_copies"]["kept"]:
            return np.empty((0, 2), dtype=np.int64)
        columns = ["split", "name", "source"]
        rows = self.open_table(DUPLICATES_FILE).read().to_pylist()
        images = [
            tuple(row[prefix + column] for column in columns)
            for row in rows
            if row["kept"]
            for prefix in ("", "original_")
        ]
        sources = self.open_table(INDEX_FILE).read(["source"])["source"]
        image_indices = {
            (split, name, source): index
            for split, name in {image[:2] for image in images}
            for shard in [self._shards_by_class[split, name]]
            for index, source in enumerate(
                sources.slice(shard.first_index, shard.image_count).to_pylist(), shard.first_index
            )
        }
        return np.array([image_indices[image] for image in images], dtype=np.int64).reshape(-1, 2)

    def open_table(self, file_name: str) -> pq.ParquetFile:
        """Opens the Parquet table `file_name`. Raises `AuxbenchError` if it is missing or fails its checksum."""
        with wrap_read_errors(self.location / file_name, f"Run `{self.format_shard_command()}`."):
            entry = self._tables[file_name]
            data = self.store.read_file(entry)
        if hashlib.sha256(data).hexdigest() != entry.sha256:
            raise self._make_corrupt_file_error(entry)
        return pq.ParquetFile(pa.BufferReader(data))

    def _find_shard_indices(self, image_indices: Integers) -> Integers:
        return np.searchsorted(self._first_indices, image_indices, side="right") - 1

    def _make_corrupt_file_error(self, entry: StoredFile) -> AuxbenchError:
        return AuxbenchError(
            f"{self.location / entry.file} is corrupt, or another command has just replaced it. Run "
            f"`{self.benchmark.format_command('verify')}`, then the repair command that it prints."
        )
