"""The colour and marker of each series, which are the same in every plot of a report."""

import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from matplotlib.colors import hsv_to_rgb, to_hex

from auxbench.config.common import BASELINE_METHOD

LEGEND_WIDTH = 42  # the characters that fit in a legend of half the page width

# Okabe and Ito's colour-blind safe palette without its yellow, then colours of Paul Tol's muted scheme.
_COLOURS = (
    *("#e69f00", "#d55e00", "#009e73", "#0072b2", "#cc79a7", "#56b4e9", "#000000"),
    *("#882255", "#999933", "#332288", "#44aa99", "#aa4499"),
)
_BASELINE_COLOUR = "#666666"
_MARKERS = "os^DvP<X>*"
_LINE_STYLES = ("-", "--", "-.")
_GOLDEN_RATIO_CONJUGATE = 0.618  # successive multiples are evenly spread around the hue circle


class SeriesStyles:
    """Gives each method of `all_series`, pairs of (method, variant), a colour, and each of its variants a marker."""

    def __init__(self, all_series: Iterable[tuple[str, Hashable]]) -> None:
        self._variants: dict[str, list[Hashable]] = defaultdict(list)
        for method, variant in dict.fromkeys(all_series):
            self._variants[method].append(variant)
        self._methods = sorted(self._variants.keys() - {BASELINE_METHOD})

    def get_style(self, method: str, variant: Hashable) -> dict[str, Any]:
        """Returns the matplotlib keywords of the series that has `method` and `variant`."""
        method_number = 0 if method == BASELINE_METHOD else self._methods.index(method) + 1
        variant_index = self._variants[method].index(variant)
        return {
            "color": _get_colour(method_number - 1) if method_number else _BASELINE_COLOUR,
            "marker": _MARKERS[(method_number + variant_index) % len(_MARKERS)],
            "linestyle": _LINE_STYLES[variant_index % len(_LINE_STYLES)],
            "markersize": 3.5,
        }


def wrap_label(label: str, width: int, max_line_count: int = 8) -> str:
    """Wraps `label` at `width` characters, so that it takes space from a plot's height and not from its width."""
    return textwrap.fill(label, width, max_lines=max_line_count, placeholder="...")


def count_lines(labels: Iterable[str]) -> int:
    """Returns the total number of lines in `labels`."""
    return sum(label.count("\n") + 1 for label in labels)


def _get_colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    return to_hex(tuple(hsv_to_rgb((index * _GOLDEN_RATIO_CONJUGATE % 1, 0.8, 0.7))))
