"""The `fit` command."""

from typing import Any

import click

from auxbench.cli import options
from auxbench.config.classifier import FitConfig
lazy from auxbench.model.classifier.commands import fit
lazy from auxbench.report.predictions import format_fit_summary


@click.command("fit", epilog="Example: auxbench fit my_photos --out birds")
@options.add_config_options(FitConfig)
@options.add_common_options_without_workspace
def command(as_json: bool, **flags: Any) -> None:
    """Fit a classifier to your own images.

    FOLDER has the labelled images: a directory or archive with one subdirectory per class, a label table, a Parquet
    file, or any other supported layout. If it has splits, train is fitted, and val and test are scored.
    """
    config = FitConfig(**flags)
    summary = fit(config)
    options.print_result(as_json, summary, format_fit_summary(summary))
