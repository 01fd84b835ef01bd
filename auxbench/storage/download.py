"""Resumable HTTP downloads. A file gets its final name only after its checksum is verified."""

import os
import re
import time
from http import HTTPStatus
from itertools import chain
from pathlib import Path

import requests
import urllib3

from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import Progress, log
from auxbench.storage.files import hash_file, lock_path, wrap_write_errors

CONNECT_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 60
MAX_ATTEMPTS = 6  # in a row that add no bytes
INITIAL_RETRY_DELAY_SECONDS = 1.0
MAX_RETRY_AFTER_SECONDS = 120
CHUNK_BYTES = 1 << 16

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_HTML_START = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_QUOTA_TEXT = re.compile(rb"\bquota\b|too many users", re.IGNORECASE)


class DownloadError(AuxbenchError):
    """Reports that a server did not provide the file, so that another mirror is worth trying."""


class _AttemptError(Exception):
    """Reports why one request failed, whether a retry may succeed, and the delay that the server asked for."""

    def __init__(self, reason: str, *, is_transient: bool, retry_after_seconds: int = 0) -> None:
        super().__init__(reason)
        self.is_transient, self.retry_after_seconds = is_transient, retry_after_seconds


def resolve_url(url: str, file_name: str) -> str:
    """Returns `$AUXBENCH_MIRROR/<file_name>` if that variable is set, and otherwise `url`."""
    mirror = os.environ.get("AUXBENCH_MIRROR")
    return f"{mirror.rstrip('/')}/{file_name}" if mirror else url


def get_partial_path(destination: Path) -> Path:
    """Returns the file that holds the incomplete download of `destination`."""
    return destination.with_name(destination.name + ".part")


def download_file(url: str, destination: Path, checksum: str | None) -> Path:
    """Downloads a file unless it already exists. It resumes a partial download, and retries transient errors.

    Args:
        url: The source URL. If AUXBENCH_MIRROR is set, `$AUXBENCH_MIRROR/<destination name>` is used instead.
        destination: The path of the finished file.
        checksum: The expected `<algorithm>:<hex digest>`, such as `md5:9052...`, or None if the caller validates
            the content.

    Returns:
        `destination`.

    Raises:
        DownloadError: The download failed, or has another checksum.
        AuxbenchError: The existing file has another checksum, or the disk is full.
    """
    url = resolve_url(url, destination.name)
    with lock_path(destination.with_name(f".{destination.name}.lock")), wrap_write_errors(destination):
        if destination.exists():  # verified again, because the user may have copied it there
            if mismatch := _describe_checksum_mismatch(destination, checksum):
                raise AuxbenchError(f"{destination} has {mismatch}. Move or delete it.")
            return destination
        partial_path = get_partial_path(destination)
        log.info("Downloading %s to %s", url, destination.parent)
        _download_with_retries(url, partial_path, is_gzip_file=destination.suffix in (".gz", ".tgz"))
        if mismatch := _describe_checksum_mismatch(partial_path, checksum):
            partial_path.unlink()
            raise DownloadError(f"The download of {url} was discarded: it has {mismatch}.")
        return partial_path.replace(destination)


def _describe_checksum_mismatch(path: Path, checksum: str | None) -> str | None:
    if checksum is None:
        return None
    algorithm, _, expected_digest = checksum.partition(":")
    digest = hash_file(path, algorithm)
    return None if digest == expected_digest else f"the {algorithm} checksum {digest}, expected {expected_digest}"


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _download_with_retries(url: str, partial_path: Path, is_gzip_file: bool) -> None:
    """Retries with exponential backoff, which restarts whenever an attempt extends `partial_path`."""
    max_size, failure_count = _get_size(partial_path), 0
    while True:
        try:
            _download_remainder(url, partial_path, is_gzip_file, is_retry=failure_count > 0)
            return
        except _AttemptError as error:
            size = _get_size(partial_path)
            failure_count = 1 if size > max_size else failure_count + 1
            max_size = max(max_size, size)
            if not error.is_transient or failure_count >= MAX_ATTEMPTS:
                attempts_note = f", after {failure_count} attempts" if error.is_transient else ""
                raise DownloadError(f"Could not download {url} ({error}{attempts_note}).") from error
            delay_seconds = max(INITIAL_RETRY_DELAY_SECONDS * 2 ** (failure_count - 1), error.retry_after_seconds)
            log.info("The request failed (%s). Retrying in %g s", error, delay_seconds)
            time.sleep(delay_seconds)


def _download_remainder(url: str, partial_path: Path, is_gzip_file: bool, is_retry: bool) -> None:
    """Appends the rest of `url` to `partial_path`, or rewrites the file if the server ignores the Range header."""
    existing_size = _get_size(partial_path)
    headers = {"Range": f"bytes={existing_size}-", "Accept-Encoding": "identity"}
    timeout = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
    try:
        with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
            if existing_size and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # none remain
                return
            is_page = not response.ok or response.headers.get("Content-Type", "").startswith("text/html")
            # Some servers label a .gz file `Content-Encoding: gzip`, but its checksum is that of the compressed bytes.
            chunks = response.raw.stream(CHUNK_BYTES, decode_content=is_page or not is_gzip_file)
            first_chunk = next(chunks, b"")
            offset = existing_size if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            if is_page or (not offset and _HTML_START.match(first_chunk)):
                raise _make_page_error(response, first_chunk)
            total_size = offset + (response.raw.length_remaining or 0) + len(first_chunk)
            with (
                partial_path.open("ab" if offset else "wb") as stream,
                Progress("Downloading", total_size, "bytes", offset) as progress,
            ):
                for chunk in chain([first_chunk], chunks):
                    progress.advance(stream.write(chunk))
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise _make_connection_error(error, is_retry) from error


def _make_page_error(response: requests.Response, body: bytes) -> _AttemptError:
    """Returns the error for a `response` whose `body` is an error message or a web page, and not the file."""
    status = response.status_code
    if _QUOTA_TEXT.search(body):
        return _AttemptError("the host's download quota is exceeded, which can last 24 hours", is_transient=False)
    if response.ok:
        return _AttemptError("the response is a web page: a network login, or a removed file", is_transient=False)
    retry_after = response.headers.get("Retry-After", "")
    delay_seconds = int(retry_after) if retry_after.isdecimal() else 0
    if delay_seconds > MAX_RETRY_AFTER_SECONDS:
        return _AttemptError(f"HTTP {status}: the host asks to wait {delay_seconds:,} seconds", is_transient=False)
    reason = f"HTTP {status} {response.reason}".strip()
    return _AttemptError(reason, is_transient=status in _TRANSIENT_STATUSES, retry_after_seconds=delay_seconds)


def _make_connection_error(error: Exception, is_retry: bool) -> _AttemptError:
    cause = getattr(error.args[0], "reason", None) if error.args else None
    if isinstance(cause, urllib3.exceptions.NewConnectionError):
        # On a first attempt this usually means that the machine is offline, which no short wait will change.
        return _AttemptError("the host is unknown or refuses connections", is_transient=is_retry)
    if isinstance(error, requests.Timeout | urllib3.exceptions.TimeoutError):
        return _AttemptError("the request timed out", is_transient=True)
    if isinstance(error, requests.exceptions.SSLError | requests.exceptions.ProxyError | ValueError):
        return _AttemptError(f"{type(error).__name__}: {cause or error}", is_transient=is_retry)
    return _AttemptError("the connection was interrupted", is_transient=True)
