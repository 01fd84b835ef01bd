"""The report as one self-contained HTML page without JavaScript."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from auxbench import __version__
from auxbench.audit.leakage import audit_benchmark
from auxbench.benchmark.manifests import Benchmark
from auxbench.errors import AuxbenchError
from auxbench.model.analysis.gallery import build_gallery
from auxbench.model.runs.checkpoints import Checkpoint
from auxbench.report import data_urls, plots
from auxbench.report.audit import format_audit
from auxbench.report.figures import use_plot_style
from auxbench.report.grouping import ResultGroup
from auxbench.report.paper.render import EMPTY_CELL
from auxbench.report.paper.tables import PaperTable
from auxbench.report.results import format_records
from auxbench.report.tables import JsonObject
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace

_MAX_CONFUSIONS_PER_CLASS = 3


def render_html_page(
    workspace: Workspace, groups: Sequence[ResultGroup], paper_tables: Sequence[PaperTable], notes: Sequence[str]
) -> str:
    """Renders `notes`, `paper_tables` and `groups`, then each benchmark's curves, audit and gallery in `workspace`."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    names = dict.fromkeys(group.dataset for group in groups)
    # matplotlib warns about glyphs missing from its fonts, but the browser renders the SVG text with its own.
    with use_plot_style(), warnings.catch_warnings(action="ignore"):
        benchmarks = [
            _build_benchmark_context(workspace, name, [group for group in groups if group.dataset == name])
            for name in names
        ]
        return template.render(
            benchmarks=benchmarks,
            notes=notes,
            version=__version__,
            paper_tables=paper_tables,
            empty_cell=EMPTY_CELL,
            styles=plots.assign_styles(groups),
            plots=plots,
            data_urls=data_urls,
            build_class_rows=_build_class_rows,
            format_records=format_records,
        )


def _build_benchmark_context(workspace: Workspace, name: str, groups: list[ResultGroup]) -> dict[str, Any]:
    """Returns the template variables for the section of the benchmark `name`."""
    context: dict[str, Any] = {
        "name": name,
        "groups": groups,
        "has_pool": any(group.records[0].has_pool for group in groups),
        "curves": _read_training_curves(workspace.get_runs_directory(name), groups),
        "class_titles": {},
        "audit": None,
        "gallery": None,
        "error_message": None,
    }
    try:
        benchmark = Benchmark.open(workspace, name)
        context["class_titles"] = {target.name: target.title for target in benchmark.classes}
        context["audit"] = format_audit(audit_benchmark(workspace, name))
        if context["has_pool"]:
            context["gallery"] = build_gallery(BenchmarkData.from_benchmark(benchmark))
    except AuxbenchError as error:  # the results may have been copied without their manifests or shards
        context["error_message"] = str(error)
    return context


def _read_training_curves(runs_directory: Path, groups: list[ResultGroup]) -> list[tuple[str, Any]]:
    """Returns (title, curve), sorted by title, for each checkpoint of `groups` that exists and has a curve."""
    titles: dict[str, str] = {}
    for group in groups:
        for record in group.records:
            level = f", level {record.level}" if record.has_pool else ""
            titles.setdefault(record.embedding, f"embedding {record.backbone_id[:6]}{level}")
            if record.checkpoint:
                titles.setdefault(record.checkpoint, f"{record.method}{level}, {record.trained_shots}-shot")
    curves = []
    for name, title in titles.items():
        checkpoint = Checkpoint(runs_directory, Path(name).name)  # a name from a file must not leave the directory
        if checkpoint.is_complete() and (curve := checkpoint.metadata.get("curve")):
            curves.append((title, curve))
    return sorted(curves, key=lambda titled_curve: titled_curve[0])


def _build_class_rows(confusions: Mapping[str, Mapping[str, int]], titles: Mapping[str, str]) -> list[JsonObject]:
    """Returns each class's accuracy and most frequent wrong predictions, in ascending order of accuracy."""
    rows: list[JsonObject] = []
    for name, counts in confusions.items():
        query_count = sum(counts.values())
        wrong_labels = sorted((label for label in counts if label != name), key=counts.__getitem__, reverse=True)
        confused_with = ", ".join(
            f"{titles.get(label, label)} {counts[label] / query_count:.1%}"
            for label in wrong_labels[:_MAX_CONFUSIONS_PER_CLASS]
        )
        rows.append(
            {
                "name": titles.get(name, name),
                "accuracy": 100 * counts.get(name, 0) / query_count,
                "query_count": query_count,
                "confused_with": confused_with,
            }
        )
    return sorted(rows, key=lambda row: row["accuracy"])
