"""A fitted classifier and its directory format.

`model.json` names the other files and is written last, so a failed `fit` leaves the previous model intact.
"""

import hashlib
import json
import re
import shutil
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from auxbench import __version__
from auxbench.errors import AuxbenchError
from auxbench.model.classifier.embedding import EmbeddingRule
from auxbench.model.classifier.head_fitting import BlendHead
from auxbench.model.classifier.images import MODEL_METADATA_FILE
from auxbench.model.classifier.records import THUMBNAIL_BYTES, ImageRecord
from auxbench.model.runs.checkpoints import BackboneCheckpoint
from auxbench.storage.files import read_json, remove_partial_files, wrap_read_errors, write_atomically, write_json

MODEL_FORMAT_VERSION = 2  # release 0.2.0 reads only version 1, which has the centroid head and the centre crop
RECOVERY_HINT = "Restore the model directory from a backup, or fit the model again with --overwrite."


@dataclass(frozen=True)
class Examples:
    """Image features, stored so that `fit --add` needs no earlier images. Field names are safetensors keys."""

    vectors: Tensor  # [labelled image, channel]
    labels: Tensor  # [labelled image]
    digests: Tensor  # [labelled image]: pixel hashes, to detect duplicates
    unlabelled: Tensor  # [unlabelled image, channel]
    pool: Tensor  # [pool image, channel]
    pool_labels: Tensor  # [pool image]

    @classmethod
    def create_empty(cls, channels: int) -> Self:
        """Create an empty set of examples for features with `channels` dimensions."""
        vectors, integers = torch.zeros(0, channels), torch.zeros(0, dtype=torch.int64)
        return cls(vectors, integers, integers, vectors, vectors, integers)


