"""One cosine classifier over the support centroids and the learned base class weights (Zhao et al. 2021)."""

import math
from typing import ClassVar, override

import torch
from torch import Tensor, nn

from auxbench.config.common import DEFAULT_WAYS
from auxbench.model.methods import EpisodeBatch, Method, cosines, global_average_pool


class MetaInc(Method):
    """Meta-Inc-Baseline, for `base_class_count` base classes. It has its own backbone, trained with its weights.

    Attributes:
        meta_trains_with_unlabelled: Whether its meta-training episodes have an unlabelled set.
        meta_training_options: Overrides of `defaults` for the training steps of meta-training.
        meta_validation_options: Overrides of `defaults` for its validation.
    """

    settings = (*Method.settings, "incremental", "incremental-transductive", "incremental-semi", "sessions")
    defaults: ClassVar[dict[str, float]] = {"even-classes": 1}
    uses_positions = False
    needs_training = True
    supports_variable_shots = True
    backbone_stages = ("meta-training",)
    method_stages: ClassVar[tuple[str, ...]] = ()
    always_trained_shots: ClassVar[tuple[int, ...]] = ()
    has_base_classifier = True
    meta_trains_with_unlabelled: ClassVar[bool] = False
    meta_training_options: ClassVar[dict[str, float]] = {}
    meta_validation_options: ClassVar[dict[str, float]] = {}

    def __init__(self, channels: int, base_class_count: int = 0) -> None:
        super().__init__(channels)
        self.base = nn.Parameter(torch.randn(base_class_count, channels) / channels**0.5)
        self.scale = nn.Parameter(torch.tensor(10.0))

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        centroids = batch.average_support(global_average_pool(batch.support))
        logits = self.compute_logits(global_average_pool(batch.queries), centroids, batch.base)
        if batch.is_session and self.options["even-classes"]:
            # Logit adjustment: in meta-training, DEFAULT_WAYS classes had half of the queries.
            logits[..., : batch.support.shape[1]] -= math.log((len(self.base) - DEFAULT_WAYS) / DEFAULT_WAYS)
        return logits

    def compute_logits(self, queries: Tensor, centroids: Tensor, base_mask: Tensor | None) -> Tensor:
        """Returns the logits of `queries` for `centroids`, then for the base classes if there is a `base_mask`."""
        novel_logits = self.scale * cosines(queries, centroids)
        if base_mask is None:
            return novel_logits
        base_logits = self.compute_base_logits(queries).masked_fill(~base_mask[:, None], -torch.inf)
        return torch.cat([novel_logits, base_logits], dim=-1)

    def compute_base_logits(self, queries: Tensor) -> Tensor:
        """Maps `queries`, [..., channel], to logits, [..., base class]."""
        return self.scale * cosines(queries.flatten(end_dim=-2)[None], self.base[None]).view(*queries.shape[:-1], -1)

    @override
    def baseline(self) -> Method:
        baseline = MetaInc(self.base.shape[1])
        baseline.base, baseline.scale = self.base, self.scale
        baseline.options |= self.options
        return baseline


METHOD = MetaInc
