"""Storage backends for complete shards: a local directory, or a URL with a size-limited disk cache."""

import hashlib
import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, override

from auxbench.shards.index import INFO_FILE
from auxbench.sources.remote import RemoteFile
from auxbench.storage.files import (
    check_format_version,
    compute_sha256,
    get_cache_directory,
    lock_path,
    read_json,
    read_size_limit,
    wrap_read_errors,
    write_atomically,
)
from auxbench.storage.remote_path import PathOrUrl, RemotePath, RemoteStat, map_concurrently

DEFAULT_CACHE_GB = 20


@dataclass(frozen=True)
class StoredFile:
    """A file listed in `_info.json`: its name (`file`), expected size (`bytes`) and expected checksum (`sha256`)."""

    file: str
    bytes: int
    sha256: str


type ByteRange = tuple[StoredFile, int, int]  # file, offset, length


class Store(ABC):
    """Read access to the files of one benchmark's shards."""

    @abstractmethod
    def read_metadata(self) -> dict[str, Any] | None:
        """Returns the content of `_info.json`, or None if the shards are missing or incomplete."""

    @abstractmethod
    def get_file_size(self, file_name: str) -> int | None:
        """Returns the size of `file_name` in bytes, or None if it does not exist."""

    @abstractmethod
    def read_ranges(self, ranges: Sequence[ByteRange], pinned_checksums: Collection[str]) -> list[bytes]:
        """Returns the bytes of each of `ranges`. A cache must not evict the files with `pinned_checksums`."""

    @abstractmethod
    def read_file(self, entry: StoredFile) -> bytes:
        """Returns the entire content of `entry`, without verifying it."""

    @abstractmethod
    def compute_checksum(self, file_name: str) -> str:
        """Returns the SHA-256 digest of the current content of `file_name`."""


def _read_local_range(path: str, offset: int, length: int) -> bytes:
    # Opening the file for each image is cheap, and cannot exhaust the file descriptors however many shards there are.
    with open(path, "rb", buffering=0) as stream:  # noqa: PTH123
        stream.seek(offset)
        return stream.read(length)


