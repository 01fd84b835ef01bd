"""Training, and the contract checks of a method."""

import inspect
from pathlib import Path
from typing import Any

from auxbench.api._options import WorkspaceLike, document_options, open_workspace
from auxbench.config.options import get_option_fields
from auxbench.config.parsing import parse_config
from auxbench.config.training import TrainConfig
from auxbench.errors import UsageError
from auxbench.model.training import trainer
from auxbench.model.training.events import TrainingCallback
lazy from auxbench.model.methods import Method
lazy from auxbench.model.training import contract


def train(workspace: WorkspaceLike, /, *, callback: TrainingCallback | None = None, **options: Any) -> list[Path]:
    """Trains the backbone and then the method, and returns the paths of their weights. Resumes an interrupted run.

    `callback` is called with a `TrainingEvent` each time that a stage records its loss.
    """
    if not (callback is None or callable(callback)):
        raise UsageError(f"`callback` must be a function that takes a TrainingEvent, not {type(callback).__name__}.")
    checkpoints = trainer.train(open_workspace(workspace), parse_config(TrainConfig, options), callback)
    return [checkpoint.weights_path for checkpoint in checkpoints]


def _declare_train_options() -> None:
    """Replaces `**options` in the signature and the docstring of `train` with the fields of `TrainConfig`."""
    signature, fields = inspect.signature(train), get_option_fields(TrainConfig)
    workspace, callback, _ = signature.parameters.values()
    options = [
        parameter.replace(annotation=fields[name].annotation)
        for name, parameter in inspect.signature(TrainConfig).parameters.items()
    ]
    vars(train)["__signature__"] = signature.replace(parameters=[workspace, *options])
    document_options(TrainConfig)(train)
    vars(train)["__signature__"] = signature.replace(parameters=[workspace, *options, callback])


_declare_train_options()


def check_method(method: type[Method] | Path | str) -> list[str]:
    """Runs the contract tests that every built-in method passes, on random features. It needs no workspace.

    Args:
        method: A subclass of `Method`, or a value of `--method`.

    Returns:
        The names of the checks that apply to the method, all of which passed.

    Raises:
        AuxbenchError: A check failed. The message lists each failure and its usual cause.
    """
    return contract.check_method(method)
