"""The losses that train a backbone. Each public file of this package exports one `Objective` as `OBJECTIVE`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class ImageBatch:
    """The input of an objective."""

    images: Tensor  # [image, RGB, height, width]: augmented and normalized
    labels: Tensor  # [image]: from 0 to `class_count` - 1
    backbone: nn.Module  # maps images to feature maps, [image, channel, height, width]
    augment_again: Callable[[], Tensor]  # returns the same images under a new random augmentation
    label_smoothing: float

    def embed(self, images: Tensor) -> Tensor:
        """Returns the backbone's features of `images`, averaged over positions, [image, channel]."""
        feature_maps: Tensor = self.backbone(images)
        return feature_maps.mean(dim=(2, 3))

    def compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the mean cross-entropy of `logits`, [image, class], and `labels`, with the recipe's smoothing."""
        return functional.cross_entropy(logits.float(), labels, label_smoothing=self.label_smoothing)


class Objective(nn.Module):
    """Maps an `ImageBatch` to a scalar loss. Its parameters train with the backbone, and are then discarded.

    Args:
        channels: The number of channels of the backbone's features.
        class_count: The number of training classes, including those from the pool.

    Attributes:
        is_compilable: Whether a long run on a GPU may capture its step in a CUDA graph.
    """

    is_compilable: ClassVar[bool] = True

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
