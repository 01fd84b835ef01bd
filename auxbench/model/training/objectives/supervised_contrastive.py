"""The supervised contrastive loss on two views of each image (Khosla et al. 2020, equation 2)."""

from typing import override

import torch
from torch import Tensor, nn

from auxbench.model.methods import cosines
from auxbench.model.training.objectives import ImageBatch, Objective

PROJECTION_CHANNELS = 128


class SupervisedContrastive(Objective):
    """Attracts the projected features of one class, and repels those of the other images in the rank's batch."""

    temperature = 0.1

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__(channels, class_count)
        self.projection = nn.Sequential(
            nn.Linear(channels, channels), nn.ReLU(), nn.Linear(channels, PROJECTION_CHANNELS)
        )

    @override
    def forward(self, batch: ImageBatch) -> Tensor:
        vectors = self.projection(batch.embed(torch.cat([batch.images, batch.augment_again()])))[None]
        labels = batch.labels.repeat(2)
        is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        logits = (cosines(vectors, vectors)[0] / self.temperature).masked_fill(is_self, -torch.inf)
        is_positive = (labels[:, None] == labels) & ~is_self
        return -(logits.log_softmax(dim=1).where(is_positive, 0).sum(dim=1) / is_positive.sum(dim=1)).mean()


OBJECTIVE = SupervisedContrastive
