"""Cross-entropy on convex combinations of pairs of images and of their labels (Zhang et al. 2018)."""

from typing import override

import torch
from torch import Tensor

from auxbench.model.training.objectives import ImageBatch
from auxbench.model.training.objectives.cross_entropy import CrossEntropy


class Mixup(CrossEntropy):
    """Mixes each image with its neighbour in the shuffled batch, by one weight from Beta(`alpha`, `alpha`)."""

    alpha = 1.0
    is_compilable = False  # its weight is sampled on the CPU

    @override
    def forward(self, batch: ImageBatch) -> Tensor:
        weight = float(torch.distributions.Beta(self.alpha, self.alpha).sample())
        logits = self.head(batch.embed(weight * batch.images + (1 - weight) * batch.images.roll(1, dims=0)))
        first, second = (batch.compute_cross_entropy(logits, labels) for labels in (batch.labels, batch.labels.roll(1)))
        return weight * first + (1 - weight) * second


OBJECTIVE = Mixup
