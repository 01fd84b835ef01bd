"""The `audit` command."""

from pathlib import Path

import click

from auxbench.cli import options
lazy from auxbench.audit.leakage import audit_benchmark
lazy from auxbench.report.audit import format_audit
lazy from auxbench.workspace import Workspace


@click.command("audit", epilog="Example: auxbench audit --json")
@options.add_dataset_option
@options.add_common_options
def command(workspace: Path, as_json: bool, dataset: str | None) -> None:
    """Check a benchmark for test data leakage.

    The exit status is 1 if a leak invalidates results.
    """
    findings = audit_benchmark(Workspace(workspace), dataset)
    options.print_result(as_json, findings, format_audit(findings))
    raise SystemExit(int(findings["spoiled"]))
