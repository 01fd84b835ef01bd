"""Shard jobs. A job writes one class's shard, and is the unit of parallel work and of resumption."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from auxbench.benchmark.targets import IlsvrcSubset
from auxbench.errors import AuxbenchError
from auxbench.shards.images import get_extension
from auxbench.sources.class_source import ClassSource
from auxbench.storage.files import compute_fingerprint, compute_sha256, get_stat_signature, read_json

# Part of every shard's fingerprint. Increment it when the encoded bytes or the near-duplicate search change.
PREPROCESSING_VERSION = 2
POOL_SPLIT = "pool"
METADATA_DIRECTORY = ".receipts"


def make_shard_stem(split: str, name: str) -> str:
    """Returns the file stem of class `name` in `split`, which is a valid file name and WebDataset key for any name."""
    slug = re.sub(r"[^a-z0-9]+", "_", name)[:48]
    return f"{split}-{slug}" if slug == name else f"{split}-{slug}-{compute_fingerprint(name)[:8]}"


def make_sample_key(stem: str, index: int) -> str:
    """Returns the WebDataset key of the image at `index` in the shard named `stem`."""
    return f"{stem}-{index:06d}"


def get_thumbnails_path(directory: Path, stem: str) -> Path:
    """Returns the path of the thumbnails of the shard named `stem` in `directory`."""
    return directory / METADATA_DIRECTORY / f"{stem}.npz"


@dataclass(frozen=True)
class DuplicateCheck:
    """The configuration of a job's search for near-duplicates of held-out images.

    Attributes:
        fingerprint: Fingerprint of the held-out images' thumbnails.
        index_directory: The directory of their saved `DuplicateIndex`.
        keep_duplicates: Whether near-duplicates are stored as well as recorded.
    """

    fingerprint: str
    index_directory: Path
    keep_duplicates: bool


@dataclass(frozen=True, kw_only=True)
class ShardJob:
    """The inputs and output paths of one class's shard.

    Attributes:
        directory: The output directory.
        split: The class's split, or `POOL_SPLIT`.
        name: The class name, which is a wnid in the pool.
        label: The value of each sample's `cls` field.
        sources: The sources of the class's images, in reading order.
        image_size: The side of a stored image, in pixels.
        stretch: Whether a whole image is resized to the square, instead of its centre crop.
        max_image_count: Maximum number of images to store, or None for no limit.
        subset: The source files that a subset of ILSVRC-2012 selects, or None for all files.
        duplicate_check: The near-duplicate search to apply, or None for no search.
    """

    directory: Path
    split: str
    name: str
    label: int
    sources: list[ClassSource]
    image_size: int
    stretch: bool = False
    max_image_count: int | None = None
    subset: IlsvrcSubset | None = None
    duplicate_check: DuplicateCheck | None = None

    @property
    def stem(self) -> str:
        """The file name of the shard, without its extension."""
        return make_shard_stem(self.split, self.name)

    @property
    def extension(self) -> str:
        """The file extension of the images in the shard."""
        return get_extension(self.image_size)

    @property
    def path(self) -> Path:
        """The path of the tar file."""
        return self.directory / f"{self.stem}.tar"

    @property
    def metadata_path(self) -> Path:
        """The path of the JSON file that records the shard's inputs and contents."""
        return self.directory / METADATA_DIRECTORY / f"{self.stem}.json"

    @property
    def thumbnails_path(self) -> Path:
        """The path of the thumbnails for the near-duplicate search. A pool class has none."""
        return get_thumbnails_path(self.directory, self.stem)

    @property
    def output_paths(self) -> list[Path]:
        """All files that the job writes, in order. The metadata is last, because it marks the job as complete."""
        if self.split == POOL_SPLIT:
            return [self.path, self.metadata_path]
        return [self.path, self.thumbnails_path, self.metadata_path]

    def compute_fingerprint(self, version: int = PREPROCESSING_VERSION) -> str:
        """Returns a fingerprint of the inputs of the shard, as preprocessing `version` computes it.

        It omits `max_image_count`, and the near-duplicates that are later removed from the shard of a target class.
        """
        subset_key = asdict(self.subset) if self.subset else None
        check = self.duplicate_check
        check_key = (check.fingerprint, check.keep_duplicates) if check else None
        size_key = (self.image_size, "stretch") if self.stretch else self.image_size
        return compute_fingerprint(version, self.label, size_key, subset_key, check_key, self._source_keys)

    def compute_sources_fingerprint(self) -> str:
        """Returns a fingerprint of the names, sizes and modification times of the source files."""
        return compute_fingerprint(self._source_keys)

    @cached_property
    def _source_keys(self) -> list[tuple[str, object]]:
        return [(source.relative_path, source.get_change_key()) for source in self.sources]

    def read_metadata(self) -> dict[str, Any]:
        """Reads the shard's metadata. Raises `AuxbenchError` if it is missing or corrupt."""
        return read_json(self.metadata_path)

    def has_matching_metadata(self, fingerprint: str) -> bool:
        """Returns whether the job was completed with `fingerprint`, even if its tar is now missing or corrupt."""
        with suppress(AuxbenchError, KeyError):
            return self._matches_metadata(self.read_metadata(), fingerprint)
        return False

    def is_complete(self, fingerprint: str, trust_mtime: bool = True) -> bool:
        """Returns whether the job's files are intact and were written with `fingerprint`.

        With `trust_mtime`, the checksum is not verified if the tar's size and modification time are unchanged.
        """
        with suppress(AuxbenchError, FileNotFoundError, KeyError):
            metadata = self.read_metadata()
            is_unmodified = trust_mtime and metadata["revision"] == get_stat_signature(self.path)
            return bool(
                self._matches_metadata(metadata, fingerprint)
                and (is_unmodified or metadata["sha256"] == compute_sha256(self.path))
                and (self.split == POOL_SPLIT or self.thumbnails_path.exists())
            )
        return False

    def _matches_metadata(self, metadata: dict[str, Any], fingerprint: str) -> bool:
        image_count, old_limit, new_limit = len(metadata["source"]), metadata["most_images"], self.max_image_count
        # A different limit gives the same shard if the class reaches neither limit.
        is_below_both_limits = image_count != old_limit and (not new_limit or image_count < new_limit)
        return bool(metadata["stamp"] == fingerprint and (old_limit == new_limit or is_below_both_limits))


def list_readable_sources(shard_metadata: dict[str, Any]) -> list[str]:
    """Returns the source name of every readable image in the `shard_metadata` of a target class, even if excluded."""
    sources = list(shard_metadata["source"])
    for source, position in shard_metadata["copies"]:
        sources.insert(position, source)
    return sources
