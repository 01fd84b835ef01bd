"""The config of `report`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from auxbench.config.common import LEVEL_RANGE, WAY_RANGE
from auxbench.config.episodes import EVAL_SPLITS
from auxbench.config.options import Option, Predicate
from auxbench.config.validation import ValidatedConfig
from auxbench.errors import UsageError
from auxbench.runtime.registry import PROTOCOLS

REPORT_FORMATS = ("html", "markdown", "latex", "csv")
REPORT_LAYOUTS = ("detailed", "paper")
CONDITION_PATTERN = r"\s*([\w.-]+)\s*(!?=)\s*(.*?)\s*"  # the key, the operator and the value of --where

_FORMATS_BY_SUFFIX = {".md": "markdown", ".tex": "latex", ".csv": "csv"}
_NAME_PATTERN = r"\s*([^=]*[^=\s])\s*=\s*(\S.*?)\s*"


@dataclass(frozen=True, kw_only=True)
class ReportConfig(ValidatedConfig):
    """Options of `report`."""

    layout: Annotated[
        str,
        Option(
            "Table layout. detailed has a table for each task and a row for each training run. paper has data sets "
            "and shots as columns, averages training seeds, and sets the best results in bold.",
            choices=REPORT_LAYOUTS,
        ),
    ] = REPORT_LAYOUTS[0]
    format: Annotated[
        str | None,
        Option(
            "Output format: an HTML page, or tables only. Default: that of --out if it ends in .md, .tex or .csv, "
            "otherwise html.",
            choices=REPORT_FORMATS,
        ),
    ] = None
    out: Annotated[
        Path | None,
        Option(
            "Output file. Default: report.html in the workspace for html; other formats are not written to a file.",
            path_kind="file",
        ),
    ] = None

    dataset: Annotated[tuple[str, ...], Option("Benchmark to report on. Default: all.", metavar="NAME")] = ()
    method: Annotated[tuple[str, ...], Option("Method to report on. Default: all.", metavar="NAME")] = ()
    shots: Annotated[tuple[int, ...], Option("Shot count to report on. Default: all.")] = ()
    ways: Annotated[tuple[int, ...], Option("Way count to report on. Default: all.", range=WAY_RANGE)] = ()
    split: Annotated[
        tuple[str, ...],
        Option("Split to report on. Default: test in the paper layout, otherwise all.", choices=EVAL_SPLITS),
    ] = ()
    setting: Annotated[
        tuple[str, ...], Option("Evaluation protocol to report on. Default: all.", choices=PROTOCOLS.list_names())
    ] = ()
    level: Annotated[
        tuple[int, ...],
        Option("Pruning level to report on. Results without auxiliary images are kept.", range=LEVEL_RANGE),
    ] = ()
    preset: Annotated[
        tuple[str, ...],
        Option("Training preset to report on. Results that were trained elsewhere are kept.", metavar="NAME"),
    ] = ()
    backbone: Annotated[tuple[str, ...], Option("Backbone to report on. Default: all.", metavar="NAME")] = ()
    min_episodes: Annotated[
        int | None, Option("Omit results with fewer episodes. Default: no minimum.", range=(1, 100_000))
    ] = None
    where: Annotated[
        tuple[str, ...],
        Option(
            "A condition on any key of the result files, such as training.steps=null or training.seed!=3.",
            predicate=Predicate("KEY=VALUE or KEY!=VALUE", lambda text: re.fullmatch(CONDITION_PATTERN, text)),
            metavar="KEY=VALUE",
        ),
    ] = ()
    exclude: Annotated[tuple[str, ...], Option("A method or a result ID to omit.", metavar="NAME")] = ()

    name: Annotated[
        tuple[str, ...],
        Option(
            "Display name in the paper layout, for a method, a benchmark, a backbone, or the row of a result ID.",
            predicate=Predicate("NAME=TEXT, such as ridge.py=Ours", lambda text: re.fullmatch(_NAME_PATTERN, text)),
            metavar="NAME=TEXT",
        ),
    ] = ()
    caption: Annotated[
        str | None, Option("Caption in the paper layout, as plain text. Default: the task.", metavar="TEXT")
    ] = None
    label: Annotated[
        str | None,
        Option(
            "LaTeX label in the paper layout. Default: tab:results.",
            predicate=Predicate(
                "ASCII letters, digits and any of : . _ -", lambda label: re.fullmatch(r"[\w:.-]+", label, re.ASCII)
            ),
            metavar="LABEL",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("name", "caption", "label"):
            if getattr(self, option) and not self.is_paper_layout:
                raise UsageError(f"--{option} requires --layout paper.")
        _ = self.display_names  # raises for a repeated --name

    @property
    def is_paper_layout(self) -> bool:
        """Whether `layout` is `paper`."""
        return self.layout == "paper"

    @property
    def output_format(self) -> str:
        """The output format, with the default resolved."""
        return self.format or _FORMATS_BY_SUFFIX.get(self.out.suffix.lower() if self.out else "", "html")

    @property
    def display_names(self) -> dict[str, str]:
        """The text of each `--name`, by the name that it replaces."""
        names: dict[str, str] = {}
        for assignment in self.name:
            key, _, text = map(str.strip, assignment.partition("="))
            if names.setdefault(key, text) != text:
                raise UsageError(f"--name {key} is repeated, as {names[key]!r} and {text!r}. Pass it once.")
        return names
