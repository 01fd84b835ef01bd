"""The `fit` command."""

import tempfile
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from auxbench.config.classifier import DEFAULT_FIT_BACKBONE, FitConfig
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.model.classifier.feature_source import FeatureSource, import_backbones
from auxbench.model.classifier.fitting import build_model, check_class_count
from auxbench.model.classifier.images import (
    ImageItem,
    ImagesByClass,
    LabelledSource,
    check_unreadable_fraction,
    find_images,
    find_labelled_images,
    log_unreadable_files,
    rename_to_known_classes,
)
from auxbench.model.classifier.labels import LabelSet, list_moved_images
from auxbench.model.classifier.overwriting import check_edits_are_kept, describe_lost_data
from auxbench.model.classifier.records import InspectedImages, inspect_images
from auxbench.model.classifier.saved_model import ClassifierModel, read_model_metadata
from auxbench.model.classifier.scoring import score_images
from auxbench.model.nn.device import Device
from auxbench.runtime.progress import log
from auxbench.sources.class_source import fold_class_name
from auxbench.sources.scan import scan_sources
from auxbench.sources.unused import suppress_unused_entry_log
from auxbench.storage.files import lock_path


def fit(config: FitConfig) -> dict[str, Any]:
    """Fit a classifier on the classes in the source `config.folder`, or edit one, and save it in `config.out`.

    Returns:
        The summary that `fit --json` prints.

    Raises:
        AuxbenchError: An input is invalid, more images are unreadable than `config.max_skipped` allows, or saving
            would discard data of an existing model.
    """
    device = Device(config.device)
    _check_directories(config)
    with tempfile.TemporaryDirectory(prefix="auxbench-fit-") as temporary_directory:
        scratch_directory = Path(temporary_directory)
        source = _find_source(config, scratch_directory)
        unlabelled_images, unused_entries = (
            find_images([config.unlabelled], scratch_directory) if config.unlabelled else ([], [])
        )
        if not config.is_edit:
            check_class_count(list(source.images))
        with lock_path(config.out / ".lock"):
            model, features, unreadable_files = _fit_model(config, source, unlabelled_images, device, scratch_directory)
            model.save(config.out)
        held_out = {split: _score_split(model, features, split, images) for split, images in source.held_out.items()}
    return {
        "model": str(config.out),
        **model.summary,
        "held_out": {split: metrics for split, metrics in held_out.items() if metrics},
        "unreadable": unreadable_files,
        "skipped": list(map(asdict, source.unused_entries + unused_entries)),
    }


def _check_directories(config: FitConfig) -> None:
    if config.out.is_file():
        raise UsageError(f"--out {config.out} is a file. Pass a directory for the model.")
    if isinstance(config.folder, Path) and (config.remove or config.rename) and read_model_metadata(config.folder):
        raise UsageError(f"FOLDER {config.folder} is a model. To edit it, pass it as --out {config.folder}.")
    if config.folder and not config.add and (config.remove or config.rename):
        raise UsageError("--remove and --rename edit the model in --out. Omit FOLDER, or pass --add to add its images.")
    if not read_model_metadata(config.out) and config.is_edit:  # an invalid model.json raises in any case
        raise AuxbenchError(
            f"--add, --remove and --rename need an existing model, but --out {config.out} contains no model. "
            "Omit them, or pass the model's directory as --out."
        )


def _find_source(config: FitConfig, scratch_directory: Path) -> LabelledSource:
    """Find the labelled images, and add an empty class for each `--class-name`."""
    source = LabelledSource({}, {}, [])
    if path := config.folder or config.labels:
        find = partial(
            find_labelled_images, path, scratch_directory, label_table=config.labels, model_directory=config.out
        )
        source = find(allows_single_class=config.add)
        if config.add and _is_wrapper_of_known_classes(source, config.out):
            source = find(allows_single_class=False)
    named_classes = rename_to_known_classes({name.strip(): [] for name in config.class_name}, list(source.images))
    return replace(source, images=source.images | {name: source.images.get(name, []) for name in named_classes})


def _is_wrapper_of_known_classes(source: LabelledSource, model_directory: Path) -> bool:
    """Return whether the only class of `source` is new to the model, but has subdirectories named like its classes."""
    if len(source.images) != 1 or not (metadata := read_model_metadata(model_directory)):
        return False
    [(name, images)], keys = source.images.items(), set(map(fold_class_name, metadata["classes"]))
    subdirectories = {path.rpartition(f"/{name}/")[2].rpartition("/")[0] for path, _ in images}
    return fold_class_name(name) not in keys and not keys.isdisjoint(map(fold_class_name, subdirectories))


