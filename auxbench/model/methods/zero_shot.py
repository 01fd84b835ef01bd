"""Cosine similarity to the text embeddings of the class names, on a CLIP or SigLIP backbone (Radford et al. 2021)."""

from typing import override

from torch import Tensor

from auxbench.model.methods import EpisodeBatch, Method, cosines, global_average_pool


class ZeroShot(Method):
    """Classifies from class names alone. It ignores any support images."""

    run_by_default = False
    uses_positions = False
    supports_zero_shots = True
    supports_variable_shots = True
    needs_text_tower = True
    inputs = ("text",)

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        assert batch.text is not None
        return cosines(global_average_pool(batch.queries), batch.text)


METHOD = ZeroShot
