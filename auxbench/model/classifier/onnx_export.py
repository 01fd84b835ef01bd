"""The `export` command: one ONNX graph with a model's resize, backbones and head."""

import json
import logging
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from PIL import Image
from torch import Tensor, nn

from auxbench import __version__
from auxbench.config.classifier import ExportConfig
from auxbench.errors import AuxbenchError, get_first_line
from auxbench.model.classifier.embedding import EmbeddingRule, ImageEmbedder
from auxbench.model.classifier.feature_source import FeatureSource
from auxbench.model.classifier.prediction import Predictions, apply_head
from auxbench.model.classifier.saved_model import ClassifierModel
from auxbench.model.nn.device import Device
from auxbench.runtime.progress import log
from auxbench.shards.images import Pixels
from auxbench.storage.files import write_atomically

OPSET_VERSION = 20
INPUT_NAME = "image"
OUTPUT_NAMES = (*Predictions._fields, "features")
MAX_WEIGHT_BYTES = 2_000_000_000  # one ONNX file holds at most 2 GiB
PROBE_SHAPES = ((3 / 2, 5 / 2), (5 / 4, 3 / 4))  # height and width, as multiples of the backbone's input size
# `predict` passes the square of a 0.2.0 model through JPEG, which the graph does not reproduce.
MIN_FEATURE_COSINES = {EmbeddingRule.WHOLE_IMAGE: 0.9995, EmbeddingRule.CENTRE_CROP: 0.98}
MAX_HEAD_DIFFERENCE = 0.002  # in a probability, for the same features


