"""The `eval` command."""

from pathlib import Path
from typing import Any

import click

from auxbench.cli import options
from auxbench.config.evaluation import EvalConfig
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.model.evaluation.evaluator import evaluate
lazy from auxbench.report.results import format_results
lazy from auxbench.workspace import Workspace


@click.command("eval", epilog="Example: auxbench eval --method masking --shots 1 --episodes 2000")
@options.add_config_options(EvalConfig)
@options.add_shards_option
@options.add_common_options
def command(workspace: Path, shards: PathOrUrl | None, as_json: bool, **flags: Any) -> None:
    """Evaluate trained methods on reproducible episodes."""
    config = EvalConfig(**flags)
    records = evaluate(Workspace(workspace, shards), config)
    options.print_result(as_json, records, format_results(records))
