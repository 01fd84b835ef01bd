"""Hyperparameter search."""

from auxbench.api._options import AcceptOptions, JsonObject
from auxbench.config.tuning import TuneConfig
from auxbench.pipeline import tuning
from auxbench.workspace import Workspace


@AcceptOptions(TuneConfig)
def tune(workspace: Workspace, config: TuneConfig) -> list[JsonObject]:
    """Selects option values on validation episodes, and returns their test records, with the search under `tuning`."""
    return tuning.tune(workspace, config)
