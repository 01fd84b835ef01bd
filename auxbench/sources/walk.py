"""Searches a directory tree for layouts and class directories.

A directory that matches no registered layout is searched for per-class directories and per-class tars.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache

from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.runtime.registry import LAYOUTS
from auxbench.sources.archives import list_first_paths
from auxbench.sources.class_source import (
    WNID,
    ClassDirectory,
    ClassSource,
    ClassTar,
    ScanItem,
    ScanOptions,
    join_relative_path,
)
from auxbench.sources.tree import Directory, File, InMemoryDirectory, filter_images

MAX_SCAN_DEPTH = 6
MAX_STRAY_IMAGES = 9  # a directory with more images is taken to be a class, without listing the rest of it
_SPLIT_NAME = re.compile(
    r"(?:imagenet21k_|meta[-_ ]?)?(train|val|test|base|novel|small(?=_classes))(?:ing|id|idation)?"
    r"(?:[-_ ](?:classes|split))?",
    re.IGNORECASE,
)
_SPLIT_SYNONYMS = {"base": "train", "small": "train", "novel": "test"}
_UNLABELLED_TAR = re.compile(r"ILSVRC\d+_img_(?:val|test)", re.IGNORECASE)

type LayoutDetector = Callable[[Directory, str, ScanOptions], Iterator[ScanItem]]


def parse_split_name(name: str) -> str | None:
    """Returns the split (`train`, `val` or `test`) that the directory name `name` denotes, or None."""
    match = _SPLIT_NAME.fullmatch(name)
    return _SPLIT_SYNONYMS.get(match[1].lower(), match[1].lower()) if match else None


def match_layout(directory: Directory, relative_path: str, options: ScanOptions) -> list[ScanItem]:
    """Returns the items of the first layout that matches `directory`, or an empty list."""
    listing = InMemoryDirectory(directory.name, directory.list_entries())  # listed once for all the detectors
    for detect_layout in _load_layout_detectors():
        if items := list(detect_layout(listing, relative_path, options)):
            return items
    return []


@cache
def _load_layout_detectors() -> list[LayoutDetector]:
    return [LAYOUTS.load(name) for name in LAYOUTS.list_names()]


def _walk_directory(directory: Directory, relative_path: str, depth: int, options: ScanOptions) -> list[ScanItem]:
    return match_layout(directory, relative_path, options) or walk_subdirectories(
        directory, relative_path, depth, options
    )


def walk_subdirectories(directory: Directory, relative_path: str, depth: int, options: ScanOptions) -> list[ScanItem]:
    """Returns the classes in the tars and subdirectories of `directory`, which is `depth` levels below the root."""
    class_tars = {file.name[:-4]: file for file in directory.list_files().values() if is_class_tar(file)}
    items: list[ScanItem] = [
        ClassTar(label, join_relative_path(relative_path, file.name), file) for label, file in class_tars.items()
    ]
    split_named_classes: list[ScanItem] = []
    has_splits = False
    for name, subdirectory in directory.list_directories().items():
        if name in class_tars:  # an extracted copy of that tar, possibly incomplete
            continue
        subpath = join_relative_path(relative_path, name)
        is_split_name = parse_split_name(name) is not None
        class_sources = list(_iterate_class_directories(subdirectory, subpath))
        # `miniimagenet/images/` looks like a class unless the label files next to it are checked first.
        if subdirectory.find_directory("images") and (layout_items := match_layout(subdirectory, subpath, options)):
            items += layout_items
        elif class_sources and not is_split_name:
            _check_stray_images(subdirectory, subpath)
            items += class_sources
        elif depth < MAX_SCAN_DEPTH and (nested_items := _walk_directory(subdirectory, subpath, depth + 1, options)):
            items += nested_items
            has_splits = has_splits or is_split_name
        else:
            split_named_classes += class_sources
    # A flat directory with a split's name can be a class: CIFAR-100 has one called `train`. Next to a real split
    # directory, however, a flat `val` or `test` contains unlabelled images.
    return items if has_splits else items + split_named_classes


def _iterate_class_directories(directory: Directory, relative_path: str) -> Iterator[ClassSource]:
    """Yields `directory` and its `images` subdirectory as sources of one class, if they contain images."""
    if directory.name == "images":  # not a class name
        return
    if directory.has_image():
        yield ClassDirectory(directory.name, relative_path, directory)
    if (image_directory := directory.find_directory("images")) and image_directory.has_image():
        yield ClassDirectory(directory.name, join_relative_path(relative_path, "images"), image_directory)


def _check_stray_images(directory: Directory, relative_path: str) -> None:
    """Rejects a few images next to class directories, which would make the parent a class and hide the real ones."""
    if directory.has_image(MAX_STRAY_IMAGES + 1):
        return
    listing = InMemoryDirectory(directory.name, directory.list_entries())
    if not (subdirectories := listing.list_directories()):
        return
    if not (stray_names := [file.name for file in filter_images(listing.list_files().values())]):
        return
    nested_image_count = sum(
        1
        for name, subdirectory in subdirectories.items()
        if name != "images"
        for _ in filter_images(subdirectory.list_files().values())
    )
    if nested_image_count > len(stray_names):
        raise AuxbenchError(
            f"{relative_path} contains both images ({format_truncated_list(stray_names, 3)}) and subdirectories with "
            f"more images ({format_truncated_list(subdirectories, 3)}). If the subdirectories are classes, remove the "
            f"top-level images. If {relative_path} is one class, move all of its images to the top level."
        )


def is_class_tar(file: File) -> bool:
    """Returns whether `file` is a tar of one class: named by a wnid, or starting with images of no other class."""
    if not file.name.lower().endswith(".tar") or _UNLABELLED_TAR.match(file.name):
        return False
    if WNID.fullmatch(label := file.name[:-4]):
        return True
    image_parents = [parts[:-1] for parts in list_first_paths(file, images_only=True)]
    return bool(image_parents) and all(set(parents) <= {label, "images"} for parents in image_parents)
