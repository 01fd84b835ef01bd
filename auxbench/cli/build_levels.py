"""The `build-levels` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.benchmark import BuildLevelsConfig
lazy from auxbench.benchmark.levels import build_levels
lazy from auxbench.report.tables import format_levels
lazy from auxbench.workspace import Workspace


@click.command("build-levels", epilog="Example: auxbench build-levels --dataset tiered")
@options.add_config_options(BuildLevelsConfig)
@options.add_common_options
def command(workspace: Path, as_json: bool, **flags: Any) -> None:
    """Prune the auxiliary pool with WordNet, at levels 0 to 3.

    When a benchmark is rebuilt, an omitted flag keeps its previous value unless --reset names it.
    """
    benchmark = build_levels(Workspace(workspace), BuildLevelsConfig(**flags))
    options.print_result(as_json, benchmark.metadata, format_levels(benchmark.metadata))
