"""Matching Networks: a query attends to each support image by cosine similarity (Vinyals et al. 2016)."""

from typing import override

import torch
from torch import Tensor, nn

from auxbench.model.methods import EpisodeBatch, Method, cosines


class MatchingNet(Method):
    """Attention classifier with a learned inverse temperature, and without the optional full context embeddings."""

    needs_training = True
    supports_variable_shots = True
    backbone_stages = ()
    method_stages = ("end-to-end",)

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.inverse_temperature = nn.Parameter(torch.tensor(10.0))

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        """Returns logits whose softmax is the attention summed over the support images of each way."""
        attention_logits = self.inverse_temperature * cosines(batch.queries, batch.support.flatten(1, 2))
        padding_logits = batch.get_support_weights().log()[:, None]  # minus infinity for padding, and otherwise 0
        return torch.logsumexp(attention_logits.unflatten(-1, batch.support.shape[1:3]) + padding_logits, dim=-1)


METHOD = MatchingNet
