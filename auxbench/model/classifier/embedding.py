"""Feature extraction for `fit` and `predict`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.classifier.images import ImageItem
from auxbench.model.classifier.unknown import DistancePrior
from auxbench.model.features.extractor import get_inference_batch_size
from auxbench.model.methods import pool_and_normalize
from auxbench.model.nn.backbones import Backbone
from auxbench.model.nn.device import Device
from auxbench.model.nn.hub import HubModel
from auxbench.model.nn.transforms import normalize_pixels
from auxbench.model.runs.checkpoints import BackboneCheckpoint
from auxbench.runtime.progress import Progress
from auxbench.shards.images import Pixels, PreparedImage, UnusableImageError, decode_image, prepare_image
from auxbench.shards.source_images import load_content

# A backbone with a text encoder comes first, because class names are compared with the first block of a vector.
BACKBONES_BY_PRESET = {
    "fast": ("facebook/dinov2-small",),
    "accurate": ("google/siglip2-base-patch16-224", "facebook/dinov2-small"),
}
# DINOv2's features separate unrelated classes best. About 3% of the images of a broad class, such as "chair", have a
# cosine similarity below exp(-1.5) to one example.
DISTANCE_PRIORS = {
    BACKBONES_BY_PRESET["fast"]: DistancePrior(block_index=0, max_distance=1.5),
    BACKBONES_BY_PRESET["accurate"]: DistancePrior(block_index=1, max_distance=1.5),
}
BLANK_PIXEL_VALUES = (0, 128)  # the features of white and of saturated colours are close to those of grey
SECONDARY_NORM = 0.6  # of the features of each backbone after the first
TEXTURE_MODEL_TYPE = "dinov2"
TEXTURE_DEPTH = 2 / 3  # the fraction of the layers that precedes the tokens of a texture block
TEXTURE_NORM = 3.0  # texture blocks are nearly parallel, so at unit length their differences would carry no weight


class EmbeddingRule(StrEnum):
    """How an image becomes a vector. The values are stored in models."""

    CENTRE_CROP = "centre-crop"  # the backbone's own resize and crop, as in models of 0.2.0
    WHOLE_IMAGE = "whole-image"  # a bicubic resize of both sides to the backbone's input size


@dataclass(frozen=True)
class EmbeddedImages:
    """The features of the readable images in a list, and the errors of the others."""

    indices: list[int]  # of the readable images in the list
    vectors: Tensor  # [image, channel]: on the CPU
    unreadable_files: list[dict[str, str]]  # each has a `path` and a `reason`


class ImageEncoder(nn.Module):
    """Maps pixels from 0 to 255, [image, side, side, RGB], to concatenated blocks, whose lengths are `block_sizes`.

    Each backbone gives a block with its features. Under `EmbeddingRule.WHOLE_IMAGE`, DINOv2 also gives a texture
    block: the standard deviation of each channel over the patch tokens of an inner layer. Each block has a fixed norm,
    which is 1 for the first.
    """

    def __init__(self, backbones: Sequence[Backbone], rule: EmbeddingRule) -> None:
        super().__init__()
        self.backbones, self.rule = nn.ModuleList(backbones), rule
        self.block_sizes: list[int] = []
        for backbone in backbones:
            self.block_sizes += [backbone.channels] * (2 if self._has_texture_block(backbone) else 1)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the vectors, [image, channel], of `pixels`."""
        images = normalize_pixels(pixels)
        blocks = []
        for index, backbone in enumerate(self.backbones):
            features, *texture = self._compute_blocks(backbone, images)
            blocks += [SECONDARY_NORM * features if index else features, *texture]
        return torch.cat(blocks, dim=1)

    def _has_texture_block(self, backbone: nn.Module) -> bool:
        is_supported = isinstance(backbone, HubModel) and backbone.model.config.model_type == TEXTURE_MODEL_TYPE
        return is_supported and self.rule is EmbeddingRule.WHOLE_IMAGE

    def _compute_blocks(self, backbone: nn.Module, images: Tensor) -> list[Tensor]:
        if self.rule is EmbeddingRule.CENTRE_CROP or not isinstance(backbone, HubModel):
            return [pool_and_normalize(backbone(images))]
        if not self._has_texture_block(backbone):
            return [pool_and_normalize(backbone(images, crop=False))]
        layers, outputs = backbone.model.encoder.layer, list[Tensor]()
        layer = layers[round(TEXTURE_DEPTH * len(layers)) - 1]
        with layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output)):
            features = pool_and_normalize(backbone(images, crop=False))
        patch_tokens = outputs[0][:, 1:].float()
        deviations = functional.layer_norm(patch_tokens, [backbone.channels]).std(dim=1)
        return [features, TEXTURE_NORM * functional.normalize(deviations, dim=1)]


