"""The `class-kernels` input."""

from dataclasses import replace
from pathlib import Path
from typing import override

import numpy as np
import torch

from auxbench.episodes.related_classes import list_first_image_indices
from auxbench.model.features.inputs.related_classes import RelatedClassesProvider
from auxbench.model.features.store import FeatureSource
from auxbench.model.methods import RelatedClassFeatures
from auxbench.model.nn.similarity.text import resolve_similarity_encoder
from auxbench.numerics.rng import Integers
from auxbench.runtime.registry import SIMILARITIES
from auxbench.shards.read import ClassShard
from auxbench.storage.files import compute_fingerprint
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.similarity import Scores, Similarity


class ClassKernelsProvider(RelatedClassesProvider):
    """Supplies `related-classes`, ranked by the mean of the `--kernel` similarities, with each of those similarities.

    It ranks only the pool classes that the benchmark's own ranking requires for the split, so it needs no other shard.
    """

    @override
    def list_indices(self) -> Integers:
        return np.concatenate([np.arange(0), *map(list_first_image_indices, self._list_candidates())])

    @override
    def compute_fingerprint(self) -> str:
        # Checkpoints and results record their text encoder, so a staleness check need not resolve it.
        sources = {
            name: None if SIMILARITIES.load(name).uses_text_model else self._create_similarity(name).source
            for name in self._list_kernels()
        }
        checksums = [shard.sha256 for shard in self._list_candidates()]
        return compute_fingerprint(super().compute_fingerprint(), checksums, sources)

    @override
    def compute_features(self, features: FeatureSource) -> RelatedClassFeatures:
        similarities = list(map(self._create_similarity, self._list_kernels()))
        ways = self._list_concepts(self.context.class_set.classes)
        candidate_scores = _score_pairs(similarities, ways, self._list_concepts(self._list_candidates()))
        related = self._find_related_classes(candidate_scores.mean(axis=-1))
        concepts = self._list_concepts(related.classes)
        scores = _score_pairs(similarities, ways + concepts, concepts).astype(np.float32)
        scores = np.pad(scores, ((0, 1), (0, 1), (0, 0)))  # for the last mean, which padding refers to
        way_scores, pair_scores = np.vsplit(scores, [len(ways)])
        way_scores = way_scores[self.episodes.classes[..., None], related.class_indices]
        pair_scores = (pair_scores + pair_scores.swapaxes(0, 1)) / 2
        return replace(
            self._load_means(related, features),
            way_similarities=features.device.to_device(torch.from_numpy(way_scores)),
            pair_similarities=features.device.to_device(torch.from_numpy(pair_scores)),
        )

    def _list_kernels(self) -> tuple[str, ...]:
        return self.context.kernels or (self.context.data.neighbours.metadata["similarity"],)

    def _list_candidates(self) -> list[ClassShard]:
        return self.context.class_set.pool + self.training_classes

    def _list_concepts(self, shards: list[ClassShard]) -> list[Concept]:
        targets = {target.name: target for target in self.context.data.benchmark.classes}
        return [targets.get(shard.name) or Concept.from_synset(shard.name) for shard in shards]

    def _create_similarity(self, name: str) -> Similarity:
        context, similarity_class = self.context, SIMILARITIES.load(name)
        saved_paths = context.data.benchmark.workspace.get_saved_paths(context.data.benchmark.name, "vectors")
        vectors_path = next((path for path in saved_paths if isinstance(path, Path)), None)
        options = {}
        if similarity_class.uses_text_model:
            options["encoder"] = context.text_encoder or resolve_similarity_encoder(context.text_model)
        similarity: Similarity = similarity_class([], vectors_path, **options)
        return similarity


def _score_pairs(similarities: list[Similarity], concepts: list[Concept], others: list[Concept]) -> Scores:
    """Returns the scores, [concept, other, similarity], rounded so that ties do not depend on the machine."""
    if not others:
        return np.zeros((len(concepts), 0, len(similarities)))
    return np.stack([similarity.score_pairs(concepts, others).round(9) for similarity in similarities], axis=-1)


INPUT = ClassKernelsProvider
