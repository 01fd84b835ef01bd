"""Counts the images of each class, and caches the counts until the source changes."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import Progress
from auxbench.sources.class_source import ClassSource, SequentialArchive
from auxbench.storage.files import compute_fingerprint, get_cache_directory, read_json, wrap_write_errors, write_json
from auxbench.storage.remote_path import PathOrUrl

COUNT_VERSION = 2  # increase it when the files that count as images change


def _get_cache_path(*key: object) -> Path:
    return get_cache_directory() / "counts" / f"{compute_fingerprint(COUNT_VERSION, key)}.json"


def _read_cached_counts(cache_path: Path) -> dict[str, int] | None:
    with suppress(AuxbenchError):  # a missing or corrupt file is a cache miss
        return dict(read_json(cache_path)["counts"])
    return None


def count_images(source_index: Mapping[str, list[ClassSource]], roots: Sequence[PathOrUrl]) -> dict[str, int]:
    """Returns the image count of each class in `source_index`, cached under the `roots` that it was scanned from."""
    cache_path = _get_cache_path([str(root.resolve()) for root in roots])
    cached_counts = _read_cached_counts(cache_path) or {}
    cache_keys = {
        (name, index): compute_fingerprint(index, source.relative_path, count_key)
        for name, sources in source_index.items()
        for index, source in enumerate(sources)
        if (count_key := source.get_count_key()) is not None
    }
    cache_misses = [(name, index) for (name, index), key in cache_keys.items() if key not in cached_counts]
    try:
        with Progress("Counting images", len(cache_misses), "classes") as progress:
            for name, index in cache_misses:
                cached_counts[cache_keys[name, index]] = source_index[name][index].count_images()
                progress.advance()
    finally:  # an interrupted run keeps the counts that it finished
        if cache_misses:
            current_counts = {key: cached_counts[key] for key in cache_keys.values() if key in cached_counts}
            write_json(cache_path, {"counts": current_counts}, indent=None)
    return {
        name: sum(
            cached_counts[cache_keys[name, index]] if (name, index) in cache_keys else source.count_images()
            for index, source in enumerate(sources)
        )
        for name, sources in source_index.items()
    }


def _get_archive_cache_path(archive: SequentialArchive) -> Path:
    return _get_cache_path([str(file.location) for file in archive.files], archive.get_count_key())


def read_cached_archive_counts(archive: SequentialArchive) -> dict[str, int] | None:
    """Returns the cached image count of each label in `archive`, or None on a cache miss."""
    return _read_cached_counts(_get_archive_cache_path(archive))


def count_archive_images(archive: SequentialArchive) -> dict[str, int]:
    """Returns the image count of each label in `archive`, which is read only on a cache miss."""
    if (counts := read_cached_archive_counts(archive)) is None:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        with (
            wrap_write_errors(get_cache_directory()),
            tempfile.TemporaryDirectory(prefix="counting-", dir=get_cache_directory()) as scratch_directory,
        ):
            counts = dict(sorted(archive.count_images(Path(scratch_directory)).items()))
        write_json(_get_archive_cache_path(archive), {"counts": counts}, indent=None)
    return counts
