"""The Python API: one function per command, which takes the command's flags as keywords. See docs/api.md."""

from auxbench.errors import AuxbenchError, UsageError
from auxbench.workspace import Workspace
lazy from auxbench.api._benchmark import (
    audit,
    build_levels,
    download,
    episode_dataset,
    episodes,
    estimate_shards,
    neighbours,
    shard,
    verify,
    why,
)
lazy from auxbench.api._classifier import export, fit, predict, score
lazy from auxbench.api._estimator import FewShotClassifier
lazy from auxbench.api._evaluation import analyse, evaluate, evaluate_model, image_dataset
lazy from auxbench.api._pipeline import reproduce, run, status
lazy from auxbench.api._results import compare, report
lazy from auxbench.api._training import check_method, train
lazy from auxbench.api._tuning import tune

__all__ = [
    "AuxbenchError", "FewShotClassifier", "UsageError", "Workspace", "analyse", "audit", "build_levels", "check_method",
    "compare", "download", "episode_dataset", "episodes", "estimate_shards", "evaluate", "evaluate_model", "export",
    "fit", "image_dataset", "neighbours", "predict", "report", "reproduce", "run", "score", "shard", "status", "train",
    "tune", "verify", "why",
]  # fmt: skip
