"""Compares a built benchmark with its class list and sources, without reading any image.

Stored class names are normalized again, because the release that stored them may have folded fewer spellings.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from auxbench.benchmark.class_file import read_class_file
from auxbench.benchmark.custom import resolve_wnids, scan_class_splits
from auxbench.benchmark.manifests import Benchmark
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.sources.class_source import normalize_class_name
from auxbench.sources.counts import count_images
from auxbench.sources.scan import scan_sources
from auxbench.storage.remote_path import PathOrUrl


def describe_class_file_change(benchmark: Benchmark, path: Path) -> str | None:
    """Returns how the class list at `path` differs from the classes of `benchmark`, or None."""
    if not path.is_file():
        return None
    try:
        entries = {entry.name: entry for entry in read_class_file(path)}
    except AuxbenchError as error:
        # Version 0.2.0 accepted some lists that are now invalid, so there the error does not imply an edit.
        return str(error) if benchmark.metadata.get("class_overlap_checked") else None
    changed_names = entries.keys() ^ {normalize_class_name(target.name) for target in benchmark.classes}
    for target in benchmark.classes:
        if entry := entries.get(normalize_class_name(target.name)):
            pinned_wnids = resolve_wnids(entry) if entry.synsets else None
            if entry.split not in (None, target.split) or pinned_wnids != (target.wnids if target.pinned else None):
                changed_names.add(target.name)
    if changed_names:
        return f"--classes {path} has added, removed or edited classes: {format_truncated_list(sorted(changed_names))}."
    return None


def describe_image_class_change(benchmark: Benchmark, images: PathOrUrl) -> str | None:
    """Returns which classes of the source `images` are not in `benchmark` or are now in another split, or None."""
    built_splits = {normalize_class_name(target.name): target.split for target in benchmark.classes}
    with suppress(AuxbenchError, OSError):  # the source is deleted or unreachable
        splits_by_class = scan_class_splits(images, expected_classes=())
        if added_names := sorted(splits_by_class.keys() - built_splits.keys()):
            return f"--images {images} has new classes: {format_truncated_list(added_names)}."
        has_class_splits = all(len(splits) == 1 for splits in splits_by_class.values())
        # Version 0.2.0 knew fewer names of split directories, so there a difference does not imply a move.
        is_comparable = benchmark.metadata.get("class_overlap_checked")
        if is_comparable and has_class_splits and len(set().union(*splits_by_class.values())) > 1:
            moved_names = sorted(name for name, splits in splits_by_class.items() if built_splits[name] not in splits)
            if moved_names:
                return f"--images {images} has classes in another split: {format_truncated_list(moved_names)}."
    return None


def describe_pool_change(benchmark: Benchmark, aux: Sequence[PathOrUrl]) -> str | None:
    """Returns which classes of the sources `aux` have enough images but are not in the pool of `benchmark`, or None."""
    known_names = {*benchmark.pool, *map(normalize_class_name, benchmark.metadata["named_pool_classes"])}
    with suppress(AuxbenchError, OSError):  # a source is deleted or unreachable
        source_index = scan_sources(aux, "--aux", expected_classes=())
        if other_names := source_index.keys() - known_names:
            counts, min_images = count_images(source_index, aux), benchmark.metadata["settings"]["min_images"]
            if added_names := sorted(name for name in other_names if counts[name] >= min_images):
                return f"--aux {format_truncated_list(aux)} has new classes: {format_truncated_list(added_names)}."
    return None
