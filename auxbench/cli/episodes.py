"""The `episodes` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.episodes import ExportEpisodesConfig
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.episodes.export import export_episodes
lazy from auxbench.workspace import Workspace


@click.command("episodes", epilog="Example: auxbench episodes --level 1 --shots 5 --out episodes.jsonl")
@options.add_config_options(ExportEpisodesConfig)
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool, **flags: Any) -> None:
    """Export the episodes that `eval` samples, as file names."""
    path = export_episodes(Workspace(workspace, shards), ExportEpisodesConfig(**flags))
    options.print_result(as_json, str(path), str(path))
