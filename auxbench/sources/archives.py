"""Presents uncompressed tar and zip archives as directory trees.

Members are read directly from the archive, and a member name is never used as a path on disk.
"""

import io
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, Literal, override

from auxbench.sources.tree import Directory, File, InMemoryDirectory, has_image_suffix, is_hidden
from auxbench.storage.files import wrap_read_errors
from auxbench.storage.image_formats import SIGNATURE_BYTES, has_image_signature
from auxbench.storage.remote_path import PathOrUrl

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip")
GZIP_SIGNATURE = b"\x1f\x8b"
MAX_MEMBER_DEPTH = 32  # parent directories of a member
MAX_HEADER_BYTES = 1 << 20
MAX_UNCHECKED_MEMBER_BYTES = 256 << 20
MAX_EXPANSION_RATIO = 100  # member size / archive size, for members over MAX_UNCHECKED_MEMBER_BYTES


def check_decompressed_size(member_name: str, size: int, archive: File) -> None:
    """Raises ValueError if `member_name`, at `size` bytes decompressed, is implausibly large for `archive`."""
    if size > MAX_UNCHECKED_MEMBER_BYTES and size > MAX_EXPANSION_RATIO * archive.size:
        raise ValueError(
            f"member {member_name[:80]} would decompress to {size:,} bytes, "
            f"over {MAX_EXPANSION_RATIO} times the archive size"
        )


def wrap_archive_errors(file: File) -> AbstractContextManager[None]:
    """Returns a context manager that converts archive errors to an AuxbenchError naming `file`."""
    hint = "Download it again, or remove it from the source."
    return wrap_read_errors(file.location, hint, tarfile.TarError, zipfile.BadZipFile, zlib.error, RuntimeError)


def split_member_path(member_path: str) -> list[str]:
    """Splits `member_path` into components, or returns an empty list if any component is hidden.

    Backslashes are separators too, because some Windows tools write them.
    """
    parts = [part for part in member_path.replace("\\", "/").split("/") if part not in ("", ".")]
    if len(parts) > MAX_MEMBER_DEPTH + 1:
        raise ValueError(f"a member is nested over {MAX_MEMBER_DEPTH} directories deep")
    return [] if any(map(is_hidden, parts)) else parts


@dataclass(frozen=True)
class TarMember(File):
    """A file stored as `length` bytes at `offset` in the uncompressed tar `archive`."""

    archive: File
    offset: int
    length: int

    @property
    @override
    def size(self) -> int:
        return self.length

    @property
    @override
    def location(self) -> PathOrUrl:
        return self.archive.location / self.name

    @override
    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        member = tarfile.TarInfo(self.name)
        member.offset_data, member.size = self.offset, self.length
        with self.archive.open() as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            yield tarfile.ExFileObject(archive, member)

    @override
    def read(self) -> bytes:
        return self.read_header(self.length)

    @override
    def read_header(self, length: int) -> bytes:
        archive, offset = self.archive, self.offset
        while isinstance(archive, TarMember):  # for nested tars, seek once in the outermost file
            offset, archive = offset + archive.offset, archive.archive
        with archive.open() as stream:
            stream.seek(offset)
            return stream.read(min(length, self.length))

    @override
    def get_change_key(self) -> object:
        return self.archive.get_change_key()


def list_tar_members(file: File) -> dict[str, TarMember]:
    """Returns the files and links of the uncompressed tar `file`, by path, in archive order.

    A link to anything but a file in the archive becomes an empty file, so that it is reported instead of left out.
    """
    members: dict[str, TarMember] = {}
    link_targets: dict[str, str] = {}
    with wrap_archive_errors(file), file.open() as stream, open_tar(stream) as archive:
        for member in iterate_members(archive, file):
            if not (parts := split_member_path(member.name)):
                continue
            if member.isfile():
                members["/".join(parts)] = TarMember(parts[-1], file, member.offset_data, member.size)
            elif member.islnk() and (target := members.get("/".join(split_member_path(member.linkname)))):
                members["/".join(parts)] = TarMember(parts[-1], file, target.offset, target.length)
            elif member.islnk() or member.issym():
                members["/".join(parts)] = TarMember(parts[-1], file, member.offset_data, 0)
                link_targets["/".join(parts)] = posixpath.normpath(posixpath.join(*parts[:-1], member.linkname))
        # tarfile mistakes truncation at a header for the end of the archive, so check for the end-of-archive block.
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the archive is truncated")
    for path, target_path in link_targets.items():
        if target := members.get(target_path):
            members[path] = TarMember(members[path].name, file, target.offset, target.length)
    return members


class _SizeLimitedTarInfo(tarfile.TarInfo):
    """Rejects oversized long-name and pax headers, which tarfile reads into memory in full."""

    __slots__ = ()

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in b"LKxgX" and self.size > MAX_HEADER_BYTES:
            raise ValueError(f"a member header is larger than {MAX_HEADER_BYTES >> 20} MiB")
        return super()._proc_member(archive)  # type: ignore[misc,no-any-return]


