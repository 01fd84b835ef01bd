"""The `report` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.report import ReportConfig
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.report.document import write_report
lazy from auxbench.workspace import Workspace


@click.command("report", epilog="Example: auxbench report --layout paper --min-episodes 600 --out table.tex")
@options.add_config_options(ReportConfig)
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool, **flags: Any) -> None:
    """Collect the results into an HTML page or tables.

    Tables are printed to stdout unless --out is set. The options from --dataset to --exclude select results.
    """
    report = write_report(Workspace(workspace, shards), ReportConfig(**flags))
    path = str(report["path"]) if report["path"] else None
    options.print_result(as_json, {"path": path, "rows": report["rows"]}, path or report["text"])
