"""The `analyse` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.evaluation import AnalysisConfig
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.model.analysis.mask_statistics import analyse_mask
lazy from auxbench.report.figures import write_figures
lazy from auxbench.report.results import format_analysis
lazy from auxbench.workspace import Workspace


@click.command("analyse", epilog="Example: auxbench analyse --level 1 --out figures")
@options.add_config_options(AnalysisConfig)
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool, **flags: Any) -> None:
    """Plot a trained mask's mutual information and overlays."""
    config = AnalysisConfig(**flags)
    opened_workspace = Workspace(workspace, shards)
    summary = write_figures(analyse_mask(opened_workspace, config), config.get_output_directory(opened_workspace.root))
    options.print_result(as_json, summary, format_analysis(summary))
