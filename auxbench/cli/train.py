"""The `train` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.training import TrainConfig
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.model.training.trainer import train
lazy from auxbench.workspace import Workspace


@click.command("train", epilog="Example: auxbench train --preset quick --level 1 --shots 5")
@options.add_config_options(TrainConfig)
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool, **flags: Any) -> None:
    """Train the backbone, then the method.

    An interrupted run resumes from its last saved state.
    """
    config = TrainConfig(**flags)
    paths = [str(checkpoint.weights_path) for checkpoint in train(Workspace(workspace, shards), config)]
    options.print_result(as_json, paths, "\n".join(paths))
