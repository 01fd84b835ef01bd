"""Finds the classes in one or more sources, in any supported layout."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.sources.archives import ARCHIVE_SUFFIXES, GZIP_SIGNATURE, open_archive
from auxbench.sources.class_names import check_name_collisions, derive_class_names
from auxbench.sources.class_source import (
    UNLABELLED,
    ClassDirectory,
    ClassSource,
    ClassTar,
    DeferredClassSource,
    ScanItem,
    ScanOptions,
    SequentialArchive,
    normalize_class_name,
)
from auxbench.sources.compressed import CompressedTar
from auxbench.sources.counts import count_archive_images, read_cached_archive_counts
from auxbench.sources.discovery import find_classes
from auxbench.sources.downloads import DOWNLOADS
from auxbench.sources.label_columns import AmbiguousLabelError
from auxbench.sources.parquet_files import PARQUET_SIGNATURE, PARQUET_SUFFIX
from auxbench.sources.remote import RemoteDirectory, RemoteFile
from auxbench.sources.tree import Directory, DiskDirectory, DiskFile, File, InMemoryDirectory
from auxbench.sources.unused import UnusedEntry, list_unused_entries, log_unused_entries
from auxbench.storage.remote_path import PathOrUrl, RemotePath, split_fragment

ILSVRC_TRAIN_ARCHIVE = "ILSVRC2012_img_train.tar"
_LAYOUT_HINT = "Pass a directory or archive with one subdirectory or .tar per class, or a layout from docs/data.md."


class NoClassError(AuxbenchError):
    """Reports that a source has no image with a class."""


class SourceIndex(dict[str, list[ClassSource]]):
    """The sources of each class, by class name.

    Attributes:
        unused_entries: The files and directories that belong to no class.
    """

    def __init__(
        self, sources: Mapping[str, list[ClassSource]] | None = None, unused_entries: Iterable[UnusedEntry] = ()
    ) -> None:
        super().__init__(sources or {})
        self.unused_entries = list(unused_entries)


def scan_sources(
    roots: Sequence[PathOrUrl],
    flag: str,
    expected_classes: Collection[str] | None = None,
    *,
    worker_count: int | None = None,
    class_names: Collection[str] = (),
) -> SourceIndex:
    """Finds the sources of every class under `roots`, and logs what belongs to no class.

    Args:
        roots: Directories or archives, each with an optional `#COLUMN`. Their classes are merged in this order.
        flag: The command-line option that supplied `roots`, for error messages.
        expected_classes: If not None, an archive that is expensive to scan and has no cached counts is not read. It is
            assumed to contain these classes until it is extracted.
        worker_count: Number of processes for a layout that needs an index, or None for one per CPU core.
        class_names: The normalized names of the benchmark's classes, which select one of several label columns.

    Returns:
        The sources of each class, by normalized class name.

    Raises:
        AuxbenchError: A root does not exist, cannot be read, has an ambiguous layout or contains no image.
    """
    options = ScanOptions(worker_count, class_names=frozenset(class_names))
    source_index = SourceIndex()
    seen_identities: set[object] = set()
    for root in roots:
        sources, unused_entries = scan_source(root, flag, options, expected_classes)
        source_index.unused_entries += unused_entries
        names_by_label = derive_class_names({source.label for source in sources})
        location = split_fragment(root)[0]
        for source in sources:
            if (identity := _get_source_identity(location, source)) not in seen_identities:  # roots may overlap
                seen_identities.add(identity)
                source_index.setdefault(names_by_label[source.label], []).append(source)
    return source_index


def scan_source(
    root: PathOrUrl, flag: str, options: ScanOptions, expected_classes: Collection[str] | None = None
) -> tuple[list[ClassSource], list[UnusedEntry]]:
    """Returns the class sources and the unused entries of one `root`, scanned with `options`. See `scan_sources`."""
    location, label_column = split_fragment(root)
    if not location.exists():
        is_downloadable = isinstance(root, Path) and root.parent.name == "data" and root.name in DOWNLOADS
        hint = f"Run `auxbench download {root.name}` in the workspace." if is_downloadable else _LAYOUT_HINT
        raise AuxbenchError(f"{flag} {root} does not exist. {hint}")
    options = replace(options, label_column=options.label_column or label_column)
    items, unused_entries = _scan_root(location.resolve(), options)
    sources = []
    for source in (source for item in items for source in _list_class_sources(item, expected_classes)):
        if source.label == UNLABELLED:
            unused_entries.append(UnusedEntry(source.relative_path, f"{source.count_images():,} rows with no label"))
        else:
            sources.append(source)
    check_name_collisions(str(root), [source for source in sources if isinstance(source, DeferredClassSource)], options)
    log_unused_entries(root, unused_entries)
    if not any(options.allows_empty_classes or source.has_image() for source in sources):
        raise NoClassError(f"{flag} {root} has no class with an image. {_LAYOUT_HINT}")
    return sources, unused_entries


def scan_extra_split(root: PathOrUrl, split: str, *, worker_count: int | None = None) -> SourceIndex:
    """Finds the classes of an extra `split`, such as `base-val`, in `root`. See `scan_sources` for `worker_count`."""
    location, label_column = split_fragment(root)
    items: list[ScanItem] = []
    with suppress(AmbiguousLabelError):  # no layout with label columns has an extra split
        items, _ = _scan_root(location.resolve(), ScanOptions(worker_count, label_column))
    archives = [item for item in items if isinstance(item, SequentialArchive) and item.extra_split == split]
    return SourceIndex(
        {
            normalize_class_name(label): [DeferredClassSource(label, archive.relative_path, archive, image_count)]
            for archive in archives
            for label, image_count in count_archive_images(archive).items()
        }
    )


def get_entry(location: PathOrUrl) -> File | Directory:
    """Returns the file or directory at `location`."""
    if isinstance(location, RemotePath):
        return RemoteDirectory(str(location), location) if location.is_dir() else RemoteFile(location.name, location)
    return DiskDirectory(str(location), str(location)) if location.is_dir() else DiskFile.from_path(location)


def _scan_root(root: PathOrUrl, options: ScanOptions) -> tuple[list[ScanItem], list[UnusedEntry]]:
    """Scans a file or a directory. A directory with no classes and exactly one archive stands for that archive."""
    entry = get_entry(root)
    if isinstance(entry, File):
        return _scan_file(entry, options)
    items = find_classes(entry, options)
    unused_entries = list_unused_entries(entry, items)
    if items:
        return items, unused_entries
    archives = {name: file for name, file in entry.list_files().items() if name.lower().endswith(ARCHIVE_SUFFIXES)}
    if ILSVRC_TRAIN_ARCHIVE in archives:  # torchvision's directory, whose other archives have no class directories
        archives = {ILSVRC_TRAIN_ARCHIVE: archives[ILSVRC_TRAIN_ARCHIVE]}
    if len(archives) > 1:
        raise AuxbenchError(
            f"{root} contains several archives ({format_truncated_list(archives, 2)}). Pass the path of one of them."
        )
    if not archives:
        return [], unused_entries
    items, unused_members = _scan_file(next(iter(archives.values())), options)
    return items, [unused for unused in unused_entries if unused.path not in archives] + unused_members


def _scan_file(file: File, options: ScanOptions) -> tuple[list[ScanItem], list[UnusedEntry]]:
    options = replace(options, allows_single_class=False)  # an archive usually wraps its classes in one directory
    header = file.read_header(len(PARQUET_SIGNATURE))
    if header.startswith(GZIP_SIGNATURE):
        return [CompressedTar("", (file,), options=options)], []
    # In the hub's cache, a Parquet file is a link to a file that has no suffix.
    name = file.name.removesuffix(PARQUET_SUFFIX) + PARQUET_SUFFIX if header == PARQUET_SIGNATURE else file.name
    root = open_archive(file) or InMemoryDirectory(str(file.location), {name: file})
    items = find_classes(root, options)
    return items, list_unused_entries(root, items)


def _list_class_sources(item: ScanItem, expected_classes: Collection[str] | None) -> list[ClassSource]:
    if not isinstance(item, SequentialArchive):
        return [item]
    if item.extra_split:
        return []
    if expected_classes is not None and item.is_expensive_to_scan() and read_cached_archive_counts(item) is None:
        return [DeferredClassSource(label, item.relative_path, item, None) for label in expected_classes]
    counts = count_archive_images(item)
    return [DeferredClassSource(label, item.relative_path, item, image_count) for label, image_count in counts.items()]


def _get_source_identity(root: PathOrUrl, source: ClassSource) -> object:
    location = (root / source.relative_path).resolve()
    # Other kinds of source share one location between classes.
    return location if isinstance(source, ClassDirectory | ClassTar) else (location, source.label)
