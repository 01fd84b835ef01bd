"""The `score` command: the metrics of a model on labelled images."""

import tempfile
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from auxbench.config.classifier import ScoreConfig
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.model.classifier.feature_source import FeatureSource
from auxbench.model.classifier.images import (
    ImagesByClass,
    find_labelled_images,
    log_unreadable_files,
    rename_to_known_classes,
)
from auxbench.model.classifier.metrics import (
    compute_accuracy,
    compute_class_metrics,
    compute_percentage,
    count_confusions,
)
from auxbench.model.classifier.prediction import classify_vectors
from auxbench.model.classifier.records import find_known_images, inspect_images
from auxbench.model.classifier.saved_model import ClassifierModel
from auxbench.model.nn.device import Device
from auxbench.runtime.progress import log
from auxbench.shards.images import Pixels, prepare_image
from auxbench.shards.source_images import load_content
from auxbench.sources.class_source import ImageContent

MAX_PREVIEW_COUNT = 200
PREVIEW_SIZE = 144


@dataclass(frozen=True)
class ScoreResult:
    """The `summary` that `score --json` prints, and `previews` of its first mistakes if a page was requested."""

    summary: dict[str, Any]
    previews: list[Pixels]


def score(config: ScoreConfig) -> ScoreResult:
    """Score the model in `config.model` on the labelled images in `config.directory`.

    If the source has splits, the test split is scored, or else the validation split.

    Raises:
        AuxbenchError: The model or the source is invalid, or no readable image is of a class of the model.
    """
    device, model = Device(config.device), ClassifierModel.load(config.model)
    with tempfile.TemporaryDirectory(prefix="auxbench-score-") as scratch_directory:
        source = find_labelled_images(config.directory, Path(scratch_directory), label_table=config.labels)
        split = next((split for split in ("test", "val") if split in source.held_out), None)
        if split:
            log.info("%s has splits, so only %s is scored", config.directory, split)
        images_by_class = rename_to_known_classes(source.held_out[split] if split else source.images, model.classes)
        if not (metrics := score_images(model, FeatureSource(model.backbones, device), images_by_class)):
            raise AuxbenchError(
                f"{config.directory} has no readable image of a class of the model. Its classes are "
                f"{format_truncated_list(images_by_class)}, and the model's are {format_truncated_list(model.classes)}."
            )
        images = dict(image for images in images_by_class.values() for image in images)
        mistakes = metrics["mistakes"][:MAX_PREVIEW_COUNT] if config.out else []
        previews = [_load_preview(images[mistake["path"]]) for mistake in mistakes]
    location = {"model": str(config.model), "source": str(config.directory), "split": split}
    return ScoreResult(location | metrics | {"skipped": list(map(asdict, source.unused_entries))}, previews)


def score_images(
    model: ClassifierModel, features: FeatureSource, images_by_class: ImagesByClass
) -> dict[str, Any] | None:
    """Return the metrics of `model` on `images_by_class`, or None if no readable image is of one of its classes.

    Images of other classes do not count towards the accuracy. They measure how often `is_unknown` is set.
    """
    classes = set(model.classes)
    if not any(images for name, images in images_by_class.items() if name in classes):
        return None
    inspected = inspect_images(images_by_class, model.backbones.digest_crop_size)
    log_unreadable_files(inspected.unreadable_files)
    records = inspected.records
    if not (indices := [index for index, record in enumerate(records) if record.label in classes]):
        return None
    vectors = features.embed_images([inspected.images[record.digest] for record in records], "Scoring")
    outputs = classify_vectors(model.head, vectors)
    all_predictions = [model.classes[label] for label in outputs.label.tolist()]
    confidences, unknown_flags = outputs.confidence.tolist(), outputs.is_unknown.tolist()

    def select_labels(selected_indices: list[int]) -> tuple[list[str], list[str]]:
        return [records[i].label for i in selected_indices], [all_predictions[i] for i in selected_indices]

    def compute_flag_rate(selected_indices: list[int]) -> float | None:
        return compute_percentage(sum(unknown_flags[index] for index in selected_indices), len(selected_indices))

    labels, predictions = select_labels(indices)
    class_metrics = compute_class_metrics(model.classes, labels, predictions)
    recalls = [row["correct"] / row["images"] for row in class_metrics if row["images"]]
    seen_indices = find_known_images(model.records, records)
    unseen_indices = [index for index in indices if index not in seen_indices]
    other_indices = [index for index, record in enumerate(records) if record.label not in classes]
    mistake_indices = [index for index in indices if all_predictions[index] != records[index].label]
    return {
        **compute_accuracy(labels, predictions),
        "balanced_accuracy": compute_percentage(sum(recalls), len(recalls)),
        "flagged_unknown": compute_flag_rate(indices),
        "seen_images": len(indices) - len(unseen_indices),
        "unseen": compute_accuracy(*select_labels(unseen_indices)) if unseen_indices else None,
        "other_classes": {
            "images": dict(Counter(records[index].label for index in other_indices)),
            "flagged_unknown": compute_flag_rate(other_indices),
        },
        "classes": class_metrics,
        "confused": count_confusions(labels, predictions),
        "mistakes": [
            {
                "path": records[index].path,
                "class": records[index].label,
                "taken_for": all_predictions[index],
                "confidence": round(confidences[index], 4),
                "is_unknown": unknown_flags[index],
            }
            for index in sorted(mistake_indices, key=lambda index: -confidences[index])
        ],
        "unreadable": inspected.unreadable_files,
    }


def _load_preview(content: ImageContent) -> Pixels:
    preview = prepare_image(load_content(content, ignore_suffix=True), PREVIEW_SIZE).uncropped.copy()
    preview.thumbnail((PREVIEW_SIZE, PREVIEW_SIZE))
    return np.asarray(preview)
