"""The `class-names` input."""

from functools import cached_property
from typing import Any, override

import numpy as np

from auxbench.episodes.sampler import Episodes
from auxbench.model.features.inputs import InputProvider
from auxbench.model.features.store import FeatureSource
from auxbench.model.nn.hub.prompts import format_class_name
from auxbench.numerics.rng import Integers
from auxbench.storage.files import compute_fingerprint


class ClassNamesProvider(InputProvider):
    """Supplies the name of each way as readable text and, in incremental episodes, those of the base classes."""

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """The names of the classes that can be ways."""
        return tuple(format_class_name(shard.name) for shard in self.context.class_set.classes)

    @cached_property
    def base_class_names(self) -> tuple[str, ...]:
        """The names of the base classes, in the order of their logits. Empty unless the episodes have any."""
        classes = self.context.list_training_classes() if self.episodes.base.size else []
        return tuple(format_class_name(shard.name) for shard in classes)

    @override
    def list_indices(self) -> Integers:
        return np.arange(0)

    @override
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        values: dict[str, Any] = {
            "class_names": [[self.class_names[index] for index in ways] for ways in batch.classes]
        }
        if self.base_class_names:
            values["base_class_names"] = list(self.base_class_names)
        return values

    @override
    def compute_fingerprint(self) -> str:
        return compute_fingerprint(self.class_names, self.base_class_names)


INPUT = ClassNamesProvider
