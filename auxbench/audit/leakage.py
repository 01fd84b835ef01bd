"""The `audit` command: finds leakage from test classes into training, and measures how strict each level is."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from auxbench.audit.duplicates import list_duplicates
from auxbench.audit.summary import LEAK, Finding, classify_duplicate, list_check_outcomes
from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.neighbours import Neighbours, read_ranking_metadata
from auxbench.benchmark.target_classes import TargetClass
from auxbench.benchmark.train_class_similarity import NEVER_PRUNED, compute_first_pruning_levels
from auxbench.config.common import LEVELS
from auxbench.shards.benchmark_data import check_sources_unchanged
from auxbench.shards.index import INFO_FILE
from auxbench.shards.jobs import POOL_SPLIT
from auxbench.shards.read import Shards
from auxbench.taxonomy.concepts import Subtrees
from auxbench.taxonomy.wordnet import load_wordnet
from auxbench.workspace import Workspace

DUPLICATE_CHECKS = ("pool_copies", "training_copies", "base_split_copies", "held_out_copies")
# The other leaks exist by an explicit choice of the paper's rule, or affect only the protocols with a base split.
SPOILING_CHECKS = ("pool_copies", "training_copies", "held_out_copies")


def audit_benchmark(workspace: Workspace, dataset: str | None) -> dict[str, Any]:
    """Checks a benchmark for near-duplicate images and for classes that are related to its test classes.

    Args:
        workspace: The workspace that contains the benchmark.
        dataset: The benchmark's name, or None for the default benchmark.

    Returns:
        The record that `audit --json` prints. `checks` has the outcome for each kind of leak. `spoiled` is true if
        one of `SPOILING_CHECKS` found a leak. The lists of copies are None until the shards are written, and
        `vector_fallbacks` is None until the pool is ranked.

    Raises:
        AuxbenchError: The sources have changed since the benchmark was built, so an audit would be outdated.
    """
    benchmark = Benchmark.open(workspace, dataset)
    test_classes = [target for target in benchmark.classes if target.split == "test"]
    has_shards = (workspace.get_shards_location(benchmark.name) / INFO_FILE).exists()
    shards = Shards(benchmark) if has_shards else None
    check_sources_unchanged(benchmark, shards)
    is_ranked = read_ranking_metadata(benchmark).get("benchmark") == benchmark.fingerprint
    rows = list_duplicates(shards) if shards else []
    duplicates = {check: [row for row in rows if classify_duplicate(row) == check] for check in DUPLICATE_CHECKS}
    target_rows = [row for row in rows if row["split"] != POOL_SPLIT]
    split_rows = [row for row in target_rows if row["kept"] and row["split"] != row["original_split"]]
    ancestors = list(_find_ancestors_in_pool(benchmark, test_classes))
    outcomes = list(list_check_outcomes(benchmark, shards, duplicates, ancestors))
    return {
        "dataset": benchmark.name,
        "spoiled": any(outcome.status == LEAK and outcome.check in SPOILING_CHECKS for outcome in outcomes),
        "pool_copies": duplicates["pool_copies"] if shards else None,
        "split_copies": split_rows if shards else None,
        "ancestors_in_pool": ancestors,
        "training_classes_pruned": list(_find_pruned_training_classes(benchmark, test_classes)),
        "distances": [_measure_pool_distances(benchmark, test_classes, level) for level in LEVELS],
        "vector_fallbacks": Neighbours(benchmark).metadata["fallbacks"] if is_ranked else None,
        "target_copies": target_rows if shards else None,
        "checks": [outcome._asdict() for outcome in outcomes],
    }


def _find_ancestors_in_pool(benchmark: Benchmark, test_classes: list[TargetClass]) -> Iterator[Finding]:
    """Yields each ancestor of a test class that some level allows. Its images may show the test class."""
    wordnet = load_wordnet()
    pool_indices = {wnid: index for index, wnid in enumerate(benchmark.pool)}
    excluded_mask = np.stack([benchmark.compute_excluded_mask(level, "test") for level in LEVELS])
    for test_index, target in enumerate(test_classes):
        ancestors = {ancestor for sense in target.wnids for ancestor in wordnet.get_ancestor_distances(sense)}
        for wnid in sorted(ancestors & pool_indices.keys()):
            if levels := np.flatnonzero(~excluded_mask[:, test_index, pool_indices[wnid]]).tolist():
                yield {"test_class": target.name, "wnid": wnid, "name": wordnet.get_name(wnid), "levels": levels}


def _find_pruned_training_classes(benchmark: Benchmark, test_classes: list[TargetClass]) -> Iterator[Finding]:
    """Yields each training class in a subtree that a test class prunes. Training still uses it, as published."""
    train_classes = [target for target in benchmark.classes if target.split == "train"]
    first_levels = compute_first_pruning_levels(benchmark, test_classes, train_classes)
    for target, levels in zip(train_classes, first_levels.T, strict=True):
        if (level := int(levels.min(initial=NEVER_PRUNED))) < NEVER_PRUNED:
            test_names = [test_classes[index].name for index in np.flatnonzero(levels == level)]
            yield {"name": target.name, "from_level": level, "pruned_by": test_names}


def _measure_pool_distances(benchmark: Benchmark, test_classes: list[TargetClass], level: int) -> Finding:
    """Summarizes the WordNet path length from each test class to the nearest pool class that `level` allows."""
    wordnet = load_wordnet()
    allowed_mask = benchmark.read_allowed_mask(level)
    allowed_wnids = [wnid for wnid, is_allowed in zip(benchmark.pool, allowed_mask, strict=True) if is_allowed]
    subtrees = Subtrees(allowed_wnids)

    def compute_nearest_distance(target: TargetClass) -> int:
        return min(
            ancestor_distance + min(member_distances)
            for sense in wordnet.filter_physical_senses(target.wnids)
            for ancestor, ancestor_distance in wordnet.get_ancestor_distances(sense).items()
            if (member_distances := subtrees.list_member_distances(ancestor))
        )

    distances = [compute_nearest_distance(target) for target in test_classes] if allowed_wnids else []
    mean = round(float(np.mean(distances)), 2) if distances else None
    return {"level": level, "allowed": len(allowed_wnids), "least": min(distances, default=None), "mean": mean}
