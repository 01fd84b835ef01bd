"""Lists the files and directories of a source that belong to no class, so that nothing is left out silently."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from auxbench.errors import format_truncated_list
from auxbench.runtime.progress import log
from auxbench.sources.archives import ARCHIVE_SUFFIXES
from auxbench.sources.class_source import ScanItem, join_relative_path
from auxbench.sources.tree import Directory, DiskFile, File, has_image_suffix

NON_IMAGE_REASON = "not an image"

_is_log_suppressed = ContextVar("is_log_suppressed", default=False)


@dataclass(frozen=True)
class UnusedEntry:
    """A file or directory at `path`, relative to its source, that is not read because of `reason`."""

    path: str
    reason: str


def list_unused_entries(root: Directory, items: Iterable[ScanItem]) -> list[UnusedEntry]:
    """Returns the entries under `root` that none of `items` reads. A wholly unused directory is one entry."""
    used_paths = {path for item in items for path in item.list_used_paths()}
    ancestors: set[str] = set()
    for path in used_paths:
        while (path := path.rpartition("/")[0]) and path not in ancestors:
            ancestors.add(path)

    def iterate_entries(directory: Directory, relative_path: str) -> Iterator[UnusedEntry]:
        for name, entry in directory.list_entries().items():
            if (path := join_relative_path(relative_path, name)) in used_paths:
                continue
            if isinstance(entry, Directory) and path in ancestors:
                yield from iterate_entries(entry, path)
            else:
                yield UnusedEntry(path, describe_unused_entry(entry))

    return [] if "" in used_paths else list(iterate_entries(root, ""))


def describe_unused_entry(entry: File | Directory) -> str:
    """Returns the reason why `entry`, which belongs to no class, is not read."""
    if isinstance(entry, Directory):
        if not entry.is_readable():
            return "a directory that cannot be listed"
        return "a directory of images with no class" if entry.has_image() else "a directory with no class"
    if isinstance(entry, DiskFile) and entry.is_broken_link():
        return "a broken link"
    if entry.name.lower().endswith(ARCHIVE_SUFFIXES):
        return "an archive that is not read"
    return "an image with no class" if has_image_suffix(entry.name) or entry.is_image() else NON_IMAGE_REASON


@contextmanager
def suppress_unused_entry_log() -> Iterator[None]:
    """Disables `log_unused_entries` in a block or function that scans a source again, or only to detect changes."""
    with _is_log_suppressed.set(True):
        yield


def log_unused_entries(source_name: object, entries: Sequence[UnusedEntry]) -> None:
    """Logs the number and the first paths of the `entries` of the source `source_name`, in one line for each reason."""
    if _is_log_suppressed.get():
        return
    paths_by_reason: dict[str, list[str]] = {}
    for entry in entries:
        paths_by_reason.setdefault(entry.reason, []).append(entry.path)
    for reason, paths in paths_by_reason.items():
        level = logging.INFO if reason == NON_IMAGE_REASON else logging.WARNING
        log.log(
            level, "Skipped in %s, %s (%s): %s", source_name, reason, f"{len(paths):,}", format_truncated_list(paths)
        )
