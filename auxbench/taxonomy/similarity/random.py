"""Deterministic pseudo-random scores, for the ablation that samples pseudo shots from unrelated classes."""

from collections.abc import Sequence
from typing import override

import numpy as np

from auxbench.numerics.rng import derive_keys, make_key
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.similarity import Scores, Similarity


class RandomSimilarity(Similarity):
    """Scores each pair by a hash of the concept name and the pool wnid, scaled to the unit interval."""

    @override
    def score_pool(self, concepts: Sequence[Concept]) -> Scores:
        keys = np.stack([make_key("similarity", concept.name) for concept in concepts])
        return derive_keys(keys, [int(wnid[1:]) for wnid in self.pool]).astype(np.float64) / 2**64


SIMILARITY = RandomSimilarity
