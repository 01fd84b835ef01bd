"""The `feature-mean` input."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from auxbench.episodes.related_classes import list_first_image_indices
from auxbench.episodes.sampler import Episodes
from auxbench.errors import AuxbenchError
from auxbench.model.features.inputs import InputProvider
from auxbench.model.features.store import FeatureSource
from auxbench.numerics.rng import Integers


class FeatureMeanProvider(InputProvider):
    """Supplies the mean over the training classes of each one's mean feature vector."""

    @override
    def list_indices(self) -> Integers:
        return np.concatenate(self._list_indices_by_class())

    @override
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        def compute_mean() -> Tensor:
            class_means = [features.get_vectors(indices).mean(dim=0) for indices in self._list_indices_by_class()]
            return torch.stack(class_means).mean(dim=0)

        return {"feature_mean": features.get_statistic("feature-mean", compute_mean)}

    def _list_indices_by_class(self) -> list[Integers]:
        if not (classes := self.context.list_training_classes()):
            raise AuxbenchError(
                f"{self.context.method.name} subtracts the mean feature of the training classes, and "
                f"{self.context.data.benchmark.name} has none. Rebuild it with a train split, or use another --method."
            )
        return [list_first_image_indices(shard) for shard in classes]


INPUT = FeatureMeanProvider
