"""The `status` command."""

from pathlib import Path

import click

from auxbench.cli import options
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.pipeline.status import get_workspace_status
lazy from auxbench.report.tables import format_status
lazy from auxbench.workspace import Workspace


@click.command("status", epilog="Example: auxbench status --workspace demo")
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool) -> None:
    """Show the status of each stage, and the next command to run."""
    status = get_workspace_status(Workspace(workspace, shards))
    options.print_result(as_json, status, format_status(status))
