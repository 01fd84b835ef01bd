"""The `compare` command."""

from pathlib import Path

import click

from auxbench.cli import options
lazy from auxbench.report.compare import compare_results
lazy from auxbench.report.results import format_comparison
lazy from auxbench.workspace import Workspace


@click.command("compare", epilog="Example: auxbench compare prior-level0-1shot masking-level0-1shot")
@click.argument("first")
@click.argument("second")
@options.add_common_options
def command(first: str, second: str, workspace: Path, as_json: bool) -> None:
    """Compute the paired difference of two results.

    The results must be on the same episodes.

    FIRST and SECOND are each a result file from `eval`, or part of a file name in results/, such as the ID in the
    last column of a results table.
    """
    comparison = compare_results(Workspace(workspace), first, second)
    options.print_result(as_json, comparison, format_comparison(comparison))
