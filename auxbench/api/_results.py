"""Reports and comparisons of results."""

from pathlib import Path

from auxbench.api._options import AcceptOptions, JsonObject, WorkspaceLike, open_workspace
from auxbench.config.report import ReportConfig
from auxbench.report.compare import compare_results
from auxbench.report.document import write_report
from auxbench.workspace import Workspace


@AcceptOptions(ReportConfig)
def report(workspace: Workspace, config: ReportConfig) -> JsonObject:
    """Collects the results into an HTML page or tables, and returns a dict with its `path`, `text` and `rows`."""
    return write_report(workspace, config)


def compare(workspace: WorkspaceLike, first: Path | str, second: Path | str) -> JsonObject:
    """Returns the paired difference `first - second` of two results on the same episodes.

    Args:
        workspace: The workspace directory, or a `Workspace`.
        first: A result file from `evaluate`, or part of a file name in results/.
        second: The result to subtract, in the same form.
    """
    return compare_results(open_workspace(workspace), str(first), str(second))
