"""The pruning rule: at level L, a class prunes every L-th ancestor of its synsets and all their descendants."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from auxbench.taxonomy.wordnet import load_wordnet


class Pruner:
    """Computes which pool classes a target class prunes at each level.

    Args:
        pool: The wnids of the pool classes.
        ambiguous_classes: The senses of each pool class that is named by a word, starting with its wnid in `pool`.
            The class is pruned if any of its senses is.
        max_prune: The maximum fraction of the pool that an ancestor's subtree may contain. Pruning stops below a
            larger ancestor. None means no limit.
        prune_ancestors: Whether a class also prunes the pool classes that are its ancestors.
    """

    def __init__(
        self,
        pool: Sequence[str],
        ambiguous_classes: Iterable[Sequence[str]] = (),
        max_prune: float | None = None,
        prune_ancestors: bool = False,
    ) -> None:
        self._pool_indices = {wnid: index for index, wnid in enumerate(pool)}
        sense_pairs = [(wnid, wnid) for wnid in pool]  # (sense, wnid of the pool class)
        sense_pairs += [(sense, senses[0]) for senses in ambiguous_classes for sense in senses]
        self._synset_members: dict[str, set[int]] = defaultdict(set)
        self._subtree_members: dict[str, set[int]] = defaultdict(set)
        for sense, wnid in sense_pairs:
            self._synset_members[sense].add(self._pool_indices[wnid])
            for ancestor in load_wordnet().get_ancestor_distances(sense):
                self._subtree_members[ancestor].add(self._pool_indices[wnid])
        self._max_subtree_size = len(pool) * (1 if max_prune is None else max_prune)
        self._prune_ancestors = prune_ancestors

    def compute_pruned_mask(self, wnids: Sequence[str], level: int) -> NDArray[np.bool_]:
        """Returns the mask, of shape [pool class], of what a class with the synsets `wnids` prunes at `level`."""
        index_sets = [self._subtree_members[root] for root in self.find_subtree_roots(wnids, level)]
        if self._prune_ancestors:
            ancestors = (ancestor for wnid in wnids for ancestor in load_wordnet().get_ancestor_distances(wnid))
            index_sets += [self._synset_members[ancestor] for ancestor in ancestors]
        pruned_mask = np.zeros(len(self._pool_indices), dtype=bool)
        for indices in index_sets:
            pruned_mask[list(indices)] = True
        return pruned_mask

    def find_pruning_root(self, wnids: Sequence[str], level: int, pool_wnid: str) -> str | None:
        """Returns the root of the smallest subtree that `wnids` prune at `level` and that has `pool_wnid`, if any."""
        pool_index = self._pool_indices[pool_wnid]
        roots = [root for root in self.find_subtree_roots(wnids, level) if pool_index in self._subtree_members[root]]
        return min(roots, key=lambda root: (len(self._subtree_members[root]), root), default=None)

    def find_subtree_roots(self, wnids: Iterable[str], level: int) -> set[str]:
        """Returns the roots of the subtrees that the synsets `wnids` prune at `level`."""
        roots = set(wnids)
        for _ in range(level):
            roots = {parent for root in roots for parent in self._list_prunable_parents(root) or [root]}
        return roots

    def _list_prunable_parents(self, wnid: str) -> list[str]:
        parents = load_wordnet().list_parents(wnid)
        return [parent for parent in parents if len(self._subtree_members[parent]) <= self._max_subtree_size]
