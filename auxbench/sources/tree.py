"""One file and directory interface for disks, archives and URLs, so that each layout is implemented once.

Instances are small and picklable, because they are sent to the worker process that shards their class.
"""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, override

from auxbench.errors import AuxbenchError
from auxbench.storage.files import get_stat_signature
from auxbench.storage.image_formats import IMAGE_SUFFIXES, SIGNATURE_BYTES, has_image_signature
from auxbench.storage.remote_path import PathOrUrl

MAX_DIRECTORY_DEPTH = 16
MAX_SIGNATURE_MISSES = 16  # for each suffix in a directory
_READABLE_BY_ALL = 0o444
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}


def has_image_suffix(name: str) -> bool:
    """Returns whether the file name `name` has the suffix of a supported image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    """Returns whether `name` is a dotfile or an entry that an operating system creates."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


@dataclass(frozen=True)
class File(ABC):
    """A read-only file whose base name is `name`."""

    name: str

    @property
    @abstractmethod
    def size(self) -> int:
        """The size in bytes."""

    @property
    @abstractmethod
    def location(self) -> PathOrUrl:
        """The path or URL that identifies the file. For an archive member it cannot be opened."""

    @abstractmethod
    def open(self) -> AbstractContextManager[IO[bytes]]:
        """Opens the file as a seekable binary stream."""

    @abstractmethod
    def get_change_key(self) -> object:
        """Returns JSON data that changes whenever the content does, without reading the content."""

    def open_unbuffered(self) -> AbstractContextManager[IO[bytes]]:
        """Opens the file for a reader that does its own buffering, so that no more is fetched than it requests."""
        return self.open()

    def read_header(self, length: int) -> bytes:
        """Returns the first `length` bytes."""
        with self.open_unbuffered() as stream:
            return stream.read(length)

    def is_image(self) -> bool:
        """Returns whether the file has the suffix of an image, or else starts like one."""
        return has_image_suffix(self.name) or has_image_signature(self.read_header(SIGNATURE_BYTES))

    def read(self) -> bytes:
        """Returns the entire content."""
        with self.open() as stream:
            return stream.read()

    def read_lines(self) -> list[str]:
        """Returns the non-blank lines, decoded as UTF-8 and stripped."""
        return [line.strip() for line in self.read().decode("utf-8-sig").splitlines() if line.strip()]


def filter_images(files: Iterable[File]) -> Iterator[File]:
    """Yields the images among `files`, without opening every file of a directory of annotations.

    A suffix is taken not to be that of images once `MAX_SIGNATURE_MISSES` files in a row with it were none.
    """
    miss_counts: Counter[str] = Counter()
    for file in files:
        if has_image_suffix(file.name):
            yield file
        elif miss_counts[suffix := os.path.splitext(file.name)[1]] < MAX_SIGNATURE_MISSES:
            if file.is_image():
                miss_counts[suffix] = 0
                yield file
            else:
                miss_counts[suffix] += 1


def _has_min_count(items: Iterable[object], min_count: int) -> bool:
    return len(list(islice(items, min_count))) == min_count


@dataclass(frozen=True)
class Directory(ABC):
    """A read-only directory. `name` is its base name, or the full location for the root of a source."""

    name: str

    @abstractmethod
    def list_entries(self) -> dict[str, File | Directory]:
        """Returns the entries that are not hidden, sorted by name."""

    def has_image(self, min_count: int = 1) -> bool:
        """Returns whether at least `min_count` files are images. No file is opened if their names suffice."""
        files = self.list_files()
        names = (name for name in files if has_image_suffix(name))
        return _has_min_count(names, min_count) or _has_min_count(filter_images(files.values()), min_count)

    def has_class_directories(self) -> bool:
        """Returns whether at least two subdirectories contain images."""
        return _has_min_count((entry for entry in self.list_directories().values() if entry.has_image()), 2)

    def is_readable(self) -> bool:
        """Returns whether the user may list the directory."""
        return True

    def get_count_key(self) -> object:
        """Returns JSON data that changes when an entry is added or removed, or None if listing is just as cheap."""
        return None

    def get_change_key(self) -> object:
        """Returns JSON data that changes when an entry is added or removed, or a file is modified."""
        return list_change_keys(self.list_entries())

    def list_files(self) -> dict[str, File]:
        """Returns the files that are not hidden, sorted by name."""
        return {name: entry for name, entry in self.list_entries().items() if isinstance(entry, File)}

    def list_directories(self) -> dict[str, Directory]:
        """Returns the subdirectories that are readable and not hidden, sorted by name."""
        entries = self.list_entries().items()
        return {name: entry for name, entry in entries if isinstance(entry, Directory) and entry.is_readable()}

    def find_directory(self, name: str) -> Directory | None:
        """Returns the subdirectory called `name`, or None if there is none."""
        return self.list_directories().get(name)


