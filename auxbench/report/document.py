"""`report`: the results of a workspace as an HTML page, or as CSV, Markdown or LaTeX tables."""

from collections.abc import Sequence
from typing import Any

from auxbench.config.report import ReportConfig
from auxbench.report import markup
from auxbench.report.grouping import ResultGroup, build_flat_rows, group_results
from auxbench.report.paper import render
from auxbench.report.paper.tables import PaperTable, build_paper_tables
from auxbench.report.selection import select_workspace_results
from auxbench.runtime.progress import log
from auxbench.storage.files import write_atomically
from auxbench.workspace import Workspace
lazy from auxbench.report.page import render_html_page


def write_report(workspace: Workspace, config: ReportConfig) -> dict[str, Any]:
    """Renders the results in `workspace` as `config` requests, and writes them to `config.out`.

    Without `config.out`, HTML is written to `report.html` in the workspace, and the other formats are not written.

    Returns:
        The output `path` or None, the rendered `text`, `rows`, and `notes`, which say how many results were omitted
        and why. The notes are also logged. `rows` has one item per result, or per cell in the paper layout.
    """
    selection = select_workspace_results(workspace, config)
    groups = group_results(selection.results)
    tables = (
        build_paper_tables(selection.results, config, workspace.results_directory) if config.is_paper_layout else []
    )
    notes = selection.format_notes()
    if len(tables) > 1:
        notes.append(
            f"The results differ in their episodes, so they form {len(tables)} tables. To select one, pass a filter "
            "such as --min-episodes, --setting, --ways or --where."
        )
    for note in notes:
        log.warning("%s", note)
    output_path = config.out
    if config.output_format == "html":
        text = render_html_page(workspace, groups, tables, notes)
        output_path = output_path or workspace.root / "report.html"
    elif tables:
        text = _format_paper_tables(tables, config.output_format)
    else:
        text = _format_detailed_tables(groups, config.output_format)
    if output_path:
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text(text + "\n", "utf-8")
    rows = render.build_cell_rows(tables) if tables else build_flat_rows(groups)
    return {"path": output_path, "rows": rows, "text": text, "notes": notes}


def _format_paper_tables(tables: Sequence[PaperTable], output_format: str) -> str:
    if output_format == "csv":
        return markup.format_csv_table(render.build_csv_rows(tables))
    return "\n\n".join(map(render.format_latex if output_format == "latex" else render.format_markdown, tables))


def _format_detailed_tables(groups: Sequence[ResultGroup], output_format: str) -> str:
    if output_format == "csv":
        return markup.format_csv_table(build_flat_rows(groups))
    format_table = markup.format_latex_table if output_format == "latex" else markup.format_markdown_table
    return "\n\n".join(format_table(_format_caption(group), group.build_table_rows()) for group in groups)


def _format_caption(group: ResultGroup) -> str:
    return " ".join([f"{group.title.rstrip('.')}. Accuracy in percent, with 95% confidence intervals.", *group.notes])
