"""The `score` command."""

from typing import Any

import click

from auxbench.cli import options
from auxbench.config.classifier import ScoreConfig
lazy from auxbench.report.predictions import format_score
lazy from auxbench.report.score_page import score_and_write_page


@click.command("score", epilog="Example: auxbench score birds test_photos --out mistakes.html")
@options.add_config_options(ScoreConfig)
@options.add_common_options_without_workspace
def command(as_json: bool, **flags: Any) -> None:
    """Measure a model from `fit` on labelled images.

    MODEL is the model directory. DIRECTORY has the labelled images, in any layout that `fit` reads. If it has splits,
    test is scored, or else val.
    """
    config = ScoreConfig(**flags)
    summary = score_and_write_page(config)
    options.print_result(as_json, summary, format_score(summary))