@dataclass(frozen=True)
class CentroidHead:
    """The head of 0.2.0: a cosine classifier on centred, projected features. Field names are safetensors keys."""

    centre: Tensor  # [channel]
    projection: Tensor  # [channel, channel]
    weights: Tensor  # [class, channel]: the centroids, whose norm is the logit scale

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return len(self.weights)

    def compute_probabilities(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class probabilities, [image, class], of `vectors`, and a zero probability of no class, [image]."""
        projected = functional.normalize((vectors - self.centre) @ self.projection, dim=-1)
        return (projected @ self.weights.T).softmax(dim=-1), torch.zeros_like(vectors[:, 0])


@dataclass(frozen=True)
class BackboneSet:
    """The `checkpoints` that `--backbone name` selects, and the `rule` by which they embed an image."""

    name: str
    checkpoints: tuple[BackboneCheckpoint, ...]
    rule: EmbeddingRule

    @property
    def digest_crop_size(self) -> int | None:
        """The `crop_size` with which `inspect_images` reproduces the digests of a model with these backbones."""
        return self.checkpoints[0].image_size if self.rule is EmbeddingRule.CENTRE_CROP else None

    def has_same_features(self, other: BackboneSet) -> bool:
        """Return whether `other` computes the same vectors. A checkpoint's name is a fingerprint of its content."""
        names, other_names = ([checkpoint.name for checkpoint in each.checkpoints] for each in (self, other))
        return (names, self.rule) == (other_names, other.rule)


@dataclass(frozen=True)
class ClassifierModel:
    """A fitted classifier.

    Attributes:
        backbones: The networks that compute the features.
        classes: Class names, in label order.
        pool_classes: Pool class names, in the order of `examples.pool_labels`.
        examples: The features from which the head was fitted.
        records: One for each row of `examples.vectors`.
        unlabelled_digests: One for each row of `examples.unlabelled`, or 0 where it is unknown.
        text: The features of the class names, [class, text channel], or None if the backbone has no text encoder.
        head: Maps features to probabilities.
        summary: The summary of the fit.
        label_type: The Python type of the labels that `FewShotClassifier` was given.
    """

    backbones: BackboneSet
    classes: list[str]
    pool_classes: list[str]
    examples: Examples
    records: list[ImageRecord]
    unlabelled_digests: list[int]
    text: Tensor | None
    head: BlendHead | CentroidHead
    summary: dict[str, Any]
    label_type: str = "str"

    def save(self, directory: Path) -> None:
        """Write the model to `directory`, which the caller has locked, and delete the previous model's files."""
        previous_metadata = read_model_metadata(directory)
        for prefix in ("backbone-", "classifier-", MODEL_METADATA_FILE):
            remove_partial_files(directory, prefix)
        file_stems = {}
        for number, checkpoint in enumerate(self.backbones.checkpoints, 1):
            file_stems["backbone" if number == 1 else f"backbone_{number}"] = checkpoint.name
            if checkpoint.directory.resolve() != directory.resolve():
                for path in (checkpoint.weights_path, checkpoint.metadata_path):
                    with write_atomically(directory / path.name) as partial_path:
                        shutil.copyfile(path, partial_path)
        tensors = vars(self.examples) | vars(self.head) | _pack_records(self.records)
        tensors["unlabelled_digests"] = torch.tensor(self.unlabelled_digests, dtype=torch.int64)
        if self.text is not None:
            tensors["name_vectors"] = self.text
        data = safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
        checksum = hashlib.sha256(data).hexdigest()
        file_stems["classifier"] = f"classifier-{checksum[:16]}"
        with write_atomically(directory / f"{file_stems['classifier']}.safetensors") as partial_path:
            partial_path.write_bytes(data)
        metadata = {
            "format_version": MODEL_FORMAT_VERSION,
            "version": __version__,
            "files": file_stems,
            "sha256": checksum,
            "classes": self.classes,
            "pool_classes": self.pool_classes,
            "fit": self.summary,
            "backbone": self.backbones.name,
            "embedding_rule": self.backbones.rule.value,
            "label_type": self.label_type,
        }
        write_json(directory / MODEL_METADATA_FILE, metadata)
        if previous_metadata:
            for stem in set(previous_metadata["files"].values()) - set(file_stems.values()):
                for suffix in ("safetensors", "json"):
                    (directory / f"{stem}.{suffix}").unlink(missing_ok=True)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the model in `directory`. Raise `AuxbenchError` if it is missing or corrupt."""
        if not (metadata := read_model_metadata(directory)):
            raise AuxbenchError(
                f"{directory} is not a model directory: it has no {MODEL_METADATA_FILE}. "
                "Pass the directory that `auxbench fit --out` wrote."
            )
        classes, path = metadata["classes"], directory / f"{metadata['files']['classifier']}.safetensors"
        with wrap_read_errors(path, RECOVERY_HINT):
            data = path.read_bytes()
            if hashlib.sha256(data).hexdigest() != metadata["sha256"]:
                raise ValueError("the file is corrupt (SHA-256 mismatch)")
            tensors = safetensors.torch.load(data)
            examples = Examples(**{field.name: tensors[field.name] for field in fields(Examples)})
            head_class = BlendHead if "class_weights" in tensors else CentroidHead
            head = head_class(**{field.name: tensors[field.name] for field in fields(head_class)})
        if len(classes) != head.class_count:
            raise AuxbenchError(
                f"{directory / MODEL_METADATA_FILE} lists {len(classes)} classes, but the classifier "
                f"has {head.class_count}. {RECOVERY_HINT}"
            )
        stems = [stem for role, stem in sorted(metadata["files"].items()) if role != "classifier"]
        checkpoints = tuple(BackboneCheckpoint(directory, stem) for stem in stems)
        for checkpoint in checkpoints:
            with wrap_read_errors(checkpoint.metadata_path, RECOVERY_HINT):
                _ = checkpoint.metadata["backbone"], checkpoint.image_size, checkpoint.checksum  # required keys
        with wrap_read_errors(directory / MODEL_METADATA_FILE, RECOVERY_HINT):
            rule = EmbeddingRule(metadata.get("embedding_rule", EmbeddingRule.CENTRE_CROP))
            return cls(
                BackboneSet(metadata.get("backbone") or checkpoints[0].metadata["backbone"], checkpoints, rule),
                classes,
                metadata["pool_classes"],
                examples,
                _unpack_records(tensors, classes),
                tensors.get("unlabelled_digests", torch.zeros(len(examples.unlabelled), dtype=torch.int64)).tolist(),
                tensors.get("name_vectors"),
                head,
                metadata["fit"],
                metadata.get("label_type", "str"),
            )


def _pack_records(records: list[ImageRecord]) -> dict[str, Tensor]:
    """Return the tensors that store `records`, except for the labels and digests, which are in `Examples`."""
    rows = [[record.path, len(record.thumbnails), record.is_edited, *record.former_labels] for record in records]
    thumbnails = b"".join(thumbnail for record in records for thumbnail in record.thumbnails)
    return {
        name: torch.from_numpy(np.frombuffer(data, np.uint8).copy())
        for name, data in (("image_records", json.dumps(rows).encode()), ("image_thumbnails", thumbnails))
    }


def _unpack_records(tensors: dict[str, Tensor], classes: list[str]) -> list[ImageRecord]:
    labels, digests = [classes[label] for label in tensors["labels"].tolist()], tensors["digests"].tolist()
    if "image_records" not in tensors:  # written by 0.2.0
        return list(map(ImageRecord, labels, digests, strict=True))
    rows = json.loads(tensors["image_records"].numpy().tobytes())
    thumbnails = (row.tobytes() for row in tensors["image_thumbnails"].numpy().reshape(-1, THUMBNAIL_BYTES))
    return [
        ImageRecord(label, digest, path, tuple(islice(thumbnails, thumbnail_count)), is_edited, tuple(former_labels))
        for label, digest, (path, thumbnail_count, is_edited, *former_labels) in zip(labels, digests, rows, strict=True)
    ]


def read_model_metadata(directory: Path) -> dict[str, Any] | None:
    """Read `model.json` in `directory`, or return None if there is none. Raise `AuxbenchError` if it is invalid."""
    path = directory / MODEL_METADATA_FILE
    if not path.is_file():
        return None
    with wrap_read_errors(path, "It does not describe an auxbench model. Pass a different directory.", AttributeError):
        hint = "Restore it from a backup, or delete it and fit the model again."
        metadata = read_json(path, hint, MODEL_FORMAT_VERSION)
        # `save` deletes the files that these entries name, so they must not be arbitrary paths.
        for role, stem in metadata["files"].items():
            if not re.fullmatch(rf"{'classifier' if role == 'classifier' else 'backbone'}-[0-9a-f]+", stem):
                raise ValueError(f"files.{role} has the invalid value {stem!r}")
        _ = metadata["files"]["backbone"], metadata["files"]["classifier"]  # required keys
        classes = metadata["classes"]
        if not isinstance(classes, list) or len({name for name in classes if isinstance(name, str)}) < len(classes):
            raise ValueError("classes must be a list of distinct strings")
    return metadata
