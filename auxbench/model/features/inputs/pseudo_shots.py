"""The `pseudo-shots` input, which `Method.uses_pool` requests."""

from itertools import compress
from typing import Any, override

import numpy as np
import torch

from auxbench.episodes.sampler import NO_INDEX, Episodes
from auxbench.model.features.inputs import InputContext, InputProvider
from auxbench.model.features.store import FeatureSource
from auxbench.numerics.rng import Integers


class PseudoShotsProvider(InputProvider):
    """Supplies the feature maps of each way's pseudo shots, padded with zeros, and their mask."""

    reads_pool = True

    def __init__(self, context: InputContext, episodes: Episodes) -> None:
        super().__init__(context, episodes)
        self.maps_per_episode = episodes.pseudo[0].size
        base_classes = compress(context.class_set.pool, context.compute_base_class_mask())
        self._excluded_indices = np.concatenate([[NO_INDEX], *(shard.list_image_indices() for shard in base_classes)])

    @override
    def list_indices(self) -> Integers:
        return np.asarray(self.episodes.pseudo[self.episodes.pseudo != NO_INDEX])

    @override
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        is_present = ~np.isin(batch.pseudo, self._excluded_indices)
        mask = features.device.to_device(torch.from_numpy(is_present))
        feature_maps = features.get_maps(np.where(is_present, batch.pseudo, features.image_indices[0]))
        return {"pseudo": feature_maps.mul_(mask[..., None, None, None]), "present": mask}


INPUT = PseudoShotsProvider
