"""Cosine similarity of ConceptNet NumberBatch vectors (Speer, Chin and Havasi 2017)."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray

from auxbench.errors import AuxbenchError
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.similarity import Scores, Similarity
from auxbench.taxonomy.terms import to_numberbatch_term
from auxbench.taxonomy.vectors import Vector, VectorFile, download_official_vectors
from auxbench.taxonomy.wordnet import load_wordnet


def _compute_normalized_mean(vectors: Sequence[Vector]) -> Vector:
    total: Vector = np.sum(vectors, axis=0)
    return total / max(float(np.linalg.norm(total)), 1e-12)


class NumberBatch(Similarity):
    """Scores classes by the cosine similarity of their word vectors. `vectors` defaults to the official file."""

    def __init__(self, pool: Sequence[str], vectors: Path | None) -> None:
        super().__init__(pool, vectors)
        self._vector_file = VectorFile(vectors or download_official_vectors())
        self.source = self._vector_file.checksum

    @cached_property
    def _pool_vectors(self) -> NDArray[np.float64]:
        return self._embed_concepts([Concept.from_synset(wnid) for wnid in self.pool])

    @override
    def score_pool(self, concepts: Sequence[Concept]) -> Scores:
        return np.inner(self._embed_concepts(concepts), self._pool_vectors)

    @override
    def score_pairs(self, concepts: Sequence[Concept], others: Sequence[Concept]) -> Scores:
        return np.inner(self._embed_concepts(concepts), self._embed_concepts(others))

    def _embed_concepts(self, concepts: Sequence[Concept]) -> NDArray[np.float64]:
        """Returns the unit vectors of `concepts`, of shape [concept, dimension], and records the fallbacks used."""
        term_vectors = self._vector_file.get_unit_vectors(_collect_terms(concepts))
        vectors = []
        for concept in concepts:
            vector, fallback = _find_vector(concept, term_vectors)
            if vector is None:
                raise AuxbenchError(
                    f"{self._vector_file.path} has no vector for {concept.title} or any of its WordNet ancestors. "
                    "Pass the English NumberBatch file as --vectors, or use --similarity wordnet."
                )
            if fallback:
                self.fallbacks[concept.name] = fallback
            vectors.append(vector)
        return np.stack(vectors)


def _collect_terms(concepts: Sequence[Concept]) -> set[str]:
    """Returns every term that `_find_vector` can look up for `concepts`, so that the file is searched only once."""
    wordnet = load_wordnet()
    ancestors = {
        ancestor for concept in concepts for wnid in concept.wnids for ancestor in wordnet.get_ancestor_distances(wnid)
    }
    names = [concept.name for concept in concepts]
    names += [lemma for wnid in ancestors for lemma in wordnet.list_lemmas(wnid)]
    terms = set(map(to_numberbatch_term, names))
    return terms | {word for term in terms for word in term.split("_")}


def _find_vector(concept: Concept, term_vectors: dict[str, Vector]) -> tuple[Vector | None, str | None]:
    """Returns the unit vector of `concept`, or None, and the fallback used: "words", "parents", "senses" or None."""
    wordnet = load_wordnet()
    uses_synsets = concept.is_synset or concept.pinned
    names = [lemma for wnid in concept.wnids for lemma in wordnet.list_lemmas(wnid)] if uses_synsets else [concept.name]
    terms = dict.fromkeys(map(to_numberbatch_term, names))
    if exact_vectors := [term_vectors[term] for term in terms if term in term_vectors]:
        return _compute_normalized_mean(exact_vectors), None
    if word_vectors := [term_vectors[word] for term in terms for word in term.split("_") if word in term_vectors]:
        return _compute_normalized_mean(word_vectors), "words"
    if uses_synsets:
        fallback, fallback_wnids = (
            "parents",
            [parent for wnid in concept.wnids for parent in wordnet.list_parents(wnid)],
        )
    else:
        fallback, fallback_wnids = "senses", list(wordnet.filter_physical_senses(concept.wnids))
    results = (_find_vector(Concept.from_synset(wnid), term_vectors) for wnid in fallback_wnids)
    fallback_vectors = [vector for vector, _ in results if vector is not None]
    return (_compute_normalized_mean(fallback_vectors) if fallback_vectors else None), fallback


SIMILARITY = NumberBatch
