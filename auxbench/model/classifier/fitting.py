"""Builds a model from labelled images. `fit` and `FewShotClassifier` both use it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.model.classifier.feature_source import FeatureSource
from auxbench.model.classifier.head_fitting import FittedHead, fit_head
from auxbench.model.classifier.images import ImageItem
from auxbench.model.classifier.labels import LabelSet, describe_conflict, log_conflicts
from auxbench.model.classifier.metrics import compute_accuracy, count_confusions
from auxbench.model.classifier.pool_prior import embed_pool
from auxbench.model.classifier.records import ImageRecord, assign_groups, find_near_duplicate_pairs
from auxbench.model.classifier.saved_model import ClassifierModel, Examples
from auxbench.storage.remote_path import PathOrUrl

MAX_REPORTED_CONFUSIONS = 5
MAX_REPORTED_MISLABELS = 50
# A held-out image is likely mislabelled if another class is more probable than not, and this many times its own.
MIN_MISLABEL_ODDS = 10


def build_model(
    features: FeatureSource,
    labels: LabelSet,
    images: Mapping[int, ImageItem],
    *,
    previous: ClassifierModel | None = None,
    is_edit: bool = False,
    unlabelled: Mapping[int, ImageItem] | None = None,
    aux: Sequence[PathOrUrl] = (),
) -> ClassifierModel:
    """Embed what `previous` has not embedded yet, and fit a head.

    Args:
        features: Computes the features.
        labels: The classes and labelled images of the new model.
        images: By digest, the image of each of `labels.records` that `previous` lacks.
        previous: A model with the same features, whose vectors are reused.
        is_edit: Whether the new model also keeps the unlabelled images and the pool of `previous`.
        unlabelled: New unlabelled images, by digest.
        aux: Sources of new pool classes.

    Raises:
        AuxbenchError: There are fewer than two classes, or a class has no image and the backbone no text encoder.
    """
    check_class_count(labels.classes)
    classes, records = labels.classes, labels.records
    text = _get_name_vectors(features, classes, previous, is_edit)
    image_counts = labels.count_images()
    if text is None and (empty_classes := [name for name, count in image_counts.items() if not count]):
        raise AuxbenchError(
            f"These classes would contain no images: {format_truncated_list(empty_classes)}. The backbone "
            f"{features.backbones.name} has no text encoder, so it cannot recognize a class by its name. Add images, "
            "remove the classes (--remove, for an existing model), or fit a new model with --backbone accurate."
        )
    pairs = find_near_duplicate_pairs(records)
    groups = assign_groups(records, pairs)
    near_conflicts = _list_near_conflicts(records, pairs, groups)
    log_conflicts(near_conflicts, "Nearly identical images have different labels, and are both used: %s")

    examples = Examples.create_empty(features.embedder.channels)
    pool_classes: list[str] = []
    unlabelled_digests: list[int] = []
    if previous and is_edit:
        examples, pool_classes = previous.examples, previous.pool_classes
        unlabelled_digests = previous.unlabelled_digests
    label_by_name = {name: label for label, name in enumerate(classes)}
    examples = replace(
        examples,
        vectors=_get_image_vectors(features, records, images, previous),
        labels=torch.tensor([label_by_name[record.label] for record in records], dtype=torch.int64),
        digests=torch.tensor([record.digest for record in records], dtype=torch.int64),
    )
    if unlabelled:
        examples, unlabelled_digests = _add_unlabelled_images(features, examples, unlabelled_digests, unlabelled)
    if aux:
        examples, pool_classes = _add_pool_classes(examples, pool_classes, embed_pool(aux, classes, features.embedder))

    block_sizes, distance_prior = features.embedder.encoder.block_sizes, features.embedder.distance_prior
    # The similarity limit for blank images was measured on the same features as the prior.
    blank_vectors = features.embedder.embed_blank_images() if distance_prior else None
    group_ids = torch.tensor(groups, dtype=torch.int64)
    fitted = fit_head(examples, len(classes), block_sizes, text, group_ids, distance_prior, blank_vectors)
    summary = {
        "backbone": features.backbones.name,
        "images": image_counts,
        "unlabelled": len(examples.unlabelled),
        "pool_classes": len(pool_classes),
        "prior": fitted.pool_components,
        "name_weight": round(fitted.name_weight, 4),
        "leave_one_out": _summarize_leave_one_out(fitted, labels, len(records) - len(set(groups))),
        "moved": labels.moved,
        "conflicts": labels.conflicts + near_conflicts,
        "likely_mislabelled": _list_likely_mislabels(fitted, labels, examples.labels),
    }
    return ClassifierModel(
        features.backbones, classes, pool_classes, examples, records, unlabelled_digests, text, fitted.head, summary
    )


def check_class_count(classes: Sequence[str]) -> None:
    """Raise `AuxbenchError` unless there are at least two `classes`."""
    if len(classes) < 2:
        content = f"only the class {classes[0]}" if classes else "no class"
        raise AuxbenchError(f"The model would have {content}, but a classifier needs at least two classes.")


def _get_name_vectors(
    features: FeatureSource, classes: list[str], previous: ClassifierModel | None, is_edit: bool
) -> Tensor | None:
    """Return the text features of `classes`. The text encoder is loaded only for names that `previous` lacks."""
    if not previous or previous.text is None:
        return None if previous and is_edit else features.embed_names(classes)
    vectors_by_name = dict(zip(previous.classes, previous.text, strict=True))
    if new_names := [name for name in classes if name not in vectors_by_name]:
        if (vectors := features.embed_names(new_names)) is None:
            raise AuxbenchError(
                f"Cannot embed the new class names {format_truncated_list(new_names)}, because the text encoder of "
                f"{features.backbones.name} is no longer available. Restore that backbone."
            )
        vectors_by_name.update(zip(new_names, vectors, strict=True))
    return torch.stack([vectors_by_name[name] for name in classes])


def _get_image_vectors(
    features: FeatureSource,
    records: list[ImageRecord],
    images: Mapping[int, ImageItem],
    previous: ClassifierModel | None,
) -> Tensor:
    digests = [record.digest for record in previous.records] if previous else []
    known_digests = set(digests)
    new_digests = [record.digest for record in records if record.digest not in known_digests]
    vectors = features.embed_images([images[digest] for digest in new_digests], "Embedding")
    if previous:
        vectors = torch.cat([previous.examples.vectors, vectors])
    row_by_digest = {digest: row for row, digest in enumerate(digests + new_digests)}
    return vectors[torch.tensor([row_by_digest[record.digest] for record in records], dtype=torch.int64)]


def _add_unlabelled_images(
    features: FeatureSource, examples: Examples, digests: list[int], images: Mapping[int, ImageItem]
) -> tuple[Examples, list[int]]:
    """Return `examples` and their unlabelled `digests`, extended by the `images` that are new."""
    known_digests = set(digests)
    new_images = {digest: image for digest, image in images.items() if digest not in known_digests}
    vectors = features.embed_images(list(new_images.values()), "Embedding the unlabelled images")
    return replace(examples, unlabelled=torch.cat([examples.unlabelled, vectors])), [*digests, *new_images]


def _add_pool_classes(
    examples: Examples, pool_classes: list[str], features_by_class: dict[str, Tensor]
) -> tuple[Examples, list[str]]:
    """Return `examples` and `pool_classes` extended by the classes of `features_by_class` that are new."""
    new_features = {name: vectors for name, vectors in features_by_class.items() if name not in pool_classes}
    labels = [torch.full([len(rows)], label) for label, rows in enumerate(new_features.values(), len(pool_classes))]
    pool, pool_labels = torch.cat([examples.pool, *new_features.values()]), torch.cat([examples.pool_labels, *labels])
    return replace(examples, pool=pool, pool_labels=pool_labels), [*pool_classes, *new_features]


def _list_near_conflicts(
    records: list[ImageRecord], pairs: list[tuple[int, int]], groups: list[int]
) -> list[dict[str, Any]]:
    """Describe one of `pairs` for each two `groups` of different classes.

    Both images stay in the model, because colour, orientation or a small defect may be what defines the classes.
    """
    pairs_by_groups = {
        frozenset((groups[first], groups[second])): (records[first], records[second])
        for first, second in pairs
        if records[first].label != records[second].label
    }
    return [describe_conflict(pair, is_identical=False) for pair in pairs_by_groups.values()]


def _summarize_leave_one_out(fitted: FittedHead, labels: LabelSet, near_duplicate_count: int) -> dict[str, Any] | None:
    if not len(fitted.held_out_indices):
        return None
    true_classes = [labels.records[index].label for index in fitted.held_out_indices.tolist()]
    predictions = [labels.classes[label] for label in fitted.held_out_probabilities.argmax(dim=1).tolist()]
    tested_classes = set(true_classes)
    return {
        **compute_accuracy(true_classes, predictions),
        "confused": count_confusions(true_classes, predictions)[:MAX_REPORTED_CONFUSIONS],
        "near_duplicates": near_duplicate_count,
        "tested_classes": [name for name in labels.classes if name in tested_classes],
        "untested_classes": [name for name in labels.classes if name not in tested_classes],
    }


def _list_likely_mislabels(fitted: FittedHead, labels: LabelSet, true_labels: Tensor) -> list[dict[str, Any]]:
    """List the held-out images that the other images confidently assign to another class, the most certain first."""
    probabilities, indices = fitted.held_out_probabilities, fitted.held_out_indices
    if not len(indices):
        return []
    confidences, predictions = probabilities.max(dim=1)
    odds = confidences / probabilities.gather(1, true_labels[indices, None])[:, 0].clamp(min=1e-12)
    rows = ((confidences > 0.5) & (odds >= MIN_MISLABEL_ODDS)).nonzero().flatten()
    return [
        {
            "path": labels.records[indices[row]].path,
            "class": labels.records[indices[row]].label,
            "taken_for": labels.classes[predictions[row]],
            "confidence": round(float(confidences[row]), 4),
        }
        for row in rows[odds[rows].argsort(descending=True, stable=True)][:MAX_REPORTED_MISLABELS].tolist()
    ]
