"""MAML: the whole network takes a few gradient steps on the support set, and is trained for that (Finn et al. 2017)."""

from functools import partial
from typing import ClassVar, override

import torch
from torch import Tensor, nn
from torch.func import grad, vmap
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, Method
from auxbench.model.methods._pixels import EpisodePixels
from auxbench.model.nn.device import run_in_float32
from auxbench.model.nn.support_statistics import embed_with_support_statistics

type Parameters = dict[str, Tensor]


@run_in_float32
def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


class Maml(Method):
    """Second-order MAML, with the episodes of a batch adapted in parallel.

    The linear head starts at zero (Kao et al. 2022), so any number of ways works and their order does not matter.
    Batch norm takes its statistics from the support set, so a prediction does not depend on the other queries.

    Attributes:
        is_second_order: Whether training differentiates through the gradients of the inner steps.
    """

    defaults: ClassVar[dict[str, float]] = {"inner-steps": 5, "inner-rate": 0.03}
    needs_training = True
    supports_variable_shots = True
    inputs = ("pixels",)
    backbone_stages = ()
    method_stages = ("end-to-end",)
    is_second_order: ClassVar[bool] = True

    @override
    def forward(self, batch: EpisodeBatch) -> Tensor:
        pixels: EpisodePixels = batch.extra_inputs["pixels"]
        support, targets = batch.flatten_support(pixels.support)
        classify = partial(self.classify_episode, pixels.backbone, targets)
        if support.is_cpu:  # there, the grouped convolutions of `vmap` are slower than a loop
            return torch.stack(list(map(classify, support, pixels.queries, strict=True)))
        logits: Tensor = vmap(classify, randomness="different")(support, pixels.queries)
        return logits

    def classify_episode(self, backbone: nn.Module, targets: Tensor, support: Tensor, queries: Tensor) -> Tensor:
        """Adapts `backbone` to `support` and its one-hot `targets`, and returns logits, [query, way], for `queries`."""

        def embed_images(parameters: Parameters, queries: Tensor | None = None) -> Tensor:
            feature_maps = embed_with_support_statistics(backbone, parameters, support, queries)
            return functional.pad(
                feature_maps.flatten(1).float(), (0, 1), value=1
            )  # the head's last column is its bias

        def compute_support_loss(parameters: Parameters, head: Tensor) -> Tensor:
            return functional.cross_entropy(_multiply_matrices(embed_images(parameters), head.T), targets)

        parameters: Parameters = dict(backbone.named_parameters())
        rate, has_graph = self.options["inner-rate"], torch.is_grad_enabled() and self.is_second_order
        with torch.set_grad_enabled(has_graph):  # a zero head passes no gradient back, so step 1 has a closed form
            head = _multiply_matrices(rate * (targets - 1 / targets.shape[1]).T, embed_images(parameters)) / len(
                targets
            )
        for _ in range(1, int(self.options["inner-steps"])):
            with torch.set_grad_enabled(has_graph):
                gradients, head_gradient = grad(compute_support_loss, (0, 1))(parameters, head)
            parameters = {name: value.sub(gradients[name], alpha=rate) for name, value in parameters.items()}
            head = head.sub(head_gradient, alpha=rate)
        return _multiply_matrices(embed_images(parameters, queries), head.T)


METHOD = Maml