def iterate_files(directory: Directory, prefix: str = "") -> Iterator[tuple[str, File | Directory]]:
    """Yields the path, after `prefix`, of each file below `directory` and of each subdirectory that cannot be listed.

    Raises:
        AuxbenchError: The directories are nested more than `MAX_DIRECTORY_DEPTH` deep.
    """
    if prefix.count("/") > MAX_DIRECTORY_DEPTH:
        raise AuxbenchError(
            f"{prefix} is nested more than {MAX_DIRECTORY_DEPTH} directories deep. "
            "Check for a symbolic link cycle, and remove the link."
        )
    for name, entry in directory.list_entries().items():
        if isinstance(entry, Directory) and entry.is_readable():
            yield from iterate_files(entry, f"{prefix}{name}/")
        else:
            yield prefix + name, entry


def has_image_below(directory: Directory) -> bool:
    """Returns whether `directory` or any directory below it contains an image."""
    return any(filter_images(entry for _, entry in iterate_files(directory) if isinstance(entry, File)))


def list_change_keys(entries: Mapping[str, object]) -> object:
    """Returns a (name, change key) pair for each of `entries`. The key is None for anything but a file."""
    return [(name, entry.get_change_key() if isinstance(entry, File) else None) for name, entry in entries.items()]


@dataclass(frozen=True)
class InMemoryDirectory(Directory):
    """A directory whose `entries` are already listed."""

    entries: dict[str, File | Directory]

    @override
    def list_entries(self) -> dict[str, File | Directory]:
        return self.entries


@dataclass(frozen=True)
class DiskFile(File):
    """The local file at `path`."""

    path: str  # constructing a Path takes longer than reading a small file

    @classmethod
    def from_path(cls, path: Path) -> DiskFile:
        """Creates the entry for the file at `path`."""
        return cls(path.name, str(path))

    @property
    @override
    def size(self) -> int:
        return os.path.getsize(self.path)

    @property
    @override
    def location(self) -> Path:
        return Path(self.path)

    @override
    def open(self) -> IO[bytes]:
        return open(self.path, "rb")

    @override
    def is_image(self) -> bool:
        with suppress(PermissionError):  # `isfile` excludes broken links, and pipes, which would block
            return has_image_suffix(self.name) or (os.path.isfile(self.path) and super().is_image())
        return False

    def is_broken_link(self) -> bool:
        """Returns whether the file is a symbolic link whose target does not exist."""
        return os.path.islink(self.path) and not os.path.exists(self.path)

    @override
    def get_change_key(self) -> object:
        return get_stat_signature(self.path) if os.access(self.path, os.R_OK) else None  # as `_get_entry_signature`


@dataclass(frozen=True)
class DiskDirectory(Directory):
    """The local directory at `path`."""

    path: str

    @override
    def list_entries(self) -> dict[str, File | Directory]:
        visible = sorted((entry.name, entry.path, _is_directory(entry)) for entry in self._iterate_visible_entries())
        return {
            name: DiskDirectory(name, path) if is_directory else DiskFile(name, path)
            for name, path, is_directory in visible
        }

    @override
    def has_image(self, min_count: int = 1) -> bool:
        with os.scandir(self.path) as entries:
            names = (entry.name for entry in entries if has_image_suffix(entry.name) and not is_hidden(entry.name))
            return _has_min_count(names, min_count) or super().has_image(min_count)

    @override
    def is_readable(self) -> bool:
        return os.access(self.path, os.R_OK | os.X_OK)

    @override
    def get_count_key(self) -> object:
        return get_stat_signature(self.path)

    @override
    def get_change_key(self) -> object:
        # Gives the same JSON as the base method, without constructing an object for each file.
        return sorted((entry.name, _get_entry_signature(entry)) for entry in self._iterate_visible_entries())

    @override
    def find_directory(self, name: str) -> Directory | None:
        path = os.path.join(self.path, name)
        directory = DiskDirectory(name, path)
        return directory if os.path.isdir(path) and directory.is_readable() else None

    def _iterate_visible_entries(self) -> Iterator[os.DirEntry[str]]:
        with os.scandir(self.path) as entries:
            yield from (entry for entry in entries if not is_hidden(entry.name))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises for a link to itself


def _get_entry_signature(entry: os.DirEntry[str]) -> tuple[int, int] | None:
    """Returns None for a directory, a broken link or an unreadable file, so that repairing it changes the key."""
    try:
        stat = entry.stat()
    except OSError:
        if entry.is_symlink():
            return None
        raise
    is_readable = stat.st_mode & _READABLE_BY_ALL == _READABLE_BY_ALL or os.access(entry, os.R_OK)
    return (stat.st_size, stat.st_mtime_ns) if is_readable and not entry.is_dir() else None
