"""The `why` command."""

from pathlib import Path

import click

from auxbench.cli import options
lazy from auxbench.audit.pruning import explain_pruning
lazy from auxbench.report.audit import format_pruning_table
lazy from auxbench.workspace import Workspace


@click.command("why", epilog="Example: auxbench why n02110341")
@click.argument("wnid")
@options.add_dataset_option
@options.add_common_options
def command(workspace: Path, as_json: bool, dataset: str | None, wnid: str) -> None:
    """Explain why a pool class is pruned.

    Lists the benchmark classes that prune it, and the ancestor through which each does. WNID is the pool class's
    WordNet ID or its name, such as dalmatian.
    """
    rows = explain_pruning(Workspace(workspace), dataset, wnid)
    options.print_result(as_json, rows, format_pruning_table(rows))
