"""The images that every run of the `end-to-end` stage samples episodes from: the training and validation classes."""

from collections.abc import Mapping
from typing import Any

from auxbench.config.training import TrainConfig
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint
lazy from auxbench.model.method_spec import MethodSpec


def compute_data_fingerprint(
    data: BenchmarkData, config: TrainConfig, method: MethodSpec | None, recipe: Mapping[str, Any]
) -> str:
    """Returns the fingerprint of those images of `data`. `config`, `method` and `recipe` do not matter."""
    return compute_fingerprint([[shard.sha256 for shard in data.require_split(split)] for split in ("train", "val")])
