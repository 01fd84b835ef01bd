"""The `export` command."""

from typing import Any

import click

from auxbench.cli import options
from auxbench.config.classifier import ExportConfig
lazy from auxbench.model.classifier.onnx_export import export_model
lazy from auxbench.report.predictions import format_export_summary


@click.command("export", epilog="Example: auxbench export birds --out birds.onnx")
@options.add_config_options(ExportConfig)
@options.add_common_options_without_workspace
def command(as_json: bool, **flags: Any) -> None:
    """Convert a model from `fit` to ONNX.

    MODEL is the model directory. The file includes the resize, the normalization and the head, and is written only if
    it agrees with `predict`.
    """
    config = ExportConfig(**flags)
    summary = export_model(config)
    options.print_result(as_json, summary, format_export_summary(summary))
