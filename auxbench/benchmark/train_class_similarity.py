"""Similarity and pruning between held-out classes and training classes, which the `prior` method uses like the pool."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.pool import list_pruning_senses
from auxbench.benchmark.target_classes import TargetClass
from auxbench.config.common import LEVELS
from auxbench.numerics.rng import Integers
from auxbench.taxonomy.concepts import Subtrees
from auxbench.taxonomy.pruning import Pruner
from auxbench.taxonomy.similarity import Similarity
from auxbench.taxonomy.wordnet import load_wordnet

NEVER_PRUNED = LEVELS[-1] + 1


def compute_first_pruning_levels(
    benchmark: Benchmark, held_out_classes: Sequence[TargetClass], train_classes: Sequence[TargetClass]
) -> Integers:
    """Returns the lowest level at which each of `held_out_classes` prunes a physical sense of each of `train_classes`.

    The array has shape [held-out class, training class], and is `NEVER_PRUNED` where there is no such level. The
    pruning options are those of `benchmark`.
    """
    wordnet = load_wordnet()
    config = benchmark.metadata["settings"]
    senses = list_pruning_senses(benchmark.metadata["named_pool_classes"], config["prune_ancestors"])
    pruner = Pruner(benchmark.pool, senses, config["max_prune"])
    train_senses = [
        (class_index, wnid)
        for class_index, target in enumerate(train_classes)
        for wnid in wordnet.filter_physical_senses(target.wnids)
    ]
    class_indices = np.array([class_index for class_index, _ in train_senses], dtype=np.int64)
    subtrees = Subtrees([wnid for _, wnid in train_senses])
    levels = np.full((len(held_out_classes), len(train_classes)), NEVER_PRUNED)
    for target_levels, target in zip(levels, held_out_classes, strict=True):
        for level in reversed(LEVELS):
            for root in pruner.find_subtree_roots(target.wnids, level):
                target_levels[class_indices[subtrees.list_members(root)]] = level
        if config["prune_ancestors"]:
            ancestors = {ancestor for wnid in target.wnids for ancestor in wordnet.get_ancestor_distances(wnid)}
            target_levels[[class_index for class_index, wnid in train_senses if wnid in ancestors]] = 0
    return levels


def build_train_class_table(benchmark: Benchmark, similarity: Similarity) -> pa.Table:
    """Returns a row per held-out class of `benchmark`, with its `similarity` scores and first pruning levels.

    Both are lists with one value per training class, in the order of `benchmark.classes`.
    """
    train_classes = [target for target in benchmark.classes if target.split == "train"]
    held_out_classes = [target for target in benchmark.classes if target.split != "train"]
    if train_classes and benchmark.pool:  # without a pool, classes may have no synset
        scores = similarity.score_pairs(held_out_classes, train_classes).round(9)
    else:
        scores = np.zeros((len(held_out_classes), len(train_classes)))
    levels = compute_first_pruning_levels(benchmark, held_out_classes, train_classes).astype(np.int8)
    names = [target.name for target in held_out_classes]
    return pa.table({"name": names, "similarity": list(scores), "pruned_from": list(levels)})
