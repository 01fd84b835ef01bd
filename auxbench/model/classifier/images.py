"""Image discovery for `fit` and `predict`, and the limit on unreadable images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.runtime.progress import log
from auxbench.shards.skipped import MAX_UNREADABLE_CLASS_FRACTION
from auxbench.sources.class_source import (
    ClassDirectory,
    ClassSource,
    ClassTree,
    ImageContent,
    ScanOptions,
    fold_class_name,
    join_relative_path,
)
from auxbench.sources.image_lists import ImageList, extract_sources, iterate_source_entries, list_images
from auxbench.sources.scan import get_entry, scan_source
from auxbench.sources.splits import assign_splits, parse_sibling_splits
from auxbench.sources.tree import DiskDirectory, File
from auxbench.sources.unused import UnusedEntry, log_unused_entries
from auxbench.storage.remote_path import PathOrUrl, split_fragment

MODEL_METADATA_FILE = "model.json"
SPLITS = ("train", "val", "test")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")

type ImageItem = tuple[str, ImageContent]  # (display name, content)
type ImagesByClass = dict[str, list[ImageItem]]


def find_images(paths: Sequence[PathOrUrl], scratch_directory: Path) -> tuple[list[ImageItem], list[UnusedEntry]]:
    """List the images in `paths`, and the other files. Images in archives may be extracted to `scratch_directory`.

    Raises:
        AuxbenchError: A path does not exist, or there are no images.
    """
    if missing_paths := [path for path in paths if not split_fragment(path)[0].exists()]:
        raise AuxbenchError(
            f"{format_truncated_list(missing_paths)} does not exist. Pass an image file or a directory of images."
        )
    image_lists = [list_images(path, "PATH", scratch_directory) for path in paths]
    if not (images := {path: image for image_list in image_lists for path, image in image_list.images.items()}):
        raise AuxbenchError(
            f"No images found in {format_truncated_list(paths)}. "
            "Pass image files, or directories or archives that contain them."
        )
    return list(images.items()), [entry for image_list in image_lists for entry in image_list.unused_entries]


@dataclass(frozen=True)
class LabelledSource:
    """The labelled images of a source.

    Attributes:
        images: The images of each class in the training split, or in the whole source if it has none. A class whose
            directory is empty has an empty list.
        held_out: The same for `val` and `test`, if the source also has a training split.
        unused_entries: The files and directories that are not read.
    """

    images: ImagesByClass
    held_out: dict[str, ImagesByClass]
    unused_entries: list[UnusedEntry]


def find_labelled_images(
    path: PathOrUrl,
    scratch_directory: Path,
    *,
    label_table: PathOrUrl | None = None,
    allows_single_class: bool = False,
    model_directory: Path | None = None,
) -> LabelledSource:
    """Find the images of each class and split in the source `path`, which may have any layout.

    Args:
        path: The source, with an optional `#COLUMN`. A label table stands for the images in its directory.
        scratch_directory: An existing directory for extracted images, which must outlive the result.
        label_table: A table of file names and labels, with an optional `#COLUMN`, that replaces the source's labels.
        allows_single_class: Whether a lone subdirectory is a class even if it has subdirectories of its own.
        model_directory: A directory that is not a class unless it has images. The same holds for any other model.

    Raises:
        AuxbenchError: The source has no classes, its directories are splits without labels, or a class directory has
            files but no images.
    """
    location = split_fragment(path)[0]
    if isinstance(location, Path) and (path == label_table or (not label_table and _is_table(location))):
        path, label_table = location.parent, path
    options = ScanOptions(is_classifier=True, allows_single_class=allows_single_class, allows_empty_classes=True)
    if label_table:
        table_location, column = split_fragment(label_table)
        if not table_location.exists() or not isinstance(table := get_entry(table_location), File):
            raise UsageError(f"--labels {table_location} is not a file. Pass a CSV file of file names and labels.")
        options = replace(options, label_table=table, label_column=column)
    location = split_fragment(path)[0]
    found_sources, root_entries = scan_source(path, "FOLDER", options)
    sources = [
        source
        for source in extract_sources(found_sources, scratch_directory)
        if not _is_model_directory(source, model_directory)
    ]
    _check_classes_are_not_splits(path, sources)
    images_by_split, class_entries = _group_images(path, sources)
    log_unused_entries(path, class_entries)
    unused_entries = [UnusedEntry(f"{location}/{entry.path}", entry.reason) for entry in root_entries] + class_entries
    return LabelledSource(images_by_split.pop("train", {}), images_by_split, unused_entries)


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def _is_model_directory(source: ClassSource, model_directory: Path | None) -> bool:
    if not isinstance(source, ClassTree) or source.has_image():
        return False
    directory = source.directory
    if MODEL_METADATA_FILE in directory.list_files():
        return True
    if not (model_directory and isinstance(directory, DiskDirectory)):
        return False
    return Path(directory.path).resolve() == model_directory.resolve()


def _check_classes_are_not_splits(path: PathOrUrl, sources: list[ClassSource]) -> None:
    directories = {source.label for source in sources if isinstance(source, ClassTree | ClassDirectory)}
    splits = parse_sibling_splits(directories)
    if {"train"} < set(splits.values()) and len(directories - splits.keys()) < 2:
        raise AuxbenchError(
            f"{path} has splits ({format_truncated_list(sorted(splits))}), but their images have no classes. Sort the "
            "images of each split into one directory per class, or pass a table of labels with --labels."
        )


def _group_images(path: PathOrUrl, sources: list[ClassSource]) -> tuple[dict[str, ImagesByClass], list[UnusedEntry]]:
    """Return the images of `sources` by split and class, and their other files. An image in no split is in `train`."""
    location = split_fragment(path)[0]
    images: list[tuple[ClassSource, str, ImageItem | None]] = []  # None stands for an empty class directory
    unused_entries: list[UnusedEntry] = []
    for source in sources:
        image_list = ImageList()
        image_list.add_entries(iterate_source_entries(path, source))
        unused_entries += image_list.unused_entries
        prefix_length = len(f"{location}/{join_relative_path(source.relative_path, '')}")
        images += [(source, item[0][prefix_length:], item) for item in image_list.images.items()]
        if not image_list.images:
            images.append((source, "", None))
    classes_with_images = {fold_class_name(source.label) for source, _, item in images if item}
    if invalid_classes := [
        source.label
        for source, _, _ in images
        if fold_class_name(source.label) not in classes_with_images and source.list_contents()
    ]:
        raise AuxbenchError(
            f"These class directories in {path} contain no images: {format_truncated_list(invalid_classes)}. "
            "Add images to them, or move them elsewhere."
        )
    splits = assign_splits([(source, name) for source, name, _ in images])
    if "train" not in splits:
        if len(split_names := set(filter(None, splits))) > 1:
            log.info("%s has no training split, so %s are read as one", path, " and ".join(sorted(split_names)))
        splits = [None] * len(splits)
    names_by_key: dict[str, str] = {}
    images_by_split: dict[str, ImagesByClass] = {}
    # The training split comes first, because the first spelling of a class is its name.
    rows = sorted(zip(splits, images, strict=True), key=lambda row: SPLITS.index(row[0] or "train"))
    for label in dict.fromkeys(source.label for _, (source, _, _) in rows):
        if (name := names_by_key.setdefault(fold_class_name(label), label)) != label:
            log.info("%s in %s is taken to be the class %s", label, path, name)
    for split, (source, _, item) in rows:
        name = names_by_key[fold_class_name(source.label)]
        images_by_split.setdefault(split or "train", {}).setdefault(name, []).extend([item] if item else [])
    return {split: dict(sorted(classes.items())) for split, classes in images_by_split.items()}, unused_entries


def rename_to_known_classes(images_by_class: ImagesByClass, classes: Sequence[str]) -> ImagesByClass:
    """Spell each key of `images_by_class` as in `classes`, if it is there with another case or Unicode form."""
    names_by_key, known_names = {fold_class_name(name): name for name in classes}, set(classes)
    renamed: ImagesByClass = {}
    for name, images in images_by_class.items():
        known_name = name if name in known_names else names_by_key.setdefault(fold_class_name(name), name)
        if known_name != name:
            log.info("%s is taken to be the class %s", name, known_name)
        renamed.setdefault(known_name, []).extend(images)
    return renamed


def log_unreadable_files(unreadable_files: Sequence[Mapping[str, str]]) -> None:
    """Log the `path` and `reason` of each of `unreadable_files`."""
    for file in unreadable_files:
        log.warning("Cannot read %s: %s", file["path"], file["reason"])


def check_all_readable(unreadable_files: Sequence[Mapping[str, str]]) -> None:
    """Raise `AuxbenchError` with the `path` and `reason` of the first `unreadable_files`, if there are any."""
    if unreadable_files:
        files = format_truncated_list((f"{file['path']} ({file['reason']})" for file in unreadable_files), 3)
        raise AuxbenchError(f"Cannot read {files}. Repair or remove these images.")


def check_unreadable_fraction(counts_by_class: Mapping[str, tuple[int, int]], max_skipped: float) -> None:
    """Apply the limits of `shard` to `counts_by_class`, the unreadable and the total image count of each class.

    Raises:
        AuxbenchError: The unreadable fraction exceeds `max_skipped` overall, or both it and a half in one class.
    """
    hint = "Repair or remove these files. To continue without them, increase --max-skipped."
    max_class_fraction = max(MAX_UNREADABLE_CLASS_FRACTION, max_skipped)
    classes_over_limit = [
        f"{name} ({unreadable_count:,} of {total_count:,})"
        for name, (unreadable_count, total_count) in counts_by_class.items()
        if unreadable_count > max_class_fraction * total_count
    ]
    if classes_over_limit:
        raise AuxbenchError(f"Most images are unreadable in class {format_truncated_list(classes_over_limit)}. {hint}")
    unreadable_count, total_count = (sum(counts[index] for counts in counts_by_class.values()) for index in (0, 1))
    if unreadable_count > max_skipped * total_count:
        raise AuxbenchError(
            f"{unreadable_count:,} of the {total_count:,} labelled images are unreadable, which exceeds "
            f"{100 * max_skipped:g}% (--max-skipped {max_skipped:g}). {hint}"
        )
