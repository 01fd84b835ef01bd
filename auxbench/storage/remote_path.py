"""Remote paths, such as `s3://bucket/pool`, accessed through fsspec."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote
lazy from concurrent.futures import Executor, ThreadPoolExecutor

lazy import fsspec
lazy import tenacity

from auxbench.errors import AuxbenchError, UsageError

MAX_ATTEMPTS = 8
INITIAL_RETRY_DELAY_SECONDS = 0.25  # doubles after each attempt, for a total of about 30 seconds
MAX_CONCURRENT_REQUESTS = 16
UNSAFE_PROTOCOLS = ("reference", "dask")  # these file systems evaluate templates and pickles
VERSION_KEYS = (
    *("ETag", "etag", "md5Hash", "Content-MD5", "blob_id"),
    *("Last-Modified", "LastModified", "last_modified", "mtime"),
)


@dataclass(frozen=True)
class RemoteStat:
    """A remote file's `size` in bytes, and a `version` that changes when the file is rewritten."""

    size: int
    version: str

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> Self:
        """Creates an instance from fsspec's `info` dict. The version is its first non-empty `VERSION_KEYS` value."""
        return cls(info["size"], str(next(filter(None, map(info.get, VERSION_KEYS)), "")))


@dataclass(frozen=True)
class RemotePath:
    """A `url` with the subset of the `Path` interface that sources use. Requests are retried on transient errors."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(f"{self.url}/{quote(name) if self._is_http else name}")

    @property
    def name(self) -> str:
        """The last path component, percent-decoded for HTTP."""
        name = self.url.rpartition("/")[2]
        return unquote(name) if self._is_http else name

    def resolve(self) -> Self:
        """Returns this path, since a URL is already absolute."""
        return self

    def exists(self) -> bool:
        """Returns whether a file or directory exists at the URL."""
        return self._fetch_info() is not None

    def is_dir(self) -> bool:
        """Returns whether the URL is a directory. An HTML page is treated as a directory listing."""
        info = self._fetch_info() or {}
        return bool(info.get("type") == "directory" or info.get("mimetype") == "text/html")

    def get_stat(self) -> RemoteStat | None:
        """Returns the size and version of the file, or None if it does not exist."""
        if (info := self._fetch_info()) and info["size"] is None:
            raise AuxbenchError(
                f"The server does not report the size of {self}. Copy the file to a local disk and pass that path."
            )
        return RemoteStat.from_info(info) if info else None

    def list_entries(self) -> dict[str, RemoteStat | bool]:
        """Lists the directory.

        Returns:
            By entry name: True for a directory, a `RemoteStat` for a file, or False for a file whose size is not in
            the listing.
        """

        def request_listing(file_system: Any, path: str) -> dict[str, RemoteStat | bool]:
            file_system.invalidate_cache()
            entries: dict[str, RemoteStat | bool] = {}
            for info in file_system.ls(f"{path}/", detail=True):
                name = info["name"].removeprefix(path).strip("/")
                if not name or "/" in name or (self._is_http and re.search(r"[?#]", name)):
                    continue  # not a direct child, or a link with a query or fragment
                name = unquote(name) if self._is_http else name
                is_directory = info["type"] == "directory"
                has_stat = not is_directory and info["size"] is not None
                entries[name] = RemoteStat.from_info(info) if has_stat else is_directory
            return entries

        return self.run_request(request_listing)

    def read_range(self, start: int, length: int) -> bytes:
        """Returns up to `length` bytes from the offset `start`."""
        # The hub's file system would fetch 5 MB beyond each range.
        options = {"start": start, "end": start + length} | ({"cache_type": "none"} if self.url[:3] == "hf:" else {})
        data: bytes = self.run_request(lambda file_system, path: file_system.cat_file(path, **options))
        if len(data) > length:
            raise AuxbenchError(
                f"The server ignored the byte range requested from {self}. Use a server that supports range requests."
            )
        return data

    def run_request[T](self, request: Callable[[Any, str], T], verb: str = "read") -> T:
        """Returns `request(file_system, path)`, retrying transient errors with exponential backoff.

        Args:
            request: A function of the fsspec file system and this URL's path within it.
            verb: The operation, as the error message names it: "Cannot <verb> <url>".

        Raises:
            AuxbenchError: The error is permanent, or `MAX_ATTEMPTS` attempts failed.
        """
        protocol, host = self.url.partition("://")[0], self.url.split("/")[2]
        file_system = _get_file_system(protocol, host, os.getpid())
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient_error),
            stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
            wait=tenacity.wait_exponential(INITIAL_RETRY_DELAY_SECONDS),
            reraise=True,
        )
        try:
            return retrying(request, file_system, file_system._strip_protocol(self.url))
        except Exception as error:  # each file system raises different exception types
            reason = str(error.__cause__ or error) or type(error).__name__
            raise AuxbenchError(
                f"Cannot {verb} {self}: {reason}. Check the URL, the network and your credentials, then run the same "
                "command to resume."
            ) from error

    @property
    def _is_http(self) -> bool:
        return self.url.startswith(("http:", "https:"))

    def _fetch_info(self) -> dict[str, Any] | None:
        def request_info(file_system: Any, path: str) -> dict[str, Any] | None:
            file_system.invalidate_cache()
            try:
                return dict(file_system.info(path))
            except FileNotFoundError as error:
                if _is_transient_error(error):
                    raise
                return None

        return self.run_request(request_info)


PathOrUrl = Path | RemotePath


def is_url(text: str) -> bool:
    """Returns whether `text` starts with a URL scheme."""
    return bool(re.match(r"[a-zA-Z][\w+.:-]+://", text))


def parse_location(location: str | PathOrUrl, base_directory: Path | None = None) -> PathOrUrl:
    """Parses `location` as a URL or a local path. A relative path is joined to `base_directory`, if there is one.

    Raises:
        UsageError: The URL is chained, has a protocol that can execute code, or contains a password.
    """
    text = str(location)
    if not is_url(text) or text.startswith("file://"):
        return (base_directory or Path()) / Path(text.removeprefix("file://")).expanduser()
    if "::" in text or text.lower().startswith(UNSAFE_PROTOCOLS):
        raise UsageError(f"{text} is a chained URL, or its protocol can run code. Pass the direct URL of the files.")
    if re.match(r"[^/]*//[^/@]*:[^/]*@", text):  # the message omits the URL, so as not to print the password
        raise UsageError(
            "A URL must not contain a password, because URLs are saved in the workspace. Put the password in fsspec's "
            "configuration."
        )
    return RemotePath(re.sub(r"(?<=[^/:])/+$", "", text))


def split_fragment(location: PathOrUrl) -> tuple[PathOrUrl, str | None]:
    """Splits `PATH#FRAGMENT`. The fragment is None if there is none, or if `#` is part of an existing file's name."""
    path, separator, fragment = str(location).rpartition("#")
    if not (separator and path and fragment) or (isinstance(location, Path) and location.exists()):
        return location, None
    return (Path(path) if isinstance(location, Path) else RemotePath(path.rstrip("/"))), fragment


def map_concurrently[T, R](request: Callable[[T], R], items: Iterable[T]) -> Iterable[R]:
    """Calls `request` on each of `items` in a shared thread pool, and returns the results in order."""
    return _get_thread_pool(os.getpid()).map(request, items)


@cache  # keyed by process ID, because threads do not survive a fork
def _get_thread_pool(process_id: int) -> Executor:
    return ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)


@cache  # keyed by process ID, because connections do not survive a fork
def _get_file_system(protocol: str, host: str, process_id: int) -> Any:
    try:
        return fsspec.url_to_fs(f"{protocol}://{host}", skip_instance_cache=True)[0]
    except (ImportError, ValueError) as error:
        raise AuxbenchError(f"{protocol}:// URLs cannot be opened: {error}.") from error


def _is_transient_error(error: BaseException) -> bool:
    """Returns whether a request that raised `error` should be retried."""
    # fsspec raises FileNotFoundError for an unresponsive web server too, so inspect the cause.
    cause = error.__cause__ or error
    http_status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(http_status, int):
        return http_status >= 500 or http_status == 429
    is_permanent = isinstance(error, FileNotFoundError | PermissionError) or not isinstance(error, Exception)
    return not is_permanent or type(cause).__module__.startswith("aiohttp")
