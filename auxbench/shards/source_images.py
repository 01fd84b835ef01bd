"""Reads and prepares the images of a class's sources.

A skip is cached with its shard, so only a fault of the file itself is a skip. A transient failure, such as a network
error or a file that is deleted during the run, is raised, and the next run repeats the class.
"""

import errno
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from auxbench.errors import AuxbenchError
from auxbench.shards.images import UNKNOWN_FORMAT_REASON, Pixels, PreparedImage, UnusableImageError, prepare_image
from auxbench.shards.jobs import ShardJob
from auxbench.sources.class_source import ImageContent, join_relative_path
from auxbench.sources.tree import Directory, DiskDirectory, DiskFile, File
from auxbench.storage.image_formats import (
    IMAGE_SUFFIXES,
    RAW_SUFFIXES,
    SIGNATURE_BYTES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    detect_image_format,
)

MAX_FILE_BYTES = 256 << 20
SMALL_FILE_BYTES = 64 << 10  # reading this much of an archive member is faster than opening it as a stream
# Shard metadata stores the following reasons and is compared with them, so their text must not change.
NESTED_IMAGE_REASON = "an image in a subdirectory of the class directory"
PERMISSION_REASON = "permission denied"
NON_IMAGE_REASON = "not an image file"
_NON_IMAGE_REASONS = (
    NON_IMAGE_REASON,
    "a folder inside a class folder is not read",  # written by 0.2.0
    "its name is not that of an image file",  # written by 0.2.0
)


def is_unread_image(reason: str) -> bool:
    """Returns whether a file that was skipped for `reason` counts towards `--max-skipped`. A README does not."""
    return reason not in _NON_IMAGE_REASONS


def iterate_source_images(job: ShardJob, skipped_files: list[tuple[str, str]]) -> Iterator[tuple[str, PreparedImage]]:
    """Yields each readable image of `job` with its source name, and adds any other file to `skipped_files`."""
    contents: dict[str, ImageContent | Directory] = {}
    for source_number, source in enumerate(job.sources, 1):
        for name, content in source.list_contents().items():
            source_name = make_source_name(source.relative_path, name)
            if source_name in contents:  # two pools may contain the same relative path
                source_name = f"{source_number}:{source_name}"
            contents[source_name] = content
    for source_name in job.subset.select_files(list(contents)) if job.subset else contents:
        if isinstance(content := contents[source_name], Directory):
            skipped_files += _list_nested_files(content, source_name)
            continue
        try:
            image = prepare_image(load_content(content), job.image_size)
        except UnusableImageError as error:
            skipped_files.append((source_name, str(error)))
        except MemoryError as error:
            raise AuxbenchError(
                f"Out of memory while decoding {source_name}. Lower --workers, and run the command again."
            ) from error
        else:
            yield source_name, image


def load_content(content: ImageContent | Directory, ignore_suffix: bool = False) -> bytes | Pixels:
    """Returns the file bytes or the pixels of one entry of a class source.

    A file without an image suffix is read only if it starts with an image signature.

    Args:
        content: A file to read, or bytes or pixels to return unchanged.
        ignore_suffix: Whether a file with neither an image suffix nor a signature counts as an unread image.

    Raises:
        UnusableImageError: `content` is not an image, is a broken link, is too large or may not be read.
            `is_unread_image` classifies the message.
    """
    if isinstance(content, Directory):
        raise UnusableImageError(NON_IMAGE_REASON)
    if not isinstance(content, File):
        return content
    with _convert_permanent_errors(content):
        _check_is_image(content, ignore_suffix)
        if (size := content.size) > MAX_FILE_BYTES:
            raise UnusableImageError(f"over the limit of {MAX_FILE_BYTES >> 20} MiB")
        return content.read() if size else b""  # a named pipe has size 0, and opening it would block


def _check_is_image(file: File, ignore_suffix: bool = False) -> None:
    """Raises `UnusableImageError` unless `file` has the suffix or the signature of a supported format."""
    name = file.name.lower()
    if name.endswith(IMAGE_SUFFIXES):
        return
    image_format = detect_image_format(_read_header(file))
    if name.endswith(RAW_SUFFIXES) and image_format in (None, "TIFF"):
        raise UnusableImageError("a camera RAW file, which must be exported as JPEG")
    if not image_format:
        is_image = ignore_suffix or name.endswith(UNSUPPORTED_IMAGE_SUFFIXES)
        raise UnusableImageError(UNKNOWN_FORMAT_REASON if is_image else NON_IMAGE_REASON)


def _read_header(file: File) -> bytes:
    if (size := file.size) <= SMALL_FILE_BYTES:
        return file.read() if size else b""
    with file.open() as stream:
        return stream.read(SIGNATURE_BYTES)


@contextmanager
def _convert_permanent_errors(entry: File | Directory) -> Iterator[None]:
    """Converts an error that reading `entry` would raise on every run to `UnusableImageError`."""
    try:
        yield
    except OSError as error:
        if isinstance(entry, DiskFile | DiskDirectory):
            if isinstance(error, PermissionError):
                raise UnusableImageError(PERMISSION_REASON) from error
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) and Path(entry.path).is_symlink():
                raise UnusableImageError("a broken link") from error
        raise
    except AuxbenchError as error:
        if isinstance(error.__cause__, zipfile.BadZipFile | zlib.error):
            raise UnusableImageError("a corrupt archive member") from error
        raise


def _list_nested_files(directory: Directory, source_name: str) -> Iterator[tuple[str, str]]:
    """Yields the source name and skip reason of each file below `directory`, which is inside a class directory."""
    pending: list[tuple[str, File | Directory]] = [(source_name, directory)]
    # The class directory counts as visited, so that a link to it does not report its images as unread.
    visited_paths = {os.path.realpath(Path(directory.path).parent)} if isinstance(directory, DiskDirectory) else set()
    while pending:
        name, entry = pending.pop()
        if isinstance(entry, DiskDirectory):
            if (real_path := os.path.realpath(entry.path)) in visited_paths:
                continue
            visited_paths.add(real_path)
        try:
            with _convert_permanent_errors(entry):
                if isinstance(entry, Directory):
                    children = entry.list_entries().items()
                    pending += [(make_source_name(name, key), child) for key, child in reversed(children)]
                    continue
                _check_is_image(entry)
        except UnusableImageError as error:
            yield name, str(error)
        else:
            yield name, NESTED_IMAGE_REASON


def make_source_name(parent: str, name: str) -> str:
    """Returns the path of `name` in the directory `parent`, with undecodable bytes escaped for storage."""
    return join_relative_path(parent, name).encode(errors="backslashreplace").decode()
