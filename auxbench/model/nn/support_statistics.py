"""Batch norm with the statistics of a support set, for any network, including under `torch.func` transforms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def embed_with_support_statistics(
    backbone: nn.Module, parameters: Mapping[str, Tensor], support: Tensor, queries: Tensor | None = None
) -> Tensor:
    """Returns the feature maps of `queries`, or else of `support`, from `backbone` with `parameters`.

    Both are [image, RGB, height, width]. Every batch norm uses the mean and variance of `support`, so a query's map
    does not depend on the other queries. The running statistics are neither read nor updated.
    """
    # Batch norm increments its counter in place unless it is None, and `torch.func` forbids mutation.
    state: dict[str, Any] = {name: None for name, _ in backbone.named_buffers() if name.endswith("num_batches_tracked")}
    with _SupportStatistics() as mode:
        feature_maps: Tensor = functional_call(backbone, state | dict(parameters), (support,))
        if queries is not None:
            mode.is_recording = False
            feature_maps = functional_call(backbone, state | dict(parameters), (queries,))
    return feature_maps


class _SupportStatistics(TorchFunctionMode):
    """Records the statistics of each batch norm's input in one forward pass, and reuses them in the next."""

    def __init__(self) -> None:
        super().__init__()
        self.is_recording = True
        self._affines: list[tuple[Tensor, Tensor]] = []

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is not functional.batch_norm:
            return func(*args, **kwargs or {})
        return self._normalize_maps(args[0], **kwargs or {})

    def _normalize_maps(
        self, maps: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, **_: object
    ) -> Tensor:
        if not self.is_recording:
            scale, shift = self._affines.pop(0)
            # With unit statistics, batch norm applies `scale` and `shift` in one pass, also backward. It must be the
            # native one, because cuDNN's checks the memory format, which `vmap` forbids.
            mean, variance = scale.new_zeros(scale.shape), scale.new_full(scale.shape, 1 - eps)
            return torch.native_batch_norm(maps, scale, shift, mean, variance, False, 0.0, eps)[0]
        # The second derivative of `batch_norm` is slower than that of these operations.
        dimensions, shape = (0, *range(2, maps.ndim)), (-1, *[1] * (maps.ndim - 2))
        mean = maps.float().mean(dim=dimensions)
        centered = maps - mean.view(shape)
        scale = (1 if weight is None else weight) * ((centered * centered).mean(dim=dimensions) + eps).rsqrt()
        bias = torch.zeros_like(mean) if bias is None else bias
        self._affines.append((scale, bias - mean * scale))
        return torch.addcmul(bias.view(shape), centered, scale.view(shape))