class DirectoryStore(Store):
    """Shards in the local `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @override
    def read_metadata(self) -> dict[str, Any] | None:
        path = self._directory / INFO_FILE
        return read_json(path) if path.exists() else None

    @override
    def get_file_size(self, file_name: str) -> int | None:
        path = self._directory / file_name
        return path.stat().st_size if path.is_file() else None

    @override
    def read_ranges(self, ranges: Sequence[ByteRange], pinned_checksums: Collection[str]) -> list[bytes]:
        directory = str(self._directory)
        return [_read_local_range(f"{directory}/{entry.file}", offset, length) for entry, offset, length in ranges]

    @override
    def read_file(self, entry: StoredFile) -> bytes:
        return (self._directory / entry.file).read_bytes()

    @override
    def compute_checksum(self, file_name: str) -> str:
        return compute_sha256(self._directory / file_name)


class RemoteStore(Store):
    """Shards at `url`. A shard is downloaded on first use if it fits in the cache; if not, each image is a request.

    Only other benchmarks' shards are evicted. Shuffled reads use every shard equally often, so evicting one of this
    benchmark's shards for another would not raise the hit rate.
    """

    def __init__(self, url: RemotePath) -> None:
        self._url, self._cache_directory = url, get_cache_directory() / "shards"
        self._attempted_checksums: set[str] = set()

    @override
    def read_metadata(self) -> dict[str, Any] | None:
        info_url = self._url / INFO_FILE
        if not (stat := info_url.get_stat()):
            return None
        with wrap_read_errors(info_url, "Upload the shards again with `auxbench shard --shards`.", AttributeError):
            metadata: dict[str, Any] = json.loads(info_url.read_range(0, stat.size))
            check_format_version(metadata.pop("format_version"), info_url)
        return metadata

    @override
    def get_file_size(self, file_name: str) -> int | None:
        listing_entry = self._listing.get(file_name)
        stat = listing_entry if isinstance(listing_entry, RemoteStat) else (self._url / file_name).get_stat()
        return stat.size if stat else None

    @override
    def read_ranges(self, ranges: Sequence[ByteRange], pinned_checksums: Collection[str]) -> list[bytes]:
        new_entries = {entry.sha256: entry for entry, _, _ in ranges if entry.sha256 not in self._attempted_checksums}
        if new_entries:
            self._fill_cache(list(new_entries.values()), pinned_checksums)
            self._attempted_checksums |= new_entries.keys()
        contents: dict[int, bytes] = {}
        for index, (entry, offset, length) in enumerate(ranges):
            with suppress(FileNotFoundError):
                contents[index] = _read_local_range(f"{self._cache_directory}/{entry.sha256}", offset, length)
        uncached_indices = [index for index in range(len(ranges)) if index not in contents]
        responses = map_concurrently(self._read_remote_range, [ranges[index] for index in uncached_indices])
        contents.update(zip(uncached_indices, responses, strict=True))
        return [contents[index] for index in range(len(ranges))]

    @override
    def read_file(self, entry: StoredFile) -> bytes:
        return (self._url / entry.file).read_range(0, entry.bytes)

    @override
    def compute_checksum(self, file_name: str) -> str:
        with RemoteFile(file_name, self._url / file_name).open() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    @cached_property
    def _listing(self) -> dict[str, RemoteStat | bool]:
        """The directory listing, which is empty if a web server does not provide one."""
        return self._url.list_entries() if self._url.is_dir() else {}

    def _read_remote_range(self, byte_range: ByteRange) -> bytes:
        entry, offset, length = byte_range
        return (self._url / entry.file).read_range(offset, length)

    def _fill_cache(self, entries: list[StoredFile], pinned_checksums: Collection[str]) -> None:
        """Downloads the `entries` that fit in the cache, evicting the least recently used unpinned files."""
        with lock_path(self._cache_directory.with_suffix(".lock")):
            self._cache_directory.mkdir(exist_ok=True)
            cached_stats = {file.name: file.stat() for file in os.scandir(self._cache_directory)}
            evictable_names = [name for name in cached_stats if name not in pinned_checksums]
            evictable_names.sort(key=lambda name: -cached_stats[name].st_mtime)
            max_bytes = read_size_limit("AUXBENCH_SHARD_CACHE_GB", DEFAULT_CACHE_GB)
            used_bytes = sum(stat.st_size for stat in cached_stats.values())
            available_bytes = min(max_bytes - used_bytes, shutil.disk_usage(self._cache_directory).free // 2)
            downloads = []
            for entry in entries:
                if entry.sha256 in cached_stats:
                    path = self._cache_directory / entry.sha256
                    if compute_sha256(path) == entry.sha256:
                        path.touch()
                        continue
                    path.unlink()
                while available_bytes < entry.bytes and evictable_names:
                    evicted_name = evictable_names.pop()
                    available_bytes += cached_stats[evicted_name].st_size
                    (self._cache_directory / evicted_name).unlink()
                if available_bytes >= entry.bytes:
                    available_bytes -= entry.bytes
                    downloads.append(entry)
            list(map_concurrently(self._download_to_cache, downloads))

    def _download_to_cache(self, entry: StoredFile) -> None:
        """Caches `entry` unless it is corrupt, in which case its images are read remotely and CRC-checked singly."""
        data = self.read_file(entry)
        if hashlib.sha256(data).hexdigest() == entry.sha256:
            with write_atomically(self._cache_directory / entry.sha256) as partial_path:
                partial_path.write_bytes(data)


def open_store(location: PathOrUrl) -> Store:
    """Returns the store for the shards at `location`, which is a directory or a URL."""
    return DirectoryStore(location) if isinstance(location, Path) else RemoteStore(location)
