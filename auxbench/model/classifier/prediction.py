"""The `predict` command, and the rule that turns a head's probabilities into a prediction."""

import tempfile
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from auxbench.config.classifier import PredictConfig
from auxbench.errors import AuxbenchError
from auxbench.model.classifier.embedding import ImageEmbedder
from auxbench.model.classifier.feature_source import FeatureSource
from auxbench.model.classifier.head_fitting import UNKNOWN_THRESHOLD, BlendHead
from auxbench.model.classifier.images import ImageItem, find_images, log_unreadable_files
from auxbench.model.classifier.saved_model import CentroidHead, ClassifierModel
from auxbench.model.features.extractor import get_inference_batch_size
from auxbench.model.nn.device import Device
from auxbench.runtime.progress import Progress
from auxbench.shards.images import UnusableImageError
from auxbench.shards.source_images import load_content

HEAD_BATCH_SIZE = 1024


class Predictions(NamedTuple):
    """The predictions for a batch of images."""

    probabilities: Tensor  # [image, class]: given that the image is of some class, so each row sums to 1
    unknown_probability: Tensor  # [image]: that the image is of no class
    label: Tensor  # [image]: the index of the nearest class
    confidence: Tensor  # [image]: the probability of that class, allowing for no class
    is_unknown: Tensor  # [image]


def apply_head(head: BlendHead | CentroidHead, vectors: Tensor) -> Predictions:
    """Classify `vectors`, [image, channel], with `head`. This function can be traced for ONNX."""
    probabilities, unknown_probability = head.compute_probabilities(vectors)
    confidence = probabilities.amax(dim=1) * (1 - unknown_probability)
    is_unknown = unknown_probability > UNKNOWN_THRESHOLD
    return Predictions(probabilities, unknown_probability, probabilities.argmax(dim=1), confidence, is_unknown)


def classify_vectors(head: BlendHead | CentroidHead, vectors: Tensor) -> Predictions:
    """Classify any number of `vectors`, [image, channel], in batches that bound the memory of `head`."""
    batches = [apply_head(head, batch) for batch in vectors.split(HEAD_BATCH_SIZE)]
    return Predictions(*map(torch.cat, zip(*batches, strict=True)))


def iterate_predictions(config: PredictConfig) -> Iterator[list[dict[str, Any]]]:
    """Classify the images in `config.paths` with the model in `config.model`, and yield each batch once it is ready.

    Yields:
        A non-empty list with the `path`, `label`, `confidence` and `is_unknown` of each readable image, and `top_k` if
        `config.top_k` is above 1. Unreadable files are skipped with a warning.

    Raises:
        AuxbenchError: The model is missing or corrupt, or no image is readable.
    """
    device, model = Device(config.device), ClassifierModel.load(config.model)
    has_prediction = False
    with tempfile.TemporaryDirectory(prefix="auxbench-predict-") as scratch_directory:
        images, _ = find_images(config.paths, Path(scratch_directory))
        embedder = FeatureSource(model.backbones, device).embedder
        with Progress("Predicting", len(images), "images") as progress:
            for batch in batched(images, get_inference_batch_size(embedder.image_size, device), strict=False):
                rows = _predict_batch(model, embedder, batch, config.top_k)
                progress.advance(len(batch))
                if rows:
                    has_prediction = True
                    yield rows
    if not has_prediction:
        raise AuxbenchError("No image could be read. Use JPEG, PNG or WebP files.")


def _predict_batch(
    model: ClassifierModel, embedder: ImageEmbedder, images: tuple[ImageItem, ...], top_k: int
) -> list[dict[str, Any]]:
    paths, pixels = [], []
    for path, content in images:
        try:
            pixels.append(embedder.prepare_pixels(load_content(content, ignore_suffix=True))[0])
        except UnusableImageError as error:
            log_unreadable_files([{"path": path, "reason": str(error)}])
        else:
            paths.append(path)
    if not paths:
        return []
    predictions = apply_head(model.head, embedder.embed_pixels(pixels))
    # A stable sort breaks ties as `argmax` does.
    probabilities, labels = predictions.probabilities.sort(dim=1, descending=True, stable=True)
    confidences = probabilities[:, :top_k] * (1 - predictions.unknown_probability[:, None])
    rows = []
    for path, row_labels, row_confidences, is_unknown in zip(
        paths, labels[:, :top_k].tolist(), confidences.tolist(), predictions.is_unknown.tolist(), strict=True
    ):
        ranking = [
            {"label": model.classes[label], "confidence": round(confidence, 4)}
            for label, confidence in zip(row_labels, row_confidences, strict=True)
        ]
        rows.append({"path": path, **ranking[0], "is_unknown": is_unknown} | ({"top_k": ranking} if top_k > 1 else {}))
    return rows
