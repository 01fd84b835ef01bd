"""Finds the classes of images that are not sorted into class directories, from a label table or from their names."""

import re
from collections.abc import Iterator

from auxbench.runtime.progress import log
from auxbench.sources.class_source import ClassSource, ListedImages, ScanOptions, fold_class_name, join_relative_path
from auxbench.sources.label_tables import read_label_tables
from auxbench.sources.tree import Directory, File, filter_images, has_image_suffix

MAX_FLAT_DEPTH = 3
MIN_NAMED_FRACTION = 0.8  # of the images of a directory; the others are reported as unused
_CONTAINER_NAME = re.compile(r"(?:(?:train|val|test)(?:ing|id|idation)?|images?|imgs?|set|[_ -])+\d?", re.IGNORECASE)
_LABEL = r"([^\W\d_](?:\D*[^\W\d_])?)"
_LABELLED_STEMS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (r"(n\d{8})(?:\d{8}|[_-].+)", rf"{_LABEL}[\s_.-]*\(?\d[\d_-]*\)?", rf"\d+[\s_.-]+{_LABEL}")
)
# Cameras and other programs choose these names, which say nothing about the class.
_GENERIC_LABEL = re.compile(
    r"(?:[a-z]|img|image|dsc[a-z]?|pxl|dji|gopr|mvimg|pano|vid|pic|picture|photo|screen_?shot|scan|frame|file|download"
    r"|untitled|sample|train|val|test)(?:_[a-z])?"
)


def is_container_name(name: str) -> bool:
    """Returns whether `name` is that of a directory of images of any class, such as `images` or `train_images`."""
    return _CONTAINER_NAME.fullmatch(name) is not None


def find_flat_classes(root: Directory, options: ScanOptions) -> list[ClassSource]:
    """Returns the classes that label tables under `root` define, or else those in the file names, or an empty list."""
    if sources := list(_iterate_table_classes(root, "", 0, options)):
        return sources
    sources = list(_iterate_named_classes(root, "", 0))
    if (class_count := len({fold_class_name(source.label) for source in sources})) < 2:
        return []
    log.info("%s has no class directories, so its %s classes are taken from the file names", root.name, class_count)
    return sources


def _iterate_table_classes(
    directory: Directory, relative_path: str, depth: int, options: ScanOptions
) -> Iterator[ClassSource]:
    if sources := read_label_tables(directory, relative_path, options):
        yield from sources
    elif depth < MAX_FLAT_DEPTH:
        for name, subdirectory in directory.list_directories().items():
            yield from _iterate_table_classes(subdirectory, join_relative_path(relative_path, name), depth + 1, options)


def _iterate_named_classes(directory: Directory, relative_path: str, depth: int) -> Iterator[ClassSource]:
    if not depth or is_container_name(directory.name):  # any other directory with images is a class
        images = list(filter_images(directory.list_files().values()))
        images_by_label: dict[str, dict[str, File]] = {}
        for image in images:
            if label := _parse_label(image.name):
                images_by_label.setdefault(label, {})[image.name] = image
        if sum(map(len, images_by_label.values())) >= MIN_NAMED_FRACTION * len(images):
            yield from (ListedImages(label, relative_path, files) for label, files in images_by_label.items())
    if depth < MAX_FLAT_DEPTH:
        for name, subdirectory in directory.list_directories().items():
            yield from _iterate_named_classes(subdirectory, join_relative_path(relative_path, name), depth + 1)


def _parse_label(file_name: str) -> str | None:
    """Returns the class in a name such as `n0153282900000005.jpg`, `cat.12.jpg`, `cat (3).jpg` or `12_cat.jpg`."""
    stem = file_name.rpartition(".")[0] if has_image_suffix(file_name) else file_name
    match = next(filter(None, (pattern.fullmatch(stem) for pattern in _LABELLED_STEMS)), None)
    return match[1] if match and not _GENERIC_LABEL.fullmatch(fold_class_name(match[1])) else None
