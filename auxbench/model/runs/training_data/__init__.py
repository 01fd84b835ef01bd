"""The kinds of data that checkpoints are trained on, shared by the training stages and the staleness checks.

A checkpoint's metadata names its kind as `training_data`. Each file exports
`compute_data_fingerprint(data, config, method, recipe)`, which gives the value that the metadata's `data` would have if
the checkpoint were trained now. `recipe` is the stored JSON. A backbone's check has no `method`, and imports no torch.
"""

from collections.abc import Mapping
from typing import Any

from auxbench.config.training import TrainConfig
from auxbench.runtime.registry import TRAINING_DATA
from auxbench.shards.benchmark_data import BenchmarkData
lazy from auxbench.model.method_spec import MethodSpec


def has_current_training_data(
    metadata: Mapping[str, Any], data: BenchmarkData, config: TrainConfig, method: MethodSpec | None = None
) -> bool:
    """Returns whether the checkpoint with `metadata` was trained on what `config` now selects from `data`.

    The checkpoint of a method needs that `method`.
    """
    if "data" not in metadata:  # an imported backbone, or a base classifier, which its backbone's check covers
        return True
    compute_data_fingerprint = TRAINING_DATA.load(metadata.get("training_data") or _infer_training_data(metadata))
    return bool(metadata["data"] == compute_data_fingerprint(data, config, method, metadata["recipe"]))


def _infer_training_data(metadata: Mapping[str, Any]) -> str:
    """Migrates the metadata of release 0.2.0 or earlier, which has no `training_data`."""
    if "embedding_sha256" in metadata:
        return "fit-episodes" if "fits" in metadata else "training-episodes"
    if "base_split" in metadata:
        return "base-images" if "meta_recipe" in metadata else "base-training-images"
    return "backbone-images"
