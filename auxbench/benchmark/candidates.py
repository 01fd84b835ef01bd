"""Finds the pool classes that can be among a class's nearest usable neighbours in at least one episode."""

import numpy as np
from numpy.typing import NDArray

from auxbench.numerics.rng import Integers


class CandidateFinder:
    """Computes a superset of the pool classes that episodes can use as the neighbours of a class.

    A pool class is a candidate if `ways - 1` other classes can, without pruning it, prune all but
    `neighbour_count - 1` of the pool classes ranked above it. Enumerating all episodes is infeasible, so an upper bound
    on what they prune is used. The result is exact if any two pruned sets are nested or disjoint, as in a tree.

    Args:
        excluded_mask: Shape [class, pool class]. True where an episode with the class cannot use the pool class.
        ways: The maximum number of classes in an episode.
        neighbour_count: The number of nearest usable pool classes that an episode may use per class.
    """

    def __init__(self, excluded_mask: NDArray[np.bool_], ways: int, neighbour_count: int) -> None:
        self._other_class_count = ways - 1
        self._neighbour_count = neighbour_count
        # A group is a set of pool classes that are pruned by exactly the same classes.
        group_bits, self._group_indices = np.unique(np.packbits(excluded_mask.T, axis=1), axis=0, return_inverse=True)
        # Shape [group, class].
        self._pruned_mask = np.unpackbits(group_bits, axis=1, count=len(excluded_mask)).astype(bool)
        pruned, unpruned = self._pruned_mask.astype(np.float32), (~self._pruned_mask).astype(np.float32)
        # [g, h]: every class that prunes group h also prunes group g, so h is usable whenever g is.
        self._implies_usable = unpruned @ pruned.T == 0
        # [a, b]: class a prunes every group that class b prunes. Of two equal classes, the later one dominates.
        is_superset = unpruned.T @ pruned == 0
        dominates = is_superset & (~is_superset.T | np.tri(len(is_superset), k=-1, dtype=bool))
        # [group, class]: the class counts toward the group's bound if it leaves the group unpruned, and no class that
        # also does so dominates it.
        self._contributes_to_bound = ~self._pruned_mask & (unpruned @ dominates.astype(np.float32) == 0)

    def find_candidate_ranks(self, ranking: Integers) -> Integers:
        """Returns the positions of the candidates in `ranking`, an array of pool indices sorted nearest first."""
        groups = self._group_indices[ranking]
        # Only the first `neighbour_count` members of a group can be candidates or displace a candidate.
        group_order = np.argsort(groups, kind="stable")
        rank_in_group = np.arange(len(groups)) - np.searchsorted(groups[group_order], groups[group_order])
        ranks = np.sort(group_order[rank_in_group < self._neighbour_count])
        groups = groups[ranks]
        # Each count below is over the pool classes that are ranked above a given one.
        always_usable_counts = np.tril(self._implies_usable[groups][:, groups], k=-1).sum(axis=1)
        pruned_counts = self._pruned_mask[groups].cumsum(axis=0) * self._contributes_to_bound[groups]
        max_pruned_counts = np.sort(pruned_counts, axis=1)[:, -self._other_class_count :].sum(axis=1)
        min_usable_counts = np.maximum(always_usable_counts, np.arange(len(ranks)) - max_pruned_counts)
        candidate_ranks: Integers = ranks[min_usable_counts < self._neighbour_count]
        return candidate_ranks
