"""`meta-inc` decides between base and novel classes, and `prior` decides among the novel classes (ours)."""

import copy
from dataclasses import replace
from typing import Any, override

import torch
from torch import Tensor

from auxbench.model.methods import EpisodeBatch, FitData, Method, ValidationFittedMethod, global_average_pool
from auxbench.model.methods.meta_inc import MetaInc
from auxbench.model.methods.prior import Prior


class IncPrior(MetaInc, ValidationFittedMethod):
    """`MetaInc` with a `Prior` that is fitted on the same backbone."""

    method_stages = ValidationFittedMethod.method_stages
    supports_variable_shots = True

    def __init__(self, channels: int, base_class_count: int = 0) -> None:
        super().__init__(channels, base_class_count)
        self.prior = Prior(channels)

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        joint_logits, ways = super().forward(batch), batch.support.shape[1]
        support, queries = (global_average_pool(maps)[..., None, None] for maps in (batch.support, batch.queries))
        novel_logits = self.prior(replace(batch, support=support, queries=queries))
        # The largest novel logit stays that of `meta-inc`, so the choice between base and novel does not change.
        novel_logits = novel_logits - novel_logits.amax(dim=-1, keepdim=True)
        novel_logits = novel_logits + joint_logits[..., :ways].amax(dim=-1, keepdim=True)
        return torch.cat([novel_logits, joint_logits[..., ways:]], dim=-1)

    @override
    def fit(self, data: FitData) -> list[dict[str, Any]]:
        return self.prior.fit(data)

    @override
    def build_ablations(self) -> dict[str, Method]:
        ablations = {component: copy.deepcopy(self) for component in self.prior.build_ablations()}
        for component_count, ablation in enumerate(ablations.values(), 1):
            ablation.prior.max_component_count = component_count
        return dict(ablations)


METHOD = IncPrior
