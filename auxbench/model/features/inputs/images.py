"""The `images` input."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from auxbench.episodes.sampler import Episodes
from auxbench.model.features.inputs import InputContext, InputProvider
from auxbench.model.features.store import FeatureSource
from auxbench.model.methods import EpisodeImages
from auxbench.numerics.rng import Integers


class ImagesProvider(InputProvider):
    """Supplies pixels and the backbone for test-time adaptation, in episodes that have unlabelled images."""

    def __init__(self, context: InputContext, episodes: Episodes) -> None:
        super().__init__(context, episodes)
        self._has_unlabelled = episodes.transductive or bool(episodes.unlabelled.size)
        if self._has_unlabelled:
            self.max_batch_size = 1  # adaptation is slow and per episode, so larger batches only delay progress

    @override
    def list_indices(self) -> Integers:
        return np.arange(0)

    @override
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        if not self._has_unlabelled:
            return {}
        shards, device = self.context.data.shards, features.device

        def read_pixels(image_indices: Integers) -> Tensor:
            pixels = device.to_device(torch.from_numpy(shards.read_images(image_indices.ravel())))
            return pixels.view(*image_indices.shape, *pixels.shape[1:])

        seed_labels = [shards.compute_images_fingerprint(support.ravel()) for support in batch.support]
        images = EpisodeImages(
            backbone=features.backbone,
            support=read_pixels(batch.support),
            queries=read_pixels(batch.queries),
            unlabelled=read_pixels(batch.queries if batch.transductive else batch.unlabelled),
            seed_episode=lambda episode: device.seed_generators(seed_labels[episode]),
        )
        return {"images": images}


INPUT = ImagesProvider