def open_tar(stream: IO[bytes] | io.BufferedIOBase, mode: Literal["r:", "r:*"] = "r:") -> tarfile.TarFile:
    """Opens `stream` as a tar with a limit on header size. With `mode` "r:*" it may be compressed."""
    return tarfile.open(fileobj=stream, mode=mode, tarinfo=_SizeLimitedTarInfo)


def iterate_members(archive: tarfile.TarFile, file: File) -> Iterator[tarfile.TarInfo]:
    """Yields the members of `archive`, checking the size of each against that of `file`, which it was opened from."""
    while member := archive.next():
        check_decompressed_size(member.name, member.size, file)
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile would otherwise cache millions of headers
        yield member


def list_first_paths(file: File, count: int = 8, *, images_only: bool = False) -> list[list[str]]:
    """Returns the path components of the first `count` files in the tar `file`, which may be compressed.

    With `images_only`, those of them that are not images are omitted.
    """
    with wrap_archive_errors(file), file.open() as stream, open_tar(stream, "r:*") as archive:
        members = (member for member in iterate_members(archive, file) if member.isfile())
        return [
            split_member_path(member.name)
            for member in islice((member for member in members if split_member_path(member.name)), count)
            if not images_only
            or has_image_suffix(member.name)
            or has_image_signature(tarfile.ExFileObject(archive, member).read(SIGNATURE_BYTES))
        ]


@lru_cache(maxsize=4)  # `change_key` is only part of the cache key, so that a modified file is reopened
def _open_zip(file: File, change_key: str) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file.location if isinstance(file.location, Path) else file.open().__enter__())
    for member in archive.infolist():
        check_decompressed_size(member.filename, member.file_size, file)
    return archive


@lru_cache(maxsize=1)  # a tar inside a zip is opened once for each of its images
def _read_zip_member(file: File, change_key: str, member_path: str) -> bytes:
    archive = _open_zip(file, change_key)
    with archive.open(member_path) as stream:
        # Without a size argument, read() decompresses all the data, whatever size the header declares.
        return stream.read(archive.getinfo(member_path).file_size + 1)


@dataclass(frozen=True)
class ZipMember(File):
    """The file at `member_path` in the zip `archive`, which is `length` bytes when decompressed."""

    archive: File
    archive_change_key: str
    member_path: str
    length: int

    @property
    @override
    def size(self) -> int:
        return self.length

    @property
    @override
    def location(self) -> PathOrUrl:
        return self.archive.location / self.member_path

    @override
    def open(self) -> IO[bytes]:
        with wrap_archive_errors(self):
            return io.BytesIO(_read_zip_member(self.archive, self.archive_change_key, self.member_path))

    @override
    def read_header(self, length: int) -> bytes:
        with (
            wrap_archive_errors(self),
            _open_zip(self.archive, self.archive_change_key).open(self.member_path) as stream,
        ):
            return stream.read(length)

    @override
    def get_change_key(self) -> object:
        return self.archive_change_key


def list_zip_members(file: File) -> dict[str, ZipMember]:
    """Returns the files of the zip `file`, by path, in archive order."""
    change_key = str(file.get_change_key())
    members: dict[str, ZipMember] = {}
    with wrap_archive_errors(file):
        for info in _open_zip(file, change_key).infolist():
            if not info.is_dir() and (parts := split_member_path(info.filename)):
                members["/".join(parts)] = ZipMember(parts[-1], file, change_key, info.filename, info.file_size)
    return members


def open_archive(file: File) -> Directory | None:
    """Returns the contents of `file` if it is a zip or an uncompressed tar, and None otherwise."""
    header, name = file.read_header(tarfile.BLOCKSIZE), str(file.location)
    if header[257:262] == b"ustar" or (name.lower().endswith(".tar") and not header.startswith(GZIP_SIGNATURE)):
        return build_directory_tree(name, list_tar_members(file).items())
    if header.startswith(zipfile.stringFileHeader):  # type: ignore[attr-defined]
        return build_directory_tree(name, list_zip_members(file).items())
    return None


def build_directory_tree(name: str, members: Iterable[tuple[str, File]]) -> Directory:
    """Builds an in-memory directory called `name` from `members`, which are (path, file) pairs."""
    root = InMemoryDirectory(name, {})
    for parts, file in sorted(((path.split("/"), file) for path, file in members), key=lambda pair: pair[0]):
        directory = root
        for part in parts[:-1]:
            if not isinstance(subdirectory := directory.entries.get(part), InMemoryDirectory):
                subdirectory = directory.entries[part] = InMemoryDirectory(part, {})
            directory = subdirectory
        directory.entries[parts[-1]] = file
    return root
