"""FEAT: self-attention adapts the support means to each other, on a fine-tuned backbone (Ye et al. 2020)."""

from typing import ClassVar, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, Method, global_average_pool, make_balanced_labels
from auxbench.model.methods._clustering import compute_squared_distances
from auxbench.model.nn.device import run_in_float32

TEMPERATURE, ATTENTION_DROPOUT, OUTPUT_DROPOUT = 64, 0.1, 0.5


class Feat(Method):
    """Nearest-centroid classifier whose centroids pass through one single-head transformer layer."""

    defaults: ClassVar[dict[str, float]] = {"contrastive-weight": 0.1}
    uses_positions = False
    needs_training = True
    supports_variable_shots = True
    method_stages = ("end-to-end",)

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.attention = nn.MultiheadAttention(channels, 1, ATTENTION_DROPOUT, batch_first=True)
        nn.init.zeros_(self.attention.out_proj.weight)  # training starts from the layer-normalized support means
        self.dropout, self.norm = nn.Dropout(OUTPUT_DROPOUT), nn.LayerNorm(channels)

    def adapt_sets(self, vectors: Tensor) -> Tensor:
        """Transforms each set in `vectors`, [set, member, channel], by attention among its members."""
        attended, _ = self.attention(vectors, vectors, vectors, need_weights=False)
        adapted: Tensor = self.norm(vectors + self.dropout(attended))
        return adapted

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        centroids = self.adapt_sets(batch.average_support(global_average_pool(batch.support)))
        return -compute_squared_distances(global_average_pool(batch.queries), centroids) / TEMPERATURE

    @override
    @run_in_float32
    def compute_loss(self, batch: EpisodeBatch, logits: Tensor, labels: Tensor) -> Tensor:
        """Adds the contrastive loss: each image should be nearest to the mean of its class's adapted images."""
        support = global_average_pool(batch.support)
        episode_count, ways, _, channels = support.shape
        queries = global_average_pool(batch.queries).take_along_dim(labels.argsort(stable=True)[..., None], dim=1)
        classes = torch.cat([support, queries.view(episode_count, ways, -1, channels)], dim=2)
        centroids = self.adapt_sets(classes.flatten(0, 1)).mean(dim=1).view(episode_count, ways, channels)
        class_logits = -compute_squared_distances(classes.flatten(1, 2), centroids) / TEMPERATURE
        class_labels = make_balanced_labels(class_logits)
        contrastive_loss = functional.cross_entropy(class_logits.flatten(0, 1), class_labels.flatten())
        return super().compute_loss(batch, logits, labels) + self.options["contrastive-weight"] * contrastive_loss


METHOD = Feat
