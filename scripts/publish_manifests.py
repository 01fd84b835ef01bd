"""Rebuilds `manifests/published/`: the four Pseudo Shots benchmarks on every release, with both ancestor rules."""

import shutil
import tempfile
from itertools import product
from pathlib import Path

from auxbench.benchmark.levels import build_levels
from auxbench.config.benchmark import RELEASES, BuildLevelsConfig
from auxbench.datasets.specs import PSEUDO_SHOTS_DATASETS
from auxbench.workspace import Workspace

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "manifests" / "published"

if __name__ == "__main__":
    for release, dataset, keep_ancestors in product(RELEASES, PSEUDO_SHOTS_DATASETS, (False, True)):
        name = f"{dataset}-keep-ancestors" if keep_ancestors else dataset
        config = BuildLevelsConfig(dataset=dataset, name=name, release=release, keep_ancestors=keep_ancestors)
        with tempfile.TemporaryDirectory() as workspace_root:
            benchmark = build_levels(Workspace(workspace_root), config)
            shutil.copytree(benchmark.directory, OUTPUT_DIRECTORY / release / name, dirs_exist_ok=True)
