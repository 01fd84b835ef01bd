"""`lda` and `ridge`, weighted by their leave-one-out scores on the support: the head of `fit` (ours)."""

from typing import override

import torch
from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, pool_and_normalize
from auxbench.model.methods._blending import BlendData, fit_blend
from auxbench.model.nn.device import run_in_float32


class Blend(Method):
    """Weighted sum of closed-form classifiers, fitted on each episode's support."""

    run_by_default = False
    uses_positions = False
    supports_variable_shots = True

    @override
    @run_in_float32
    def forward(self, batch: EpisodeBatch) -> Tensor:
        support, targets = batch.flatten_support(pool_and_normalize(batch.support))
        logits = []
        for index, queries in enumerate(pool_and_normalize(batch.queries)):
            text = batch.text[index] if self.needs_text_tower and batch.text is not None else None
            data = BlendData(support[index], targets, [support.shape[-1]], text)
            logits.append(fit_blend(data).classifier.compute_scores(queries))
        return torch.stack(logits)


METHOD = Blend
