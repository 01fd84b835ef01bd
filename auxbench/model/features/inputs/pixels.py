"""The `pixels` input."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from auxbench.episodes.sampler import Episodes
from auxbench.model.features.inputs import InputProvider
from auxbench.model.features.live import LiveFeatures
from auxbench.model.features.store import FeatureSource
from auxbench.model.methods._pixels import EpisodePixels
from auxbench.model.nn.transforms import normalize_pixels
from auxbench.numerics.rng import Integers

MAX_EPISODES_PER_BATCH = 4  # a method that runs the backbone holds its activations for the whole batch


class PixelsProvider(InputProvider):
    """Supplies `extra_inputs["pixels"]` to a method that runs the backbone itself, in training and in evaluation."""

    max_batch_size = MAX_EPISODES_PER_BATCH

    @override
    def list_indices(self) -> Integers:
        return np.arange(0)

    @override
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        support, queries = (self._load_images(features, indices) for indices in (batch.support, batch.queries))
        return {"pixels": EpisodePixels(features.backbone, support, queries)}

    def _load_images(self, features: FeatureSource, image_indices: Integers) -> Tensor:
        device, flat_indices = features.device, image_indices.ravel()
        if isinstance(features, LiveFeatures) and features.images is not None:
            rows = np.searchsorted(features.image_indices, flat_indices)
            images = features.images[device.to_device(torch.from_numpy(rows))]
        else:
            pixels = torch.from_numpy(self.context.data.shards.read_images(flat_indices))
            images = normalize_pixels(device.to_device(pixels))
        return torch.unflatten(images, 0, image_indices.shape)


INPUT = PixelsProvider
