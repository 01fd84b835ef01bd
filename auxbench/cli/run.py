"""The `run` command."""

from pathlib import Path

import click

from auxbench.cli import options
from auxbench.storage.remote_path import PathOrUrl
lazy from auxbench.pipeline.plan import plan_pipeline
lazy from auxbench.pipeline.run import run_pipeline
lazy from auxbench.report.results import LEGEND, format_experiment, format_seed_statistics
lazy from auxbench.report.tables import format_table
lazy from auxbench.workspace import Workspace


@click.command("run", epilog="Example: auxbench run cifar-quick --set images=cifar100 --set train.seed=[0,1,2]")
@click.argument("pipeline")
@click.option(
    "--set",
    "changes",
    metavar="KEY=VALUE",
    multiple=True,
    help="Override a pipeline key. A list of values defines a sweep. Repeatable.",
)
@click.option("--dry-run", is_flag=True, help="List the steps and their status without running them.")
@options.add_shards_option
@options.add_common_options
def command(
    pipeline: str, changes: tuple[str, ...], dry_run: bool, workspace: Path, shards: PathOrUrl | None, as_json: bool
) -> None:
    """Run every step of a pipeline, from build-levels to eval.

    PIPELINE is a TOML file, or the name of a packaged pipeline such as demo, cifar-quick or paper-mini. An unknown
    name prints the list of packaged pipelines.
    """
    if dry_run:
        steps = plan_pipeline(Workspace(workspace, shards), pipeline, changes)
        options.print_result(as_json, steps, format_table(steps))
        return
    result = run_pipeline(Workspace(workspace, shards), pipeline, changes)
    texts = [format_experiment(section.title, section.records, section.untrainable) for section in result.sections]
    texts += [format_seed_statistics(result.records), LEGEND, result.note]
    options.print_result(as_json, result.records, "\n\n".join(filter(None, texts)))