@dataclass(frozen=True)
class ImageEmbedder:
    """Computes the feature vectors of images with `encoder`, whose backbones take `image_size`, on `device`."""

    encoder: ImageEncoder
    rule: EmbeddingRule
    image_size: int
    device: Device
    distance_prior: DistancePrior | None = None  # for `fit_head`, if it was measured for these features

    @classmethod
    def load(cls, checkpoints: Sequence[BackboneCheckpoint], rule: EmbeddingRule, device: Device) -> Self:
        """Load the backbones of `checkpoints` onto `device`."""
        encoder = ImageEncoder([checkpoint.load(device) for checkpoint in checkpoints], rule).eval()
        names = tuple(checkpoint.metadata["backbone"] for checkpoint in checkpoints)
        distance_prior = DISTANCE_PRIORS.get(names) if rule is EmbeddingRule.WHOLE_IMAGE else None
        return cls(encoder, rule, checkpoints[0].image_size, device, distance_prior)

    @property
    def channels(self) -> int:
        """The length of a feature vector."""
        return sum(self.encoder.block_sizes)

    def embed_images(self, images: Sequence[ImageItem], progress_label: str) -> EmbeddedImages:
        """Compute the feature vectors of `images`, and report progress under `progress_label`."""
        indices, unreadable_files = [], []
        # One buffer, because small tensors that outlive a batch's activations fragment the heap.
        vectors, embedded_count = torch.empty(len(images), self.channels), 0

        def decode_images(progress: Progress) -> Iterator[Pixels]:
            for index, (path, content) in enumerate(images):
                try:
                    pixels, _ = self.prepare_pixels(load_content(content, ignore_suffix=True))
                except (UnusableImageError, PermissionError) as error:
                    unreadable_files.append({"path": path, "reason": str(getattr(error, "strerror", error))})
                else:
                    indices.append(index)
                    yield pixels
                progress.advance()

        with Progress(progress_label, len(images), "images") as progress:
            decoded_images = decode_images(progress)
            while batch := list(islice(decoded_images, get_inference_batch_size(self.image_size, self.device))):
                vectors[embedded_count : embedded_count + len(batch)] = self.embed_pixels(batch)
                embedded_count += len(batch)
        return EmbeddedImages(indices, vectors[:embedded_count], unreadable_files)

    def embed_pixels(self, batch: Sequence[Pixels]) -> Tensor:
        """Return the vectors, [image, channel], on the CPU, of one `batch` of results of `prepare_pixels`."""
        with torch.no_grad(), self.device.autocast():
            vectors: Tensor = self.encoder(self.device.to_device(torch.from_numpy(np.stack(batch))))
        return vectors.cpu()

    def embed_blank_images(self) -> Tensor:
        """Return the vectors, [image, channel], of uniform images with `BLANK_PIXEL_VALUES`."""
        shape = self.image_size, self.image_size, 3
        return self.embed_pixels([np.full(shape, value, np.uint8) for value in BLANK_PIXEL_VALUES])

    def prepare_pixels(self, source: bytes | Pixels) -> tuple[Pixels, PreparedImage]:
        """Decode `source`, and return the encoder's square input and the decoded image.

        Raises:
            UnusableImageError: `source` is not a readable image.
        """
        backbone = self.encoder.backbones[0]
        if self.rule is EmbeddingRule.CENTRE_CROP and isinstance(backbone, HubModel) and backbone.has_resize_rule:
            prepared = prepare_image(source, backbone.preprocessing.resize_size)
            return np.asarray(backbone.preprocessing.resize_image(prepared.uncropped)), prepared
        prepared = prepare_image(source, self.image_size)
        if self.rule is EmbeddingRule.CENTRE_CROP:
            return decode_image(prepared.encoded), prepared
        square = prepared.uncropped.resize((self.image_size, self.image_size), Image.Resampling.BICUBIC)
        return np.asarray(square), prepared
