"""The data of meta-training: the base classes without their test images, and the validation classes."""

from collections.abc import Mapping
from typing import Any

from auxbench.config.training import TrainConfig
from auxbench.episodes.base_split import split_base_images
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint
lazy from auxbench.model.method_spec import MethodSpec


def compute_data_fingerprint(
    data: BenchmarkData, config: TrainConfig, method: MethodSpec | None, recipe: Mapping[str, Any]
) -> str:
    """Returns the fingerprint of those images of `data`. `config`, `method` and `recipe` do not matter."""
    validation_checksums = [shard.sha256 for shard in data.require_split("val")]
    return compute_fingerprint(split_base_images(data.shards).fingerprint, validation_checksums)
