"""Method inputs that a cross-domain evaluation takes from the benchmark that the weights were trained on."""

from dataclasses import replace
from typing import Any, override

import numpy as np
from torch import Tensor

from auxbench.episodes.sampler import Episodes
from auxbench.model.evaluation.subjects import BackboneFeatures
from auxbench.model.features.inputs import InputContext, InputProvider
from auxbench.model.features.inputs.feature_mean import FeatureMeanProvider
from auxbench.model.features.store import FeatureSource
from auxbench.model.nn.device import Device
from auxbench.numerics.rng import Integers
from auxbench.shards.benchmark_data import BenchmarkData


class SourceMeanProvider(InputProvider):
    """Supplies `feature-mean` from the training classes of `source`, so that no training image of the target is read.

    `origin` has the backbone. Call `compute_mean` before `load`.
    """

    def __init__(
        self, context: InputContext, episodes: Episodes, source: BenchmarkData, origin: BackboneFeatures
    ) -> None:
        super().__init__(context, episodes)
        self._provider = FeatureMeanProvider(replace(context, data=source), episodes)
        self._source_indices = self._provider.list_indices()
        self._origin = replace(origin, runs=replace(origin.runs, name=source.benchmark.name), shards=source.shards)
        self._mean: Tensor | None = None

    def compute_mean(self, device: Device) -> None:
        """Embeds the source's images on `device`, and keeps their mean on the CPU, from where any rank can copy it."""
        with self._origin.open_features(self._source_indices, device) as features:
            self._mean = self._provider.load(features, self.episodes, slice(None))["feature_mean"].cpu()

    @override
    def list_indices(self) -> Integers:
        return np.arange(0)

    @override
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        assert self._mean is not None
        return {"feature_mean": features.device.to_device(self._mean)}

    @override
    def compute_fingerprint(self) -> str:
        return self._origin.shards.compute_images_fingerprint(self._source_indices)
