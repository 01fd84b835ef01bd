"""Pipelines, and the status of a workspace."""

from pathlib import Path

from auxbench.api._options import AcceptOptions, JsonObject, WorkspaceLike, open_workspace
from auxbench.config.reproduction import ReproduceConfig
from auxbench.pipeline.reproduce import reproduce_result
from auxbench.pipeline.run import run_pipeline
from auxbench.pipeline.status import get_workspace_status
from auxbench.workspace import Workspace


def run(workspace: WorkspaceLike, pipeline: Path | str, *changes: str) -> list[JsonObject]:
    """Runs every step of a pipeline, and returns the result records of all its experiments.

    Args:
        workspace: The workspace directory, or a `Workspace`.
        pipeline: A TOML file, or the name of a packaged pipeline.
        *changes: Overrides in the syntax of `--set`, such as `"train.preset=smoke"`.
    """
    return run_pipeline(open_workspace(workspace), str(pipeline), changes).records


@AcceptOptions(ReproduceConfig)
def reproduce(workspace: Workspace, config: ReproduceConfig) -> JsonObject:
    """Runs the steps behind the file `result` again, and returns a comparison of the two results."""
    return reproduce_result(workspace, config)


def status(workspace: WorkspaceLike) -> JsonObject:
    """Returns the status of each stage of each benchmark in `workspace`, and the next command to run."""
    return get_workspace_status(open_workspace(workspace))
