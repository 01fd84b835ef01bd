"""The `related-classes` input."""

from dataclasses import replace
from typing import Any, override

import numpy as np
import torch

from auxbench.episodes.related_classes import RelatedClassIndices, find_related_classes, list_first_image_indices
from auxbench.episodes.sampler import NO_INDEX, Episodes
from auxbench.model.features.inputs import InputContext, InputProvider
from auxbench.model.features.store import FeatureSource
from auxbench.model.methods import RelatedClassFeatures
from auxbench.numerics.rng import Integers
from auxbench.taxonomy.similarity import Scores


class RelatedClassesProvider(InputProvider):
    """Supplies the mean features of the pool classes and training classes that are most similar to each way."""

    reads_pool = True

    def __init__(self, context: InputContext, episodes: Episodes) -> None:
        super().__init__(context, episodes)
        benchmark, class_set = context.data.benchmark, context.class_set
        # The weight of training classes can only be fitted on validation classes.
        self.training_classes = context.list_training_classes() if benchmark.list_class_names("val") else []
        self._class_set = replace(class_set, excluded_mask=class_set.excluded_mask | context.compute_base_class_mask())
        self.related = self._find_related_classes(None)

    def _find_related_classes(self, similarity: Scores | None) -> RelatedClassIndices:
        neighbours, level = self.context.data.neighbours, self.context.level
        return find_related_classes(
            neighbours, self._class_set, self.training_classes, level, self.episodes.classes, similarity
        )

    @override
    def list_indices(self) -> Integers:
        return self.related.list_image_indices()

    @override
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        related_features = features.get_statistic(self, lambda: self.compute_features(features))
        ways = batch.support.shape[1]  # an early session has only the first ways
        return {"related_classes": related_features[batch_range, :ways]}

    @override
    def compute_fingerprint(self) -> str:
        return self.related.fingerprint

    def compute_features(self, features: FeatureSource) -> RelatedClassFeatures:
        """Returns the related classes of all episodes from `features`. Padding refers to a last, zero mean."""
        return self._load_means(self.related, features)

    def _load_means(self, related: RelatedClassIndices, features: FeatureSource) -> RelatedClassFeatures:
        device = features.device
        means = [features.get_unit_vectors(list_first_image_indices(shard)).mean(dim=0) for shard in related.classes]
        means.append(torch.zeros(features.channels, device=device.torch))
        arrays = (
            np.append(related.in_pool, False),
            related.class_indices % len(means),
            related.similarity.astype(np.float32),
            related.class_indices != NO_INDEX,
        )
        return RelatedClassFeatures(torch.stack(means), *(device.to_device(torch.from_numpy(a)) for a in arrays))


INPUT = RelatedClassesProvider
