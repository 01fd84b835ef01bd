"""Lists the images of a source one by one, for the commands that read them in this process instead of sharding them."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from auxbench.sources.archives import ARCHIVE_SUFFIXES, GZIP_SIGNATURE, open_archive
from auxbench.sources.class_source import (
    ClassSource,
    ImageContent,
    ScanOptions,
    join_relative_path,
    normalize_class_name,
)
from auxbench.sources.compressed import CompressedTar
from auxbench.sources.extraction import extract_deferred_sources
from auxbench.sources.parquet_files import PARQUET_SIGNATURE, PARQUET_SUFFIX, make_row_name, open_parquet
from auxbench.sources.scan import NoClassError, get_entry, scan_source
from auxbench.sources.spool import SpooledClass, append_image
from auxbench.sources.tree import Directory, DiskFile, File, InMemoryDirectory, filter_images, iterate_files
from auxbench.sources.unused import UnusedEntry, describe_unused_entry, log_unused_entries
from auxbench.sources.walk import match_layout
from auxbench.storage.image_formats import RAW_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from auxbench.storage.remote_path import PathOrUrl, split_fragment

MAX_ARCHIVE_DEPTH = 2  # a tar of class tars
_OPTIONS = ScanOptions(is_classifier=True)

type Entries = Iterable[tuple[str, ImageContent | Directory]]


@dataclass
class ImageList:
    """The `images` of a source by path, and its `unused_entries`, whose paths include that of the source."""

    images: dict[str, ImageContent] = field(default_factory=dict)
    unused_entries: list[UnusedEntry] = field(default_factory=list)

    def add_entries(self, entries: Entries) -> None:
        """Adds the images among `entries`, and below those that are directories. Any other entry is unused."""
        for path, entry in entries:
            if isinstance(entry, Directory) and entry.is_readable():
                self.add_entries(iterate_files(entry, f"{path}/"))
            elif isinstance(entry, Directory) or (isinstance(entry, File) and not _is_meant_as_image(entry)):
                self.unused_entries.append(UnusedEntry(path, describe_unused_entry(entry)))
            else:
                self.images[path] = entry


def _is_meant_as_image(file: File) -> bool:
    """Returns whether `file` is an image, or one that decoding will report as unreadable."""
    return (
        file.is_image()
        or file.name.lower().endswith((*RAW_SUFFIXES, *UNSUPPORTED_IMAGE_SUFFIXES))
        or (isinstance(file, DiskFile) and file.is_broken_link())
    )


def extract_sources(sources: Iterable[ClassSource], scratch_directory: Path) -> Iterator[ClassSource]:
    """Yields `sources`, with each deferred one extracted to `scratch_directory`."""
    sources_by_name: dict[str, list[ClassSource]] = {}
    for source in sources:
        sources_by_name.setdefault(normalize_class_name(source.label), []).append(source)
    for _, extracted_sources in extract_deferred_sources(sources_by_name, scratch_directory):
        yield from extracted_sources


def iterate_source_entries(root: PathOrUrl, source: ClassSource) -> Entries:
    """Yields each entry of `source` with its path, which starts with that of the scanned `root`."""
    location = split_fragment(root)[0]
    for name, content in source.list_contents().items():
        yield f"{location}/{join_relative_path(source.relative_path, name)}", content


def list_images(path: PathOrUrl, flag: str, scratch_directory: Path) -> ImageList:
    """Lists every image at `path`, whether or not it has a class, and logs the other files.

    Args:
        path: An image, a directory, an archive, or a data set in any layout.
        flag: The argument that supplied `path`, for error messages.
        scratch_directory: An existing directory for extracted images, which must outlive the result.
    """
    location = split_fragment(path)[0]
    entry, image_list = get_entry(location), ImageList()
    if isinstance(entry, Directory):
        image_list.add_entries(_expand_directory(entry, str(location), scratch_directory, 0))
    elif (entries := _expand_file(entry, str(location), scratch_directory, 0)) is not None:
        image_list.add_entries(entries)
    elif not match_layout(InMemoryDirectory(str(location), {entry.name: entry}), "", _OPTIONS):
        image_list.images[str(location)] = entry  # if it is not an image, decoding reports that
    if not image_list.images and (image_list.unused_entries or isinstance(entry, File)):
        # Pickles and arrays can be read only through their layout.
        with suppress(NoClassError):
            sources, _ = scan_source(path, flag, _OPTIONS)
            image_list = ImageList()
            for source in extract_sources(sources, scratch_directory):
                image_list.add_entries(iterate_source_entries(path, source))
    log_unused_entries(location, image_list.unused_entries)
    return image_list


def _expand_directory(directory: Directory, path: str, scratch_directory: Path, depth: int) -> Entries:
    """Yields the files below `directory`. Its archives are expanded only if it has no images, which they may repeat."""
    entries = dict(iterate_files(directory, f"{path}/"))
    has_images = any(filter_images(entry for entry in entries.values() if isinstance(entry, File)))
    suffixes = (PARQUET_SUFFIX,) if has_images else (PARQUET_SUFFIX, *ARCHIVE_SUFFIXES)
    for entry_path, entry in entries.items():
        members = None
        if isinstance(entry, File) and entry.name.lower().endswith(suffixes) and depth < MAX_ARCHIVE_DEPTH:
            members = _expand_file(entry, entry_path, scratch_directory, depth)
        yield from [(entry_path, entry)] if members is None else members


def _expand_file(file: File, path: str, scratch_directory: Path, depth: int) -> Entries | None:
    """Returns the members of `file` if it is an archive or a Parquet file of images, and None otherwise."""
    if _is_meant_as_image(file):
        return None
    header = file.read_header(len(PARQUET_SIGNATURE))
    if header == PARQUET_SIGNATURE:
        spool_path = Path(tempfile.mkdtemp(dir=scratch_directory)) / "rows"
        with open_parquet(file) as table:
            if not (table.image_column and table.row_count):
                return None
            for row, file_name, data in table.iterate_images(range(table.row_count)):
                append_image(spool_path, make_row_name(row, file_name), data)
        return [(f"{path}/{name}", image) for name, image in SpooledClass("", "", spool_path).list_contents().items()]
    if header.startswith(GZIP_SIGNATURE):
        unpack_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
        contents: Directory | None = CompressedTar("", (file,), options=_OPTIONS).unpack_files(unpack_directory)
    else:
        contents = open_archive(file)
    return _expand_directory(contents, path, scratch_directory, depth + 1) if contents else None
