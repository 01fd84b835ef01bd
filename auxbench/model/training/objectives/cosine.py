"""The cross-entropy of a cosine classifier with a learned scale (Gidaris and Komodakis 2018)."""

from typing import override

import torch
from torch import Tensor, nn

from auxbench.model.methods import cosines
from auxbench.model.training.objectives import ImageBatch, Objective


class Cosine(Objective):
    """Classifies the pooled features by their cosine similarity to one weight vector for each class."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__(channels, class_count)
        self.weight = nn.Parameter(torch.randn(class_count, channels) / channels**0.5)
        self.scale = nn.Parameter(torch.tensor(10.0))

    @override
    def forward(self, batch: ImageBatch) -> Tensor:
        similarities = cosines(batch.embed(batch.images)[None], self.weight[None])[0]
        return batch.compute_cross_entropy(self.scale * similarities, batch.labels)


OBJECTIVE = Cosine
