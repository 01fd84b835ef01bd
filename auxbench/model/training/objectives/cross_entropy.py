"""The cross-entropy of a linear classifier."""

from typing import override

from torch import Tensor, nn

from auxbench.model.training.objectives import ImageBatch, Objective


class CrossEntropy(Objective):
    """Classifies the pooled features with the linear layer `head`."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__(channels, class_count)
        self.head = nn.Linear(channels, class_count)

    @override
    def forward(self, batch: ImageBatch) -> Tensor:
        return batch.compute_cross_entropy(self.head(batch.embed(batch.images)), batch.labels)


OBJECTIVE = CrossEntropy
