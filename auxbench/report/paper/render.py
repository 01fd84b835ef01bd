"""The tables of the paper layout as LaTeX, Markdown and flat rows. `page.html` renders them as HTML."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest

lazy from tabulate import tabulate

from auxbench.report.markup import escape_latex, escape_markdown, format_latex_cell
from auxbench.report.paper.cells import Cell
from auxbench.report.paper.tables import PaperTable, Row
from auxbench.report.tables import JsonObject
from auxbench.report.terms import format_knowledge

EMPTY_CELL = "\N{EN DASH}"

_CSV_SUFFIXES = ("", " sd", " ci95", " seeds", " best")


def format_latex(table: PaperTable) -> str:
    """Formats `table` as a LaTeX float, which shrinks to the line width if it is wider."""
    label_count = len(table.label_headings)
    dataset_headings, rules, first_column = [""] * label_count, [], label_count + 1
    for heading, span in table.list_dataset_spans():
        dataset_headings.append(rf"\multicolumn{{{span}}}{{c}}{{{escape_latex(heading)}}}")
        rules.append(rf"\cmidrule(lr){{{first_column}-{first_column + span - 1}}}")
        first_column += span
    headings = [*table.label_headings, *(column.shots_heading for column in table.columns)]
    body = []
    for block in table.list_blocks():
        body.append(r"\midrule")
        for row in block:
            cells = [_format_latex_accuracy(table, cell) for cell in row.cells]
            body.append(_join_latex_cells([*map(format_latex_cell, row.labels), *cells]))
    footnotes = [rf"\textsuperscript{{{mark}}}{escape_latex(text)}" for mark, text in table.footnotes.values()]
    return "\n".join(
        [
            r"% Requires \usepackage{booktabs, graphicx}",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape_latex(table.caption)}}}",
            rf"\label{{{table.label}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * label_count}{'c' * len(table.columns)}}}",
            r"\toprule",
            _join_latex_cells(dataset_headings),
            " ".join(rules),
            _join_latex_cells([*map(escape_latex, headings)]),
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\par\smallskip",
            r"\parbox{\linewidth}{\footnotesize",
            *map(escape_latex, table.notes),
            *footnotes,
            "}",
            r"\end{table}",
        ]
    )


def _join_latex_cells(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_latex_accuracy(table: PaperTable, cell: Cell | None) -> str:
    if cell is None:
        return "--"
    text, mark = table.format_cell(cell)
    mean, _, spread = text.partition(" ")
    mean = rf"\textbf{{{mean}}}" if cell.is_best else mean
    return rf"{mean} {{\scriptsize {escape_latex(spread)}}}" + (rf"\rlap{{\textsuperscript{{{mark}}}}}" if mark else "")


def format_markdown(table: PaperTable) -> str:
    """Formats `table` as GitHub-flavoured Markdown, between its caption and its notes."""
    headings = [
        *table.label_headings,
        *(f"{column.dataset_heading} {column.shots_heading}" for column in table.columns),
    ]
    rows = [
        [*map(escape_markdown, row.labels), *(_format_markdown_accuracy(table, cell) for cell in row.cells)]
        for row in table.rows
    ]
    grid = tabulate(rows, [*map(escape_markdown, headings)], "github", disable_numparse=True)
    footnotes = [f"<sup>{mark}</sup> {escape_markdown(text)}" for mark, text in table.footnotes.values()]
    notes = " ".join([*map(escape_markdown, table.notes), *footnotes])
    return f"### {escape_markdown(table.caption)}\n\n{grid}\n\n{notes}"


def _format_markdown_accuracy(table: PaperTable, cell: Cell | None) -> str:
    if cell is None:
        return EMPTY_CELL
    text, mark = table.format_cell(cell)
    return (f"**{text}**" if cell.is_best else text) + (f"<sup>{mark}</sup>" if mark else "")


def build_cell_rows(tables: Sequence[PaperTable]) -> list[JsonObject]:
    """Returns one JSON object for each cell of `tables` that is not empty."""
    return [
        _describe_row(number, row) | {"dataset": column.dataset, "shots": column.shots} | asdict(cell)
        for number, table in enumerate(tables, 1)
        for row in table.rows
        for column, cell in zip(table.columns, row.cells, strict=True)
        if cell
    ]


def build_csv_rows(tables: Sequence[PaperTable]) -> list[JsonObject]:
    """Returns one row for each row of `tables`, with five columns for each data set and shot count of any table."""
    rows = [(number, table, row) for number, table in enumerate(tables, 1) for row in table.rows]
    empty_statistics = dict.fromkeys(heading for _, table, row in rows for heading in _build_csv_statistics(table, row))
    return [
        _describe_row(number, row)
        | empty_statistics
        | _build_csv_statistics(table, row)
        | {"caption": table.caption, "notes": " ".join(table.setup_notes)}
        for number, table, row in rows
    ]


def _build_csv_statistics(table: PaperTable, row: Row) -> dict[str, object]:
    statistics: dict[str, object] = {}
    for column, cell in zip(table.columns, row.cells, strict=True):
        values = (cell.accuracy, cell.sd, cell.ci95, len(cell.seeds), cell.is_best) if cell else ()
        headings = (f"{column.dataset} {column.shots_heading}{suffix}" for suffix in _CSV_SUFFIXES)
        statistics.update(zip_longest(headings, values))
    return statistics


def _describe_row(table_number: int, row: Row) -> dict[str, object]:
    key = row.key
    return {
        "table": table_number,
        "name": row.labels[0],
        "method": key.method,
        "backbone": key.backbone,
        "outside_knowledge": format_knowledge(key.knowledge),
        "level": key.level if key.level >= 0 else None,
    }
