"""Replaces deferred class sources with extracted ones, reading each sequential archive once."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from auxbench.sources.class_source import ClassSource, DeferredClassSource, SequentialArchive, normalize_class_name


def extract_deferred_sources(
    source_index: Mapping[str, list[ClassSource]], scratch_directory: Path
) -> Iterator[tuple[str, list[ClassSource]]]:
    """Yields each class as soon as all of its sources are readable.

    Args:
        source_index: The sources of each class, any of which may be deferred.
        scratch_directory: Directory for extracted files. It is created if needed, and the caller deletes it.

    Yields:
        A class name and its sources. If an unscanned archive does not contain the class, the list has only the class's
        other sources, and may be empty.
    """
    pending = dict(source_index)
    archives_by_id = {
        id(source.archive): source.archive
        for sources in pending.values()
        for source in sources
        if isinstance(source, DeferredClassSource)
    }

    def pop_ready_classes(names: list[str]) -> Iterator[tuple[str, list[ClassSource]]]:
        for name in names:
            if not any(isinstance(source, DeferredClassSource) for source in pending[name]):
                yield name, pending.pop(name)

    yield from pop_ready_classes(list(pending))
    # The largest archives go last, so that their extracted classes never stay on disk waiting for another archive.
    for archive in sorted(archives_by_id.values(), key=lambda archive: archive.is_expensive_to_scan()):
        names_by_label = {
            normalize_class_name(source.label): name
            for name, sources in pending.items()
            for source in sources
            if _is_deferred_to(source, archive)
        }
        scratch_directory.mkdir(parents=True, exist_ok=True)
        for extracted in archive.extract_classes(set(names_by_label), Path(tempfile.mkdtemp(dir=scratch_directory))):
            label = normalize_class_name(extracted[0].label)
            if name := names_by_label.pop(label, None):
                pending[name] = _replace_deferred_sources(pending[name], archive, label, extracted)
                yield from pop_ready_classes([name])
        for label, name in names_by_label.items():  # not in the archive
            pending[name] = _replace_deferred_sources(pending[name], archive, label, [])
            yield from pop_ready_classes([name])


def _is_deferred_to(source: ClassSource, archive: SequentialArchive) -> bool:
    return isinstance(source, DeferredClassSource) and source.archive is archive


def _replace_deferred_sources(
    sources: list[ClassSource], archive: SequentialArchive, label: str, extracted: list[ClassSource]
) -> list[ClassSource]:
    """Returns `sources` with `extracted` replacing the first placeholder for `label` in `archive`, less any others."""
    updated_sources: list[ClassSource] = []
    for source in sources:
        if _is_deferred_to(source, archive) and normalize_class_name(source.label) == label:
            updated_sources.extend(extracted)
            extracted = []
        else:
            updated_sources.append(source)
    return updated_sources
