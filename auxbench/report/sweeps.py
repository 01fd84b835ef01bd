"""Plots of accuracy against each numeric parameter that a pipeline sweeps."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from auxbench.report import terms
from auxbench.report.tables import JsonObject
from auxbench.storage.files import sanitize_file_stem
lazy from auxbench.model.evaluation.records import ResultRecord
lazy from auxbench.report import figures
lazy from auxbench.report.styles import LEGEND_WIDTH, SeriesStyles, count_lines, wrap_label

type _Point = tuple[float, float, float]  # the swept value, the accuracy and ci95
type _PointsBySeries = dict[tuple[str, str], list[_Point]]  # by method and label


def write_sweep_plots(records: Sequence[JsonObject], output_directory: Path) -> list[Path]:
    """Writes one plot per data set, protocol and swept key in the JSON `records`, and returns the paths.

    Each plot is written to `output_directory` as PDF and PNG. Seeds and non-numeric values are not plotted.
    """
    plots: dict[tuple[str, str, str], _PointsBySeries] = defaultdict(lambda: defaultdict(list))
    results = list(map(ResultRecord.from_json, records))
    is_marked = terms.has_mixed_knowledge(results)
    for record in results:
        for swept_key, value in record.swept.items():
            if type(value) in (int, float) and not swept_key.lower().endswith("seed"):
                points_by_series = plots[record.benchmark.dataset, record.setting, swept_key]
                series = (record.method, _format_label(record, swept_key, is_marked))
                points_by_series[series].append((value, record.accuracy, record.ci95))
    styles = SeriesStyles(series for points_by_series in plots.values() for series in points_by_series)
    paths = []
    for (dataset, protocol, swept_key), points_by_series in plots.items():
        paths += _write_plot(points_by_series, styles, dataset, protocol, swept_key, output_directory)
    return paths


def _format_label(record: ResultRecord, swept_key: str, is_marked: bool) -> str:
    parts = [record.variant] if record.variant else []
    parts += [record.method, terms.format_shots(record)]
    if not record.is_leak_free:
        parts.append(terms.format_leak_status(record))
    if record.level:
        parts.append(f"level {record.level}")
    parts += [f"{key} = {value}" for key, value in record.swept.items() if key != swept_key]
    mark = f" [{terms.format_knowledge(record.outside_knowledge)}]" if is_marked else ""
    return ", ".join(parts) + mark


def _write_plot(
    points_by_series: _PointsBySeries,
    styles: SeriesStyles,
    dataset: str,
    protocol: str,
    swept_key: str,
    output_directory: Path,
) -> list[Path]:
    with figures.use_plot_style():
        labels = [wrap_label(label, LEGEND_WIDTH) for _, label in points_by_series]
        figure = figures.create_figure(figures.PAGE_WIDTH_INCHES / 2, 2.3 + 0.16 * count_lines(labels))
        axes = figure.subplots()
        handles: list[Any] = []
        for series, points in points_by_series.items():
            values, accuracies, intervals = zip(*sorted(points), strict=True)
            handles.append(axes.errorbar(values, accuracies, intervals, capsize=2, **styles.get_style(*series)))
        axes.set(title=f"{dataset}, {protocol}", xlabel=swept_key, ylabel=figures.ACCURACY_LABEL)
        figure.legend(handles, labels, loc="outside lower center", frameon=False)
        return figures.save_figure(figure, output_directory, sanitize_file_stem(f"{dataset}-{protocol}-by-{swept_key}"))
