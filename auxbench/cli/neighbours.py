"""The `neighbours` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.benchmark import NeighboursConfig
lazy from auxbench.benchmark.rank_pool import find_neighbours
lazy from auxbench.report.tables import format_neighbours, format_neighbours_summary
lazy from auxbench.workspace import Workspace


@click.command("neighbours", epilog="Example: auxbench neighbours --similarity wordnet --show dalmatian")
@options.add_config_options(NeighboursConfig)
@click.option("--show", metavar="CLASS", help="Print the nearest pool classes of CLASS at each level.")
@options.add_common_options
def command(workspace: Path, as_json: bool, show: str | None, **flags: Any) -> None:
    """Rank pool classes by similarity to each benchmark class."""
    neighbours = find_neighbours(Workspace(workspace), NeighboursConfig(**flags))
    if show:
        rows = neighbours.list_class_neighbours(show)
        options.print_result(as_json, rows, format_neighbours(rows))
    else:
        summary = neighbours.build_summary()
        options.print_result(as_json, summary, format_neighbours_summary(summary))
