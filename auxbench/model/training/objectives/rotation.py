"""Cross-entropy plus the prediction of each image's rotation (Gidaris et al. 2019)."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.training.objectives import ImageBatch
from auxbench.model.training.objectives.cross_entropy import CrossEntropy

ROTATION_COUNT = 4


class Rotation(CrossEntropy):
    """Classifies all four quarter turns of each image, by class and by rotation, so a step costs four times as much."""

    rotation_weight = 1.0

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__(channels, class_count)
        self.rotation_head = nn.Linear(channels, ROTATION_COUNT)

    @override
    def forward(self, batch: ImageBatch) -> Tensor:
        images = torch.cat([batch.images.rot90(turns, dims=(2, 3)) for turns in range(ROTATION_COUNT)])
        rotations = torch.arange(len(images), device=images.device) // len(batch.images)
        vectors = batch.embed(images.contiguous(memory_format=torch.channels_last))
        class_loss = batch.compute_cross_entropy(self.head(vectors), batch.labels.repeat(ROTATION_COUNT))
        rotation_loss = functional.cross_entropy(self.rotation_head(vectors).float(), rotations)
        return class_loss + self.rotation_weight * rotation_loss


OBJECTIVE = Rotation