class _ExportedClassifier(nn.Module):
    """Maps uint8 images of any size, [image, height, width, RGB], to the values of `OUTPUT_NAMES`."""

    def __init__(self, model: ClassifierModel, embedder: ImageEmbedder) -> None:
        super().__init__()
        self.encoder, self.head, self.size = embedder.encoder, model.head, embedder.image_size
        self.is_cropped = embedder.rule is EmbeddingRule.CENTRE_CROP

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Resize `image` as Pillow does, one axis at a time with 8-bit results, and classify it."""
        rows, columns = (torch.arange(image.shape[axis], dtype=torch.float32) + 0.5 for axis in (1, 2))
        height, width = rows[-1] + 0.5, columns[-1] + 0.5
        side = torch.minimum(height, width)
        pixels = image.permute(0, 3, 1, 2).float()
        pixels = (
            (pixels @ self._build_filter(columns, width, side if self.is_cropped else width).T).round().clamp(0, 255)
        )
        pixels = (self._build_filter(rows, height, side if self.is_cropped else height) @ pixels).round().clamp(0, 255)
        features = self.encoder(pixels.permute(0, 2, 3, 1))
        return *apply_head(self.head, features), features

    def _build_filter(self, positions: Tensor, length: Tensor, span: Tensor) -> Tensor:
        """Return the antialiased bicubic weights, [output pixel, input pixel], for the central `span` of an axis.

        ONNX's own Resize has no antialiasing in several runtimes, whereas all of them can multiply matrices.
        """
        scale = span / self.size
        centres = (length - span) / 2 + (torch.arange(self.size, dtype=torch.float32) + 0.5) * scale
        x = ((positions - centres[:, None]) / scale.clamp(min=1)).abs().clamp(max=2)
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
        return weights / weights.sum(dim=1, keepdim=True)


def export_model(config: ExportConfig) -> dict[str, Any]:
    """Write the model in `config.model` to `config.out` as ONNX, once the graph has been checked against `predict`.

    Returns:
        The summary that `export --json` prints: the file, its interface, and the differences that the check found.

    Raises:
        AuxbenchError: The model is invalid or too large, its backbone cannot be exported, or the check fails.
    """
    model = ClassifierModel.load(config.model)
    device = Device("cpu")
    device.bfloat16 = False  # the graph computes in float32
    embedder = FeatureSource(model.backbones, device).embedder
    if (weight_bytes := sum(tensor.nbytes for tensor in embedder.encoder.state_dict().values())) > MAX_WEIGHT_BYTES:
        raise AuxbenchError(
            f"The backbone {model.backbones.name} has {weight_bytes / 1e9:.1f} GB of weights, but an ONNX file holds "
            f"at most {MAX_WEIGHT_BYTES / 1e9:g} GB. Fit the model with a smaller --backbone."
        )
    log.info("Converting to ONNX")
    graph = _convert_model(model, embedder)
    log.info("Checking the graph against predict")
    differences = _check_graph(graph, model, embedder)
    with write_atomically(config.out) as partial_path:
        partial_path.write_bytes(graph.SerializeToString())
    interface = {"input": INPUT_NAME, "outputs": list(OUTPUT_NAMES), "classes": model.classes}
    return {"file": str(config.out), "bytes": config.out.stat().st_size, **interface, "check": differences}


def _convert_model(model: ClassifierModel, embedder: ImageEmbedder) -> onnx.ModelProto:
    example = torch.zeros(2, embedder.image_size + 3, embedder.image_size + 5, 3, dtype=torch.uint8)
    for logger_name in ("torch.onnx", "onnxscript"):  # they warn of optimizations that they skip
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _ExportedClassifier(model, embedder).eval(),
                (example,),
                input_names=[INPUT_NAME],
                output_names=OUTPUT_NAMES,
                dynamic_shapes=({0: "batch", 1: "height", 2: "width"},),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise AuxbenchError(
            f"Cannot convert the backbone {model.backbones.name} to ONNX: "
            f"{get_first_line(error.__cause__ or error, 300)}. Fit the model with another --backbone."  # type: ignore[arg-type]
        ) from error
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this installation
    onnx.helper.set_model_props(graph, {"classes": json.dumps(model.classes), "auxbench_version": __version__})
    return graph


def _check_graph(graph: onnx.ModelProto, model: ClassifierModel, embedder: ImageEmbedder) -> dict[str, Any]:
    """Run `graph` and the code of `predict` on a landscape and a portrait image, and return their worst differences.

    The features and the head have separate limits, because near a decision boundary a correct head amplifies the
    8-bit rounding of the resize.
    """
    evaluator, probes = ReferenceEvaluator(graph), _make_probe_images(embedder.image_size)
    with np.errstate(all="ignore"):  # the reference Sigmoid and Where evaluate both of their branches
        results = [evaluator.run(None, {INPUT_NAME: probe[None]}) for probe in probes]
    *outputs, features = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*results, strict=True))
    expected_features = embedder.embed_pixels([embedder.prepare_pixels(probe)[0] for probe in probes])
    similarity = float(torch.cosine_similarity(features, expected_features).min())
    head_difference = _measure_difference(Predictions(*outputs), apply_head(model.head, features))
    min_similarity = MIN_FEATURE_COSINES[embedder.rule]
    if not (similarity >= min_similarity and head_difference <= MAX_HEAD_DIFFERENCE):  # also if either is NaN
        raise AuxbenchError(
            f"The ONNX graph differs from predict, so it was not written: the features have a cosine similarity of "
            f"{similarity:.4f} (minimum {min_similarity}), and the head's probabilities differ by "
            f"{head_difference:.4f} (maximum {MAX_HEAD_DIFFERENCE}). Fit a new model, or use another --backbone."
        )
    difference = _measure_difference(Predictions(*outputs), apply_head(model.head, expected_features))
    return {
        "images": len(probes),
        "min_feature_cosine": round(similarity, 6),
        "max_probability_difference": round(difference, 6),
    }


def _measure_difference(actual: Predictions, expected: Predictions) -> float:
    """Return the largest difference between any probability of `actual` and that of `expected`."""
    names = ("probabilities", "unknown_probability", "confidence")
    return float(torch.stack([(getattr(actual, name) - getattr(expected, name)).abs().max() for name in names]).max())


def _make_probe_images(size: int) -> list[Pixels]:
    """Return smooth random colour patterns of `PROBE_SHAPES`, for a backbone whose input size is `size`."""
    patterns = np.random.default_rng(0).integers(0, 256, (len(PROBE_SHAPES), 6, 6, 3), dtype=np.uint8)
    return [
        np.asarray(Image.fromarray(pattern).resize((int(width * size), int(height * size)), Image.Resampling.BICUBIC))
        for pattern, (height, width) in zip(patterns, PROBE_SHAPES, strict=True)
    ]
