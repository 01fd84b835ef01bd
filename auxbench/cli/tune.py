"""The `tune` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.tuning import TuneConfig
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.pipeline.tuning import tune
lazy from auxbench.report.results import format_results
lazy from auxbench.report.tuning import format_searches
lazy from auxbench.workspace import Workspace


@click.command("tune", epilog="Example: auxbench tune --method logistic --option c=0.1,1,10 --shots 5")
@options.add_config_options(TuneConfig)
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool, **flags: Any) -> None:
    """Search a method's options on val, and score the best on test."""
    records = tune(Workspace(workspace, shards), TuneConfig(**flags))
    options.print_result(as_json, records, f"{format_searches(records)}\n\n{format_results(records)}")
