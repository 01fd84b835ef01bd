"""Finds the classes in a directory tree: from a registered layout, from directories, or from labels of flat images."""

from auxbench.sources.class_names import check_name_collisions
from auxbench.sources.class_source import ClassDirectory, ClassSource, ClassTree, ScanItem, ScanOptions
from auxbench.sources.class_trees import find_class_trees
from auxbench.sources.flat_images import find_flat_classes, is_container_name
from auxbench.sources.label_tables import read_label_table
from auxbench.sources.splits import parse_sibling_splits
from auxbench.sources.tree import Directory
from auxbench.sources.walk import match_layout, walk_subdirectories


def find_classes(root: Directory, options: ScanOptions) -> list[ScanItem]:
    """Returns the class sources and sequential archives under `root`, sorted by path. Layouts receive `options`."""
    if options.label_table:
        return list(read_label_table(options.label_table, root, options))
    items = match_layout(root, "", options)
    if not items and options.is_classifier:
        items = find_class_trees(root, "", options)
    items = items or walk_subdirectories(root, "", 0, options)
    if _may_be_flat(items, options):
        items = list(find_flat_classes(root, options)) or items
    items.sort(key=lambda item: item.relative_path)
    check_name_collisions(root.name, [item for item in items if isinstance(item, ClassSource)], options)
    return items


def _may_be_flat(items: list[ScanItem], options: ScanOptions) -> bool:
    """Returns whether `items` are only directories that could each hold the images of many classes."""
    directories = [item for item in items if isinstance(item, ClassDirectory | ClassTree)]
    if len(directories) < len(items):
        return False
    labels = {item.label for item in directories}
    other_labels = labels - parse_sibling_splits(labels).keys() if options.is_classifier else labels
    return options.label_column is not None or len(labels) < 2 or all(map(is_container_name, other_labels))
