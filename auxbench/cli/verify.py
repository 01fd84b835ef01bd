"""The `verify` command."""

from pathlib import Path

import click

from auxbench.cli import options
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.report.tables import format_verification
lazy from auxbench.shards.verify import verify_shards
lazy from auxbench.workspace import Workspace


@click.command("verify", epilog="Example: auxbench verify --dataset mini")
@options.add_dataset_option
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool, dataset: str | None) -> None:
    """Verify the checksum of every shard.

    The exit status is 1 if a shard is missing or corrupt.
    """
    findings = verify_shards(Workspace(workspace, shards), dataset)
    options.print_result(as_json, findings, format_verification(findings))
    raise SystemExit(int(bool(findings["damaged"])))
