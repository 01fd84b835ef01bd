"""Writes docs/results.png. After `auxbench run cifar-transductive`, run: python scripts/plot_results.py WORKSPACE."""

import sys
from pathlib import Path

from auxbench.config.report import ReportConfig
from auxbench.report.figures import use_plot_style
from auxbench.report.grouping import group_results
from auxbench.report.plots import assign_styles, plot_accuracy_by_level
from auxbench.report.selection import select_workspace_results
from auxbench.workspace import Workspace

if __name__ == "__main__":
    [balanced_group] = [
        group
        for group in group_results(
            select_workspace_results(Workspace(sys.argv[1]), ReportConfig(dataset=("cifar-fs",))).results
        )
        if group.records[0].setting == "transductive" and not group.records[0].imbalance
    ]
    with use_plot_style():
        figure = plot_accuracy_by_level(balanced_group, 1, assign_styles([balanced_group]))
        figure.savefig(Path(__file__).parents[1] / "docs/results.png", dpi=170)
