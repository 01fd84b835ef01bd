"""Feature maps of a backbone that is still being trained, which therefore cannot be cached."""

from typing import override

import torch
from torch import Tensor, nn

from auxbench.model.features.store import FeatureSource
from auxbench.model.nn.device import Device
from auxbench.numerics.rng import Integers


class LiveFeatures(FeatureSource):
    """Serves `feature_maps`, [image, channel, height, width]. Gradients flow back to them.

    Attributes:
        images: The augmented network inputs of `image_indices` in a training step, and otherwise None.
    """

    def __init__(
        self,
        image_indices: Integers,
        feature_maps: Tensor,
        backbone: nn.Module,
        device: Device,
        images: Tensor | None = None,
    ) -> None:
        self._feature_maps, self.images = feature_maps.permute(0, 2, 3, 1), images
        super().__init__(image_indices, tuple(self._feature_maps.shape[1:]), backbone, device)

    @override
    def _read_rows(self, rows: Integers) -> Tensor:
        return self._feature_maps.index_select(0, self.device.to_device(torch.from_numpy(rows)))