def _fit_model(
    config: FitConfig,
    source: LabelledSource,
    unlabelled_images: list[ImageItem],
    device: Device,
    scratch_directory: Path,
) -> tuple[ClassifierModel, FeatureSource, list[dict[str, str]]]:
    """Return the new model, the source of its features, and the unreadable files."""
    base_model = ClassifierModel.load(config.out) if config.is_edit else None
    labels, crop_size = LabelSet(), None
    if base_model:
        _check_backbone(config, base_model)
        labels, crop_size = LabelSet(base_model.classes, base_model.records), base_model.backbones.digest_crop_size
        labels.remove_entries(config.remove)
        labels.rename_classes(config.rename, allows_merging=config.overwrite)
    images_by_class = rename_to_known_classes(source.images, labels.classes)
    labelled = inspect_images(images_by_class, crop_size)
    unlabelled = inspect_images({"": unlabelled_images}, crop_size)
    log_unreadable_files(unreadable_files := labelled.unreadable_files + unlabelled.unreadable_files)
    _check_readability(images_by_class, labelled, config.max_skipped)
    if base_model and not config.overwrite:
        check_edits_are_kept(labels.records, labelled.records)
    labels.add_images(list(images_by_class), labelled.records, is_edit=config.is_edit)
    check_class_count(labels.classes)

    if previous := base_model:
        backbones = previous.backbones
    else:
        if not config.overwrite and read_model_metadata(config.out):
            previous = ClassifierModel.load(config.out)
            moved = _check_replacement(config, previous, images_by_class, labelled, unlabelled)
            used_paths = {record.path for record in labels.records}
            labels.moved = [entry for entry in moved if entry["path"] in used_paths]
        backbones = import_backbones(config.backbone or DEFAULT_FIT_BACKBONE, scratch_directory)
    features = FeatureSource(backbones, device)
    model = build_model(
        features,
        labels,
        labelled.images,
        previous=previous if previous and previous.backbones.has_same_features(backbones) else None,
        is_edit=config.is_edit,
        unlabelled=unlabelled.images,
        aux=config.aux,
    )
    return replace(model, label_type=base_model.label_type) if base_model else model, features, unreadable_files


def _check_backbone(config: FitConfig, model: ClassifierModel) -> None:
    if config.backbone not in (None, model.backbones.name):
        raise UsageError(
            f"--backbone {config.backbone} differs from {model.backbones.name}, the backbone of the model in "
            f"{config.out}. Omit --backbone when using --add, --remove or --rename."
        )


def _check_readability(images_by_class: ImagesByClass, inspected: InspectedImages, max_skipped: float) -> None:
    readable_counts = Counter(record.label for record in inspected.records)
    if unreadable_classes := [name for name, images in images_by_class.items() if images and not readable_counts[name]]:
        raise AuxbenchError(
            f"No image of {format_truncated_list(unreadable_classes)} can be read. Use JPEG, PNG or WebP files."
        )
    check_unreadable_fraction(
        {name: (len(images) - readable_counts[name], len(images)) for name, images in images_by_class.items()},
        max_skipped,
    )


def _check_replacement(
    config: FitConfig,
    model: ClassifierModel,
    images_by_class: ImagesByClass,
    labelled: InspectedImages,
    unlabelled: InspectedImages,
) -> list[dict[str, str]]:
    """Refuse to replace `model` if the input lacks any of its data, and return the images that change their class."""
    records = labelled.records
    if crop_size := model.backbones.digest_crop_size:
        records = inspect_images(images_by_class, crop_size).records
        unlabelled = inspect_images({"": list(unlabelled.images.values())}, crop_size)
    with suppress_unused_entry_log():
        pool_classes = scan_sources(config.aux, "--aux") if model.pool_classes else {}
    if losses := describe_lost_data(model, list(images_by_class), records, unlabelled.images, pool_classes):
        raise AuxbenchError(
            f"Overwriting the model in {config.out} would remove {'; '.join(losses)}. Pass --add to keep what the "
            "model has, --overwrite to discard it, or use a different --out."
        )
    return list_moved_images(model.records, records)


def _score_split(
    model: ClassifierModel, features: FeatureSource, split: str, images_by_class: ImagesByClass
) -> dict[str, Any] | None:
    """Return the metrics of `model` on a held-out `split`, without the list of mistakes, which `score` gives."""
    if not (metrics := score_images(model, features, rename_to_known_classes(images_by_class, model.classes))):
        log.warning(
            "The %s split is neither fitted nor scored, because it has no image of a training class. Its classes are "
            "%s. To add them to the model, pass that split with --add.",
            split,
            format_truncated_list(images_by_class),
        )
        return None
    return {key: value for key, value in metrics.items() if key != "mistakes"}
