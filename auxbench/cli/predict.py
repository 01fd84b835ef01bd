"""The `predict` command."""

from typing import Any

import click
lazy from tqdm import tqdm

from auxbench.cli import options
from auxbench.config.classifier import PredictConfig
lazy from auxbench.model.classifier.prediction import iterate_predictions
lazy from auxbench.report.predictions import stream_predictions


@click.command("predict", epilog="Example: auxbench predict birds new_photos --format csv")
@options.add_config_options(PredictConfig)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(("table", "csv", "json"), case_sensitive=False),
    default="table",
    show_default=True,
    help="Output format.",
)
@options.add_common_options_without_workspace
def command(as_json: bool, output_format: str, **flags: Any) -> None:
    """Classify images with a model from `fit`.

    MODEL is the model directory. Each PATH is an image file, or a directory to search for images. Unreadable files
    are listed on stderr.
    """
    config = PredictConfig(**flags)
    for text in stream_predictions(iterate_predictions(config), "json" if as_json else output_format):
        with tqdm.external_write_mode():  # a terminal shows the progress bar too
            click.echo(text, nl=False)
