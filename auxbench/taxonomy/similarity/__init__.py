"""Measures of similarity between a class and the pool classes. Each module exports one subclass as `SIMILARITY`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.wordnet import load_wordnet

type Scores = NDArray[np.float64]


class Similarity(ABC):
    """Base class of the similarity measures.

    Args:
        pool: The wnids of the pool classes.
        vectors: The word vector file from `--vectors`, if any.

    Attributes:
        source: The checksum of the external data that the scores depend on, if any.
        fallbacks: The kind of fallback that was used for each class that could not be scored directly.
        uses_text_model: Whether the scores come from a pretrained text model, which a result must disclose.
    """

    uses_text_model: ClassVar[bool] = False

    def __init__(self, pool: Sequence[str], vectors: Path | None) -> None:
        self.pool = pool
        self._vectors_path = vectors
        self.source: str | None = None
        self.fallbacks: dict[str, str] = {}

    @abstractmethod
    def score_pool(self, concepts: Sequence[Concept]) -> Scores:
        """Scores `concepts` against the pool. Returns shape [concept, pool class]; higher is more similar."""

    def score_pairs(self, concepts: Sequence[Concept], others: Sequence[Concept]) -> Scores:
        """Scores `concepts` against `others`, which need not be in the pool. Returns shape [concept, other].

        A class in `others` that has several senses gets the score of its most similar sense.
        """
        sense_lists = [load_wordnet().filter_physical_senses(other.wnids) for other in others]
        start_indices = np.cumsum([0, *map(len, sense_lists)])[:-1]
        all_senses = [wnid for senses in sense_lists for wnid in senses]
        scores = type(self)(all_senses, self._vectors_path).score_pool(concepts)
        return np.maximum.reduceat(scores, start_indices, axis=1)
