"""The `download` command."""

from pathlib import Path

import click

from auxbench.cli import options
from auxbench.sources.downloads import DOWNLOADS, GATED_DATASETS, download_dataset
lazy from auxbench.workspace import Workspace


@click.command("download", epilog="Example: auxbench download cifar-fs tiny-imagenet")
@click.argument(
    "names", nargs=-1, required=True, type=click.Choice([*DOWNLOADS, *GATED_DATASETS], case_sensitive=False)
)
@options.add_common_options
def command(workspace: Path, as_json: bool, names: tuple[str, ...]) -> None:
    """Download data sets to data/ and verify their checksums.

    For a data set that requires registration, print where to request access.
    """
    paths = [str(download_dataset(Workspace(workspace), name)) for name in names]
    options.print_result(as_json, paths, "\n".join(paths))
