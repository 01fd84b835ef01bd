"""The accuracy and training plots of the HTML report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.figures import ACCURACY_LABEL, PAGE_WIDTH_INCHES, create_figure
from auxbench.report.grouping import ResultGroup, Series
from auxbench.report.published import get_published_accuracy
from auxbench.report.styles import LEGEND_WIDTH, SeriesStyles, count_lines, wrap_label
from auxbench.report.tables import JsonObject, escape_unprintable
from auxbench.report.terms import has_mixed_knowledge

_LOSS_COLOUR, _VALIDATION_COLOUR = "#0072b2", "#d55e00"
_LINE_HEIGHT_INCHES = 0.135
_TICK_LABEL_WIDTH = 26  # in characters


def assign_styles(groups: Sequence[ResultGroup]) -> SeriesStyles:
    """Returns the styles of the series in `groups`."""
    return SeriesStyles((series.method, series) for group in groups for series in group.records_by_series)


def plot_accuracy_by_level(group: ResultGroup, shots: int, styles: SeriesStyles) -> Figure:
    """Plots the accuracies in `group` at `shots`: a line per series across the levels, or a point if there is one."""
    records_by_series: dict[Series, list[ResultRecord]] = {}
    for series, indexed_records in group.records_by_series.items():
        if records := [record for _, record in sorted(indexed_records.items()) if record.shots == shots]:
            records_by_series[series] = records
    all_levels = sorted({record.level for records in records_by_series.values() for record in records})
    has_multiple_levels = len(all_levels) > 1
    label_width = LEGEND_WIDTH if has_multiple_levels else _TICK_LABEL_WIDTH
    labels = [_format_label(series, group, label_width) for series in records_by_series]
    # Each point gets as much height as its label needs, in lines of text.
    row_heights = np.array([count_lines([label]) + 0.5 for label in labels])
    positions = row_heights.cumsum() - row_heights / 2

    base_height = 3.0 if has_multiple_levels else 0.95
    figure = create_figure(PAGE_WIDTH_INCHES * 2 / 3, base_height + _LINE_HEIGHT_INCHES * row_heights.sum())
    axes = figure.subplots()
    handles, has_published = [], False
    for (series, records), position in zip(records_by_series.items(), positions, strict=True):
        style = styles.get_style(series.method, series)
        published_style: dict[str, Any] = style | {"linestyle": ":", "linewidth": 0.9, "markerfacecolor": "none"}
        levels = [record.level for record in records]
        accuracies = [record.accuracy for record in records]
        intervals = [record.ci95 for record in records]
        published = [get_published_accuracy(record, shots) or np.nan for record in records]
        has_published |= not np.isnan(published).all()
        if has_multiple_levels:
            handles.append(axes.errorbar(levels, accuracies, intervals, capsize=2, linewidth=1.2, **style))
            axes.plot(levels, published, **published_style)
        else:
            axes.errorbar(accuracies, [position], xerr=intervals, capsize=2, **style)
            axes.plot(published, [position], **published_style)
    if has_multiple_levels:
        axes.set(xlabel="Pruning level", xticks=all_levels, ylabel=ACCURACY_LABEL)
    else:
        axes.set(xlabel=ACCURACY_LABEL, yticks=positions, yticklabels=labels, ylim=(row_heights.sum(), 0))
        axes.grid(color="#e8e8e8", linewidth=0.6)
    axes.set_title(group.shot_headings[shots])
    legend: list[tuple[object, str]] = list(zip(handles, labels, strict=False))
    if has_published:
        [line] = axes.plot([], [], ":o", color="grey", markersize=3.5, markerfacecolor="none")
        legend.append((line, "published, with ImageNet-22k"))
    if legend:
        figure.legend(*zip(*legend, strict=True), loc="outside lower center", frameon=False)
    return figure


def _format_label(series: Series, group: ResultGroup, width: int) -> str:
    """Labels `series` with its method, the config terms that vary within that method, and any mark that it needs."""
    term_sets = [set(other.config_terms) for other in group.records_by_series if other.method == series.method]
    shared_terms = set.intersection(*term_sets)
    label = ", ".join([series.method, *(term for term in series.config_terms if term not in shared_terms)])
    label = wrap_label(escape_unprintable(label), width)
    return f"{label}\n{wrap_label(f'[{series.knowledge}]', width)}" if has_mixed_knowledge(group.records) else label


def plot_training_curve(title: str, curve: Sequence[JsonObject]) -> Figure:
    """Plots the loss and any validation accuracy in a checkpoint's `curve` against the step, under `title`."""
    figure = create_figure(PAGE_WIDTH_INCHES / 2.6, 1.8)
    loss_axes = figure.subplots()
    steps = [point["step"] for point in curve]
    loss_axes.plot(steps, [point["loss"] for point in curve], ".-", color=_LOSS_COLOUR, markersize=3)
    loss_axes.set(title=wrap_label(title, 36, 2), xlabel="Step")
    loss_axes.set_ylabel("Loss", color=_LOSS_COLOUR)
    if "validation" in curve[0]:
        validation_axes = loss_axes.twinx()
        accuracies = [point["validation"] for point in curve]
        validation_axes.plot(steps, accuracies, "s--", color=_VALIDATION_COLOUR, markersize=3)
        validation_axes.set_ylabel("Validation accuracy (%)", color=_VALIDATION_COLOUR)
    return figure
