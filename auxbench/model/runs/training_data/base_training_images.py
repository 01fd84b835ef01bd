"""The data of pre-training: the base classes without their validation and test images."""

from collections.abc import Mapping
from typing import Any

from auxbench.config.training import TrainConfig
from auxbench.episodes.base_split import split_base_images
from auxbench.model.runs.training_data.backbone_images import BackboneImages
from auxbench.shards.benchmark_data import BenchmarkData
lazy from auxbench.model.method_spec import MethodSpec


def compute_data_fingerprint(
    data: BenchmarkData, config: TrainConfig, method: MethodSpec | None, recipe: Mapping[str, Any]
) -> str:
    """Returns the fingerprint of those images of `data`. `config`, `method` and `recipe` do not matter."""
    return BackboneImages(data.shards, split_base_images(data.shards).train, []).fingerprint
