"""Loads the classes of a custom benchmark, with their senses and splits, from a class file or an image source."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from auxbench.benchmark.class_file import ClassEntry, read_class_file
from auxbench.benchmark.class_overlap import check_class_overlap, group_overlapping_classes
from auxbench.benchmark.target_classes import TargetClass, sort_classes
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.numerics.rng import make_key
from auxbench.runtime.progress import log
from auxbench.sources.scan import scan_sources
from auxbench.sources.unused import suppress_unused_entry_log
from auxbench.sources.walk import parse_split_name
from auxbench.storage.remote_path import PathOrUrl
from auxbench.taxonomy.names import format_unknown_names, resolve_synsets
from auxbench.taxonomy.wordnet import load_wordnet

TEST_FRACTION = 0.2
VAL_FRACTION = 0.16


def load_custom_classes(
    class_file: Path | None, images: PathOrUrl | None, seed: int, *, prune_ancestors: bool, needs_synsets: bool
) -> list[TargetClass]:
    """Returns the classes of a custom benchmark, sorted by split and name.

    Args:
        class_file: The `--classes` file, if any.
        images: The `--images` source, which provides the class names and splits that `class_file` does not.
        seed: The seed of the random split, which is used if the input specifies no splits.
        prune_ancestors: Whether a class must be in the same split as its subclasses.
        needs_synsets: Whether every class must be in WordNet, as pruning a pool requires.

    Raises:
        AuxbenchError: A class is not in WordNet, the file appears to start with a title, two classes overlap, or
            there is no test class.
    """
    if class_file:
        entries = read_class_file(class_file)
    elif images:
        entries = _list_class_entries(scan_class_splits(images), images)
    else:
        entries = []
    names = (name for entry in entries for name in entry.synsets or ([entry.name] if needs_synsets else []))
    unknown_names = [name for name in names if not resolve_synsets(name)]
    if unknown_names:
        raise AuxbenchError(
            f"These classes in {class_file or images} are not in WordNet 3.0:\n{format_unknown_names(unknown_names)}\n"
            "Correct the names, or pass --classes a table with `name` and `wnid` columns. If the file starts with a "
            "title, add a `name` header line below it. With --no-aux, names need not be in WordNet."
        )
    if class_file and _has_title_line(entries):
        raise AuxbenchError(
            f"{class_file} starts with {entries[0].name}, which is a WordNet ancestor of most of the other classes. "
            "If it is a title, add a `name` header line below it. If it is a class, move it to a later line."
        )
    if class_file and images and not any(entry.split for entry in entries):
        entries = _apply_directory_splits(entries, images)
    specified_splits = {entry.name: entry.split for entry in entries if entry.split}
    splits = specified_splits or _assign_random_splits([entry.name for entry in entries], seed)
    classes = sort_classes(
        [TargetClass(entry.name, resolve_wnids(entry), bool(entry.synsets), splits[entry.name]) for entry in entries]
    )
    if prune_ancestors and not specified_splits:
        classes = sort_classes(group_overlapping_classes(classes))
    check_class_overlap(classes, check_subclasses=prune_ancestors)
    if not any(target.split == "test" for target in classes):
        raise AuxbenchError(f"{class_file or images} has no test class. Assign at least one class to the test split.")
    return classes


def resolve_wnids(entry: ClassEntry) -> tuple[str, ...]:
    """Returns the sorted wnids of the synsets that `entry` specifies, or else of all senses of its name."""
    return tuple(sorted({wnid for name in entry.synsets or [entry.name] for wnid in resolve_synsets(name)}))


def _has_title_line(entries: list[ClassEntry]) -> bool:
    """Returns whether the first entry is a bare name that is an ancestor of most other entries, such as "Animals"."""
    first_entry, *other_entries = entries
    if first_entry.split or first_entry.synsets or len(other_entries) < 2:
        return False
    first_senses = set(resolve_wnids(first_entry))
    descendant_count = sum(
        any(first_senses.intersection(load_wordnet().get_ancestor_distances(wnid)) for wnid in resolve_wnids(entry))
        for entry in other_entries
    )
    return descendant_count > len(other_entries) / 2


@suppress_unused_entry_log()  # `find_target_sources` logs them
def scan_class_splits(
    images: PathOrUrl, expected_classes: Collection[str] | None = None, class_names: Collection[str] = ()
) -> dict[str, set[str]]:
    """Returns the split directories that contain each class in `images`. See `scan_sources` for the other arguments."""
    return {
        name: {
            split
            for source in sources
            for directory_name in source.relative_path.split("/")[:-1]
            if (split := parse_split_name(directory_name))
        }
        for name, sources in scan_sources([images], "--images", expected_classes, class_names=class_names).items()
        if any(source.has_image() for source in sources)
    }


def _apply_directory_splits(entries: list[ClassEntry], images: PathOrUrl) -> list[ClassEntry]:
    """Gives `entries` the splits of their directories in `images`, which are matched by name or else by wnid."""
    found = scan_class_splits(images, class_names={entry.name for entry in entries})
    splits_by_class = {
        entry.name: found.get(entry.name) or set().union(*(found.get(wnid, ()) for wnid in resolve_wnids(entry)))
        for entry in entries
        if not found.keys().isdisjoint([entry.name, *resolve_wnids(entry)])
    }
    if len(splits_by_class) < len(entries):  # `find_target_sources` reports the classes without images
        return entries
    scanned_entries = _list_class_entries(splits_by_class, images)
    return [replace(entry, split=scanned.split) for entry, scanned in zip(entries, scanned_entries, strict=True)]


def _list_class_entries(splits_by_class: dict[str, set[str]], images: PathOrUrl) -> list[ClassEntry]:
    """Lists the classes of `images`. Split directories are ignored if they divide the images instead of the classes."""
    exclusive_splits = {split for splits in splits_by_class.values() if len(splits) == 1 for split in splits}
    repeated_names = [name for name, splits in splits_by_class.items() if len(splits) > 1]
    unassigned_names = [name for name, splits in splits_by_class.items() if not splits]
    # If most classes are in several splits, the others are rare classes that some split has no image of.
    has_class_splits = len(exclusive_splits) > 1 and len(repeated_names) <= len(splits_by_class) / 2
    # A split that shares no class with the others was held out on purpose.
    has_disjoint_split = bool(exclusive_splits.difference(*(splits_by_class[name] for name in repeated_names)))
    hint = "or pass --classes a table with `name` and `split` columns."
    if (has_class_splits or has_disjoint_split) and repeated_names:
        raise AuxbenchError(
            f"--images {images} has these classes in several split directories: "
            f"{format_truncated_list(repeated_names)}. Keep each class in one split, {hint}"
        )
    if unassigned_names and exclusive_splits and not repeated_names:
        raise AuxbenchError(
            f"--images {images} has split directories, but these classes are in none of them: "
            f"{format_truncated_list(unassigned_names)}. Move them under train, val or test, {hint}"
        )
    return [ClassEntry(name, splits.pop() if has_class_splits else None) for name, splits in splits_by_class.items()]


def _assign_random_splits(names: list[str], seed: int) -> dict[str, str]:
    """Assigns 64%, 16% and 20% of `names` to train, val and test. The result is independent of their order."""
    log.info("No class splits were specified. Assigning random splits with --seed %s", seed)
    shuffled_names = sorted(names, key=lambda name: int(make_key("split", seed, name)[0]))
    test_end = max(1, round(TEST_FRACTION * len(names)))
    val_end = test_end + round(VAL_FRACTION * len(names))
    return (
        dict.fromkeys(shuffled_names[:test_end], "test")
        | dict.fromkeys(shuffled_names[test_end:val_end], "val")
        | dict.fromkeys(shuffled_names[val_end:], "train")
    )
