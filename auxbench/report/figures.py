"""The style of all figures, and the figures of `analyse`, sized for the full width of a two-column page."""

import textwrap
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from auxbench.model.analysis.results import FEATURE_PAIRS, MASK_STAGES, MaskAnalysis
from auxbench.numerics.intervals import compute_mean_and_ci95
from auxbench.storage.files import write_atomically, write_json

PAGE_WIDTH_INCHES = 6.9
ACCURACY_LABEL = "Accuracy (%), with 95% CI"

_STAGE_COLOURS = ("#7f7f7f", "#d55e00", "#0072b2")  # colour-blind safe
_RC_PARAMS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # TrueType, because journals reject the default Type 3 fonts
    "text.parse_math": False,  # a "$" in a class name must not start mathtext
}


def use_plot_style() -> AbstractContextManager[object]:
    """Returns a context manager that applies the project's matplotlib parameters."""
    return matplotlib.rc_context(_RC_PARAMS)


def create_figure(width: float, height: float) -> Figure:
    """Creates a figure of `width` by `height` inches, with constrained layout."""
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, output_directory: Path, file_stem: str) -> list[Path]:
    """Writes `figure` to `output_directory` as `file_stem`.pdf and `file_stem`.png, and returns both paths."""
    paths = [output_directory / f"{file_stem}.{extension}" for extension in ("pdf", "png")]
    for path in paths:
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format=path.suffix[1:], dpi=300)
    return paths


def write_figures(analysis: MaskAnalysis, output_directory: Path) -> dict[str, Any]:
    """Writes the figures of `analysis` to `output_directory` as PDF and PNG, and its values as JSON.

    Returns:
        The JSON output of `analyse`: the metadata, the mean `mutual_information`, and the paths in `files`.
    """
    with use_plot_style():
        paths = save_figure(_plot_mutual_information(analysis), output_directory, f"{analysis.file_stem}-information")
        paths += save_figure(_plot_masks(analysis), output_directory, f"{analysis.file_stem}-masks")
    rows = []
    for pair_index, pair in enumerate(FEATURE_PAIRS):
        for stage_index, stage in enumerate(MASK_STAGES):
            bits, ci95 = compute_mean_and_ci95(analysis.mutual_information[:, pair_index, stage_index])
            rows.append({"between": pair, "stage": stage, "bits": bits, "ci95": ci95})
    summary = analysis.metadata | {"mutual_information": rows}
    json_path = output_directory / f"{analysis.file_stem}.json"
    write_json(json_path, summary | {"episode_bits": analysis.mutual_information.astype(float).round(4).tolist()})
    return summary | {"files": [str(path) for path in (*paths, json_path)]}


def _plot_mutual_information(analysis: MaskAnalysis) -> Figure:
    figure = create_figure(PAGE_WIDTH_INCHES, 2.3)
    panels = figure.subplots(1, len(FEATURE_PAIRS))
    for axes, pair, values in zip(panels, FEATURE_PAIRS, analysis.mutual_information.swapaxes(0, 1), strict=True):
        edges = np.histogram_bin_edges(values, 60)
        for stage, colour, bits in zip(MASK_STAGES, _STAGE_COLOURS, values.T, strict=True):
            counts = np.histogram(bits, edges)[0]
            axes.stairs(counts, edges, fill=True, color=colour, alpha=0.25)
            axes.stairs(counts, edges, color=colour, label=stage.capitalize())
            axes.axvline(bits.mean(), color=colour, linestyle="--", linewidth=0.8)
        axes.set(title=pair.capitalize(), xlabel="Mutual information (bits)", ylabel="Episodes")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(MASK_STAGES), frameon=False)
    return figure


def _plot_masks(analysis: MaskAnalysis) -> Figure:
    example_count = len(analysis.examples)
    figure = create_figure(0.9 + 0.75 * example_count, 2.95)
    grid = figure.subplots(3, example_count, squeeze=False)
    for (support_axes, pseudo_shot_axes, mask_axes), example in zip(grid.T, analysis.examples, strict=True):
        for axes, name, pixels in (
            (support_axes, example.name, example.support),
            (pseudo_shot_axes, example.pseudo_name, example.pseudo_shot),
        ):
            axes.imshow(pixels)
            title = textwrap.fill(name.replace("_", " "), 14, max_lines=2, placeholder="...")
            axes.set_title(title, fontsize=6.5, pad=2)
        extent = mask_axes.imshow(example.pseudo_shot.mean(axis=-1), cmap="gray", vmin=0, vmax=255).get_extent()
        heatmap = mask_axes.imshow(
            example.mask, "viridis", vmin=0, vmax=1, alpha=0.65, extent=extent, interpolation="bilinear"
        )
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, label in zip(grid[:, 0], ("Support", "Pseudo shot", "Mask"), strict=True):
        axes.set_ylabel(label)
    figure.colorbar(heatmap, ax=grid[-1], ticks=[0, 0.5, 1], aspect=8, pad=0.01)
    return figure
