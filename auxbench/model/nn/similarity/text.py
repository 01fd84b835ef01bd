"""Cosine similarity of sentence embeddings of each class's name and WordNet glosses."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import override

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from auxbench.model.nn.hub.prompts import PROMPT_TEMPLATE, format_class_name
from auxbench.model.nn.hub.text_encoder import TextEncoder, resolve_text_encoder
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.similarity import Scores, Similarity
from auxbench.taxonomy.wordnet import load_wordnet

DEFAULT_SIMILARITY_MODEL = "sentence-transformers/all-mpnet-base-v2"


def resolve_similarity_encoder(text_model: str | None) -> TextEncoder:
    """Returns the current version of `text_model`, or of `DEFAULT_SIMILARITY_MODEL` if it is None."""
    return resolve_text_encoder(text_model or DEFAULT_SIMILARITY_MODEL, None)


def list_class_texts(concept: Concept) -> list[str]:
    """Returns the prompt for the name of `concept`, followed by a definition of each of its physical senses."""
    wordnet = load_wordnet()
    name = format_class_name(concept.wnids[0] if concept.pinned else concept.name)
    texts = [PROMPT_TEMPLATE.format(name)]
    for wnid in wordnet.filter_physical_senses(concept.wnids):
        parent = next(iter(wordnet.list_parents(wnid)), wnid)
        texts.append(f"{name}, a kind of {wordnet.get_name(parent)}: {wordnet.get_gloss(wnid)}")
    return texts


class TextSimilarity(Similarity):
    """Embeds a class as the sum of two unit vectors: its name's, and the mean of its definitions'.

    `vectors` is unused. `encoder` defaults to `DEFAULT_SIMILARITY_MODEL`.
    """

    uses_text_model = True

    def __init__(self, pool: Sequence[str], vectors: Path | None, encoder: TextEncoder | None = None) -> None:
        super().__init__(pool, vectors)
        self._encoder = encoder or resolve_similarity_encoder(None)
        self.source = self._encoder.fingerprint

    @override
    def score_pool(self, concepts: Sequence[Concept]) -> Scores:
        return np.inner(self._embed_concepts(concepts), self._pool_vectors)

    @override
    def score_pairs(self, concepts: Sequence[Concept], others: Sequence[Concept]) -> Scores:
        vectors = self._embed_concepts([*concepts, *others])
        return np.inner(vectors[: len(concepts)], vectors[len(concepts) :])

    @cached_property
    def _pool_vectors(self) -> NDArray[np.float64]:
        return self._embed_concepts([Concept.from_synset(wnid) for wnid in self.pool])

    def _embed_concepts(self, concepts: Sequence[Concept]) -> NDArray[np.float64]:
        """Returns the unit vectors of `concepts`, of shape [concept, channel]."""
        text_lists = list(map(list_class_texts, concepts))
        embeddings = self._encoder.embed_texts([text for texts in text_lists for text in texts]).double()
        groups = torch.split(embeddings, list(map(len, text_lists)))
        sums = [group[0] + functional.normalize(group[1:].sum(dim=0), dim=0) for group in groups]
        return functional.normalize(torch.stack(sums), dim=-1).numpy()


SIMILARITY = TextSimilarity
