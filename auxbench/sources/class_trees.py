"""The class directories of `fit`: each top-level directory of a source or of its splits, with all that is below it."""

from dataclasses import replace

from auxbench.sources.class_source import ClassTree, ScanItem, ScanOptions, join_relative_path
from auxbench.sources.flat_images import is_container_name
from auxbench.sources.splits import find_split_word, parse_sibling_splits
from auxbench.sources.tree import Directory, has_image_below
from auxbench.sources.walk import MAX_SCAN_DEPTH, is_class_tar, match_layout, walk_subdirectories


def find_class_trees(directory: Directory, relative_path: str, options: ScanOptions) -> list[ScanItem]:
    """Returns the classes in `directory`, which is at `relative_path`, or an empty list if it has another layout."""
    if any(map(is_class_tar, directory.list_files().values())) or relative_path.count("/") > MAX_SCAN_DEPTH:
        return []
    directories = directory.list_directories()
    if split_names := _list_splits_of_classes(directory):
        return [
            item
            for name in split_names
            for item in _find_split_classes(directories[name], join_relative_path(relative_path, name), options)
        ]
    image_directories = {name: entry for name, entry in directories.items() if has_image_below(entry)}
    has_data_set = any(map(_list_splits_of_classes, directories.values()))
    if len(image_directories) == 1 and (has_data_set or not options.allows_single_class):
        [(name, wrapper)] = image_directories.items()
        if not wrapper.has_image():
            wrapper_path = join_relative_path(relative_path, name)
            return match_layout(wrapper, wrapper_path, options) or find_class_trees(wrapper, wrapper_path, options)
    empty_count = sum(not entry.list_entries() for entry in directories.values())
    if not options.allows_empty_classes or directory.list_files() or any(map(is_container_name, directories)):
        empty_count = 0
    if has_data_set or len(image_directories) + empty_count < (1 if options.allows_single_class else 2):
        return []
    return [ClassTree(name, join_relative_path(relative_path, name), entry) for name, entry in directories.items()]


def _list_splits_of_classes(directory: Directory) -> list[str]:
    """Returns the names of the split directories in `directory`, if any of them has no images of its own."""
    directories = directory.list_directories()
    splits = parse_sibling_splits(directories)
    if not any(directories[name].list_entries() and not directories[name].has_image() for name in splits):
        return []
    # Next to several class directories, a lone `train` is the vehicle.
    is_class = len(splits) == 1 and sum(entry.has_image() for entry in directories.values()) >= 2
    return [] if is_class else list(splits)


def _find_split_classes(directory: Directory, relative_path: str, options: ScanOptions) -> list[ScanItem]:
    """Returns the classes in the split `directory`, which is at `relative_path`. It has none if it is unlabelled."""
    if items := match_layout(directory, relative_path, options):
        return items
    subdirectories = directory.list_directories()
    if len(subdirectories) == 1 and relative_path.count("/") < MAX_SCAN_DEPTH:
        [(name, subdirectory)] = subdirectories.items()
        if is_container_name(name) or find_split_word(name):  # `train/train/cat`, or the unlabelled `test/images`
            return _find_split_classes(subdirectory, join_relative_path(relative_path, name), options)
    options = replace(options, allows_single_class=True, allows_empty_classes=False)
    return find_class_trees(directory, relative_path, options) or walk_subdirectories(
        directory, relative_path, relative_path.count("/") + 1, options
    )
