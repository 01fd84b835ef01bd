"""Rewrites the table of methods in the manual from the registry."""

import inspect
import re
from pathlib import Path

from auxbench.model.method_spec import MethodSpec
from auxbench.runtime.registry import METHODS

PAGE = Path(__file__).parents[1] / "docs" / "methods.md"
HEADER = "| Method | Has weights | Idea |\n| --- | --- | --- |\n"


def replace_methods_table(page: str) -> str:
    """Returns the Markdown text `page` with a current table of methods."""
    rows = []
    for method in map(MethodSpec.resolve, METHODS.list_names()):
        summary = str(inspect.getdoc(inspect.getmodule(method.method_class))).partition("\n")[0]
        rows.append(f"| `{method.name}` | {'Yes' if method.has_checkpoint else 'No'} | {summary} |\n")
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: HEADER + "".join(rows), page)


if __name__ == "__main__":
    PAGE.write_text(replace_methods_table(PAGE.read_text()))
