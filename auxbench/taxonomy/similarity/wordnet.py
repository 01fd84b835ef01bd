"""Wu-Palmer similarity: 2 d / (2 d + a + b), for a common ancestor of depth d at distances a and b from two synsets.

Where a synset has several parents, the depth is that of the longest path to the root, and the common ancestor with the
highest score is used. nltk selects the ancestor by minimum depth instead, which makes a beagle more similar to a wolf
than to a basset. The two agree wherever WordNet is a tree.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import override

import numpy as np

from auxbench.taxonomy.concepts import Concept, Subtrees
from auxbench.taxonomy.similarity import Scores, Similarity
from auxbench.taxonomy.wordnet import load_wordnet


@cache
def _compute_depth(wnid: str) -> int:
    return 1 + max(map(_compute_depth, load_wordnet().list_parents(wnid)), default=0)


class WuPalmer(Similarity):
    """Scores classes by the highest Wu-Palmer similarity of any physical sense. `vectors` is unused."""

    def __init__(self, pool: Sequence[str], vectors: Path | None) -> None:
        super().__init__(pool, vectors)
        subtrees = Subtrees(pool)
        self._get_members_and_distances = cache(
            lambda wnid: np.array([subtrees.list_members(wnid), subtrees.list_member_distances(wnid)], dtype=np.int64)
        )

    @override
    def score_pool(self, concepts: Sequence[Concept]) -> Scores:
        scores = np.zeros((len(concepts), len(self.pool)))
        for concept_scores, concept in zip(scores, concepts, strict=True):
            for sense in load_wordnet().filter_physical_senses(concept.wnids):
                for ancestor, sense_distance in load_wordnet().get_ancestor_distances(sense).items():
                    members, member_distances = self._get_members_and_distances(ancestor)
                    depth = _compute_depth(ancestor)
                    ancestor_scores = 2 * depth / (2 * depth + sense_distance + member_distances)
                    concept_scores[members] = np.maximum(concept_scores[members], ancestor_scores)
        return scores


SIMILARITY = WuPalmer
