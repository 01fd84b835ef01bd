"""Utilities for stored files: atomic writes, format versions, fingerprints and locks."""

import errno
import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

import filelock
import platformdirs

from auxbench.errors import AuxbenchError, UsageError, get_first_line
from auxbench.runtime.progress import log
from auxbench.storage.remote_path import PathOrUrl

FORMAT_VERSION = 1

_NO_SPACE_CAUSES: dict[int | None, tuple[str, str]] = {  # the cause and the remedy, by errno
    errno.ENOSPC: ("the disk is full", "Free some space on it"),
    errno.EDQUOT: ("your disk quota is exceeded", "Free some space or raise the quota"),
    errno.EFBIG: ("the file size limit is exceeded", "Raise `ulimit -f` or use another file system"),
}
_NUMPY_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")  # `np.save` raises this without an errno


class DiskFullError(AuxbenchError, OSError):
    """Reports that a write failed for lack of space. Its arguments are the errno and the message."""

    @override
    def __str__(self) -> str:
        return str(self.strerror)


def compute_fingerprint(*parts: object) -> str:
    """Returns a 16-digit hex hash of `parts`, which must be JSON-serializable. Dict order does not affect it."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def sanitize_file_stem(name: str) -> str:
    """Returns the first 80 characters of `name`, with `_` for any that is unsafe in a file name."""
    return re.sub(r"[^\w-]", "_", name)[:80]


def hash_file(path: Path, algorithm: str) -> str:
    """Returns the hex digest of the file at `path`, using the hashlib `algorithm`."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def compute_sha256(path: Path) -> str:
    """Returns the SHA-256 hex digest of the file at `path`."""
    return hash_file(path, "sha256")


def get_stat_signature(path: Path | str) -> list[int]:
    """Returns [size, mtime in ns] of `path`, which changes when a file is rewritten or a directory's entries change."""
    stat = os.stat(path)  # noqa: PTH116
    return [stat.st_size, stat.st_mtime_ns]


def get_cache_directory() -> Path:
    """Returns AUXBENCH_CACHE if it is set, and otherwise the platform's user cache directory for auxbench."""
    return Path(os.environ.get("AUXBENCH_CACHE") or platformdirs.user_cache_dir("auxbench"))


def read_size_limit(variable_name: str, default_gb: float) -> int:
    """Returns a limit in bytes, from the gigabytes in the environment variable `variable_name` or from `default_gb`."""
    value = os.environ.get(variable_name, str(default_gb))
    try:
        return int(float(value) * 1e9)
    except ValueError, OverflowError:
        raise UsageError(f"{variable_name} must be a number of gigabytes, not {value!r}.") from None


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Converts a lack of space in the block to a `DiskFullError` that names `path`, a file or a directory."""
    try:
        yield
    except OSError as error:
        error_number = errno.ENOSPC if _NUMPY_SHORT_WRITE.search(str(error)) else error.errno
        if isinstance(error, DiskFullError) or error_number not in _NO_SPACE_CAUSES:
            raise
        cause, hint = _NO_SPACE_CAUSES[error_number]
        message = f"Cannot write to {path}: {cause}. {hint}, then run the same command to resume."
        raise DiskFullError(error_number, message) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds and deleted otherwise.

    Raises:
        DiskFullError: There is no space for the file.
    """
    # The token is random and not a process ID, because several machines may share the directory.
    partial_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial_path
            with partial_path.open("ab") as stream:
                os.fsync(stream.fileno())  # otherwise a power failure could persist the rename but not the content
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, stem: str = "") -> None:
    """Deletes the temporary files that a killed `write_atomically` left in `directory` for names starting with `stem`.

    The caller must hold the lock on those files.
    """
    for partial_path in directory.glob(f".{stem}*.{'[0-9a-f]' * 8}.partial"):
        partial_path.unlink(missing_ok=True)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Holds an inter-process lock on the lock file `path`, waiting for it with no timeout."""
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            log.info("Waiting for another auxbench command to release the lock %s", path)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = 2) -> None:
    """Writes `content` and a `format_version` key to `path` atomically, as JSON formatted with `indent`."""
    with write_atomically(path) as partial_path:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=indent)
        partial_path.write_text(text + "\n", "utf-8")


def read_json(
    path: Path, hint: str = "Delete it and rerun the command that created it.", max_version: int = FORMAT_VERSION
) -> dict[str, Any]:
    """Returns the content that `write_json` wrote to `path`, in a format version of at most `max_version`.

    If the file is unreadable, the error ends with `hint`.
    """
    with wrap_read_errors(path, hint, AttributeError, RecursionError):
        content: dict[str, Any] = json.loads(path.read_bytes())
        check_format_version(content.pop("format_version"), path, max_version)
    return content


def check_format_version(version: int, path: PathOrUrl, max_version: int = FORMAT_VERSION) -> None:
    """Raises AuxbenchError if `version`, which was read from `path`, is newer than `max_version`."""
    if version > max_version:
        raise AuxbenchError(
            f"{path} has format version {version}, but this release supports versions up to {max_version}. "
            "Upgrade auxbench."
        )


@contextmanager
def wrap_read_errors(path: PathOrUrl, hint: str, *extra_error_types: type[Exception]) -> Iterator[None]:
    """Converts I/O and parsing errors in the block to an AuxbenchError.

    Args:
        path: The file being read, which the message names.
        hint: A sentence that tells the user how to fix the file.
        *extra_error_types: Exception types to convert in addition to the common built-in ones.
    """
    error_types: tuple[type[Exception], ...] = (OSError, ValueError, KeyError, TypeError, EOFError, *extra_error_types)
    try:
        yield
    except error_types as error:
        if getattr(error, "errno", None) in _NO_SPACE_CAUSES:  # a write failed, not this read
            raise
        reason = getattr(error, "strerror", None) or get_first_line(error, 200)
        raise AuxbenchError(f"Cannot read {path}: {reason}. {hint}") from error
