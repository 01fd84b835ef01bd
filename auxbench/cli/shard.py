"""The `shard` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.benchmark import ShardConfig
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.report.tables import format_estimate, format_shards
lazy from auxbench.shards.build import build_shards, estimate_shards
lazy from auxbench.workspace import Workspace


@click.command("shard", epilog="Example: auxbench shard --images data/mini --aux data/imagenet22k")
@options.add_config_options(ShardConfig)
@click.option("--dry-run", is_flag=True, help="Estimate the image count, disk usage and time without writing shards.")
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool, dry_run: bool, **flags: Any) -> None:
    """Write the benchmark and pool images to WebDataset shards.

    An omitted --size, --per-class or --keep-copies keeps its previous value unless --reset names it.
    """
    opened_workspace, config = Workspace(workspace, shards), ShardConfig(**flags)
    if dry_run:
        estimate = estimate_shards(opened_workspace, config)
        options.print_result(as_json, estimate, format_estimate(estimate))
    else:
        metadata = build_shards(opened_workspace, config).metadata
        options.print_result(as_json, metadata, format_shards(metadata))
