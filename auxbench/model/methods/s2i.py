"""`meta-inc` with unlabelled images, which refine the centroids and adapt the backbone (Zhao et al. 2021)."""

from typing import ClassVar, override

from torch import Tensor
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, global_average_pool
from auxbench.model.methods._adaptation import adapt_batch
from auxbench.model.methods._clustering import SinkhornAssignment, refine_centroids
from auxbench.model.methods.meta_inc import MetaInc
from auxbench.model.nn.device import run_in_float32


class S2I(MetaInc):
    """Semi-supervised incremental few-shot learning. Without unlabelled images it is `MetaInc`."""

    defaults: ClassVar = MetaInc.defaults | {
        "refinement-steps": 20,
        "refinement-rate": 0.2,
        "sinkhorn": 1,
        "sharpness": 10,
        "adaptation-steps": 20,
        "adaptation-rate": 0.0001,
        "support-weight": 1,
        "contrast-weight": 1,
        "distillation-weight": 10,
    }
    inputs = ("images",)
    supports_variable_shots = True
    meta_trains_with_unlabelled = True
    meta_validation_options: ClassVar = {"adaptation-steps": 0}
    meta_training_options: ClassVar = meta_validation_options | {"refinement-steps": 1, "refinement-rate": 1}

    @override
    def needs_input(self, name: str) -> bool:
        return name != "images" or self.options["adaptation-steps"] >= 1

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        if batch.unlabelled is None:
            return super().forward(batch)
        if self.needs_input("images"):
            batch = adapt_batch(batch, self.base, self.scale, self.options)
        return self._compute_refined_logits(batch)

    @run_in_float32
    def _compute_refined_logits(self, batch: EpisodeBatch) -> Tensor:
        assert batch.unlabelled is not None
        support, queries, unlabelled = map(global_average_pool, (batch.support, batch.queries, batch.unlabelled))
        step_count, step_size = self.options["refinement-steps"], self.options["refinement-rate"]
        if self.options["sinkhorn"] and not batch.has_distractors:
            support, unlabelled = (functional.normalize(vectors, dim=-1) for vectors in (support, unlabelled))
            sinkhorn = SinkhornAssignment(unlabelled, self.options["sharpness"])
            centroids = refine_centroids(support, unlabelled, sinkhorn, step_count, step_size, batch.support_mask)
            return sinkhorn(centroids).log() if batch.is_transductive else self.compute_logits(queries, centroids, None)

        def assign_to_ways(centroids: Tensor) -> Tensor:
            # The softmax includes the base classes, so that their images do not move the novel centroids.
            return self.compute_logits(unlabelled, centroids, batch.base).softmax(dim=-1)[..., : support.shape[1]]

        centroids = refine_centroids(support, unlabelled, assign_to_ways, step_count, step_size, batch.support_mask)
        return self.compute_logits(queries, centroids, batch.base)


METHOD = S2I
