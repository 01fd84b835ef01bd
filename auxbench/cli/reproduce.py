"""The `reproduce` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.reproduction import ReproduceConfig
lazy from auxbench.pipeline.reproduce import DIFFERENT, reproduce_result
lazy from auxbench.report.reproduction import format_reproduction
lazy from auxbench.workspace import Workspace


@click.command("reproduce", epilog="Example: auxbench reproduce result.json --images cifar-fs/ --workspace check")
@options.add_config_options(ReproduceConfig)
@options.add_common_options
def command(workspace: Path, as_json: bool, **flags: Any) -> None:
    """Run the steps behind a result file again, and compare.

    The exit status is 1 if the episodes differ, or the accuracy is outside the recorded interval.
    """
    comparison = reproduce_result(Workspace(workspace), ReproduceConfig(**flags))
    options.print_result(as_json, comparison, format_reproduction(comparison))
    if comparison["verdict"] == DIFFERENT:
        raise SystemExit(1)
