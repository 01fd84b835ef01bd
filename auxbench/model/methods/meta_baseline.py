"""Meta-Baseline: a pre-trained backbone is fine-tuned on episodes for the cosine classifier (Chen et al. 2021)."""

from typing import override

import torch
from torch import Tensor, nn

from auxbench.model.methods import EpisodeBatch, Method, cosines, global_average_pool


class MetaBaseline(Method):
    """Cosine classifier on pooled feature maps, with a learned inverse temperature."""

    uses_positions = False
    needs_training = True
    supports_variable_shots = True
    method_stages = ("end-to-end",)

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.inverse_temperature = nn.Parameter(torch.tensor(10.0))

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        centroids = batch.average_support(global_average_pool(batch.support))
        return self.inverse_temperature * cosines(global_average_pool(batch.queries), centroids)


METHOD = MetaBaseline
