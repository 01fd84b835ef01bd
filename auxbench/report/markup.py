"""Tables as CSV, Markdown and LaTeX. All cell text is escaped, so that names are never interpreted as markup."""

import csv
import io
import re
from collections.abc import Callable, Sequence

lazy from tabulate import DataRow, Line, TableFormat, tabulate

from auxbench.report.tables import JsonObject, escape_unprintable

_MAX_UNWRAPPED_LENGTH = 32
# pdfLaTeX rejects Greek letters in text, and they are common in the names of methods and options.
_GREEK_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        '"': r"\texttt{\char34}",
        **{letter: f"$\\{name}$" for letter, name in zip(_GREEK_LETTERS, _GREEK_COMMANDS.split(), strict=True)},
        **{character: f"\\{character}" for character in "&%$#_{}"},
    }
)


def format_csv_table(rows: Sequence[JsonObject]) -> str:
    """Formats `rows` as CSV, with the keys of the first row as the header."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_escape_csv, rows[0]))
    writer.writerows(map(_escape_csv, row.values()) for row in rows)
    return stream.getvalue().removesuffix("\n")


def format_markdown_table(title: str, rows: Sequence[JsonObject]) -> str:
    """Formats `rows` as a GitHub-flavoured Markdown table under the heading `title`."""
    return f"### {escape_markdown(title)}\n\n{_tabulate_rows(rows, escape_markdown, 'github')}"


def format_latex_table(title: str, rows: Sequence[JsonObject]) -> str:
    """Formats `rows` as a LaTeX table with the caption `title`. The table needs the booktabs package."""
    # tabulate's "latex_booktabs" format would escape the cells a second time, and "latex_raw" has no booktabs rules.
    row_format = DataRow(begin="", sep=" & ", end=r" \\")
    booktabs_format = TableFormat(
        lineabove=Line(r"\toprule", "", "", ""),
        linebelowheader=Line(r"\midrule", "", "", ""),
        linebetweenrows=None,
        linebelow=Line(r"\bottomrule", "", "", ""),
        headerrow=row_format,
        datarow=row_format,
        padding=0,
        with_header_hide=None,
    )
    column_specifiers = "l" * len(rows[0])
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            r"\small",
            rf"\caption{{{escape_latex(title)}}}",
            rf"\begin{{tabular}}{{{column_specifiers}}}",
            _tabulate_rows(rows, format_latex_cell, booktabs_format),
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def _tabulate_rows(rows: Sequence[JsonObject], escape: Callable[[object], str], table_format: str | TableFormat) -> str:
    cells = [[escape(value) for value in row.values()] for row in rows]
    return tabulate(cells, [escape(heading) for heading in rows[0]], table_format, disable_numparse=True)


def _escape_csv(value: object) -> object:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    text = escape_unprintable(value)
    return f"'{text}" if re.match(r"\s*[=+\-@]", value) else text


def escape_markdown(value: object) -> str:
    """Returns `value` as Markdown that renders as the same text."""
    return re.sub(r"([\\`*_\[\]<>|&#~$!])", r"\\\1", escape_unprintable(value))


def format_latex_cell(value: object) -> str:
    """Escapes `value`, and wraps it if it is long, so that it does not widen its table."""
    text = escape_latex(value)
    if len(str(value)) <= _MAX_UNWRAPPED_LENGTH:
        return text
    text = text.replace(r"\_", r"\_\allowbreak{}").replace("/", r"/\allowbreak{}").replace("=", r"=\allowbreak{}")
    return rf"\parbox[t]{{14em}}{{\raggedright\hangindent=1em {text}\strut}}"


def escape_latex(value: object) -> str:
    """Returns `value` as LaTeX that renders as the same text."""
    text = escape_unprintable(value).translate(_LATEX_ESCAPES)
    return re.sub(r"([-'`!?])(?=[-'`])", r"\1{}", text)  # TeX would join these pairs into ligatures
