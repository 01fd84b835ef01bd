"""`File` and `Directory` implementations for fsspec URLs."""

import io
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import IO, Any, cast, override

from auxbench.errors import AuxbenchError
from auxbench.sources.tree import Directory, File, is_hidden
from auxbench.storage.remote_path import RemotePath, RemoteStat

BLOCK_BYTES = 1 << 20
MAX_CACHED_BLOCKS = 256  # enough for one class tar, whose images are read in name order and not in archive order


@dataclass(frozen=True)
class RemoteFile(File):
    """The file at `path`. If a directory listing supplied `listed_stat`, no request is needed for its metadata."""

    path: RemotePath
    listed_stat: RemoteStat | None = None

    @cached_property
    def stat(self) -> RemoteStat:
        """The size and version of the file, requested at most once."""
        if stat := self.listed_stat or self.path.get_stat():
            return stat
        raise AuxbenchError(f"{self.path} is listed but does not exist. Restore it, or run the command again.")

    @property
    @override
    def size(self) -> int:
        return self.stat.size

    @property
    @override
    def location(self) -> RemotePath:
        return self.path

    @override
    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_BlockReader(self.path, self.stat))

    @override
    def open_unbuffered(self) -> IO[bytes]:
        return cast(IO[bytes], _RangeReader(self.path, self.stat))

    @override
    def get_change_key(self) -> object:
        return [self.stat.size, self.stat.version]


@dataclass(frozen=True)
class RemoteDirectory(Directory):
    """The directory at `path`."""

    path: RemotePath

    @override
    def list_entries(self) -> dict[str, File | Directory]:
        entries: dict[str, File | Directory] = {}
        for name, stat_or_is_directory in sorted(self.path.list_entries().items()):
            if is_hidden(name):
                continue
            if stat_or_is_directory is True:
                entries[name] = RemoteDirectory(name, self.path / name)
            else:
                entries[name] = RemoteFile(name, self.path / name, stat_or_is_directory or None)
        return entries


def _read_range(path: RemotePath, stat: RemoteStat, start: int, max_length: int) -> bytes:
    length = min(max_length, stat.size - start)
    data = path.read_range(start, length)
    if len(data) < length:
        raise AuxbenchError(f"{path} changed while it was being read. Run the command again.")
    return data


@lru_cache(maxsize=MAX_CACHED_BLOCKS)
def _read_block(path: RemotePath, stat: RemoteStat, block_index: int) -> bytes:
    return _read_range(path, stat, block_index * BLOCK_BYTES, BLOCK_BYTES)


class _RangeReader(io.RawIOBase):
    """Seekable stream that makes one request for each read."""

    def __init__(self, path: RemotePath, stat: RemoteStat) -> None:
        self._path, self._stat, self._position = path, stat, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origin = (0, self._position, self._stat.size)[whence]  # SEEK_SET, SEEK_CUR, SEEK_END
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self._stat.size or not buffer:
            return 0
        data = self._fetch_bytes(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch_bytes(self, max_length: int) -> bytes:
        return _read_range(self._path, self._stat, self._position, max_length)


class _BlockReader(_RangeReader):
    """Seekable stream that requests and caches whole blocks, so that a dropped connection repeats only one block."""

    @override
    def _fetch_bytes(self, max_length: int) -> bytes:
        block_index, start = divmod(self._position, BLOCK_BYTES)
        return _read_block(self._path, self._stat, block_index)[start : start + max_length]
