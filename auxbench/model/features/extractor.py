"""Runs a trained backbone over images of the shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.features.cache import FeatureMaps
from auxbench.model.features.loading import split_into_batches, stream_batches
from auxbench.model.nn.backbones import Backbone
from auxbench.model.nn.device import Device, wrap_out_of_memory
from auxbench.model.nn.distributed import get_distributed_context, has_worker_ranks, run_on_all_ranks
from auxbench.model.nn.transforms import normalize_pixels
from auxbench.numerics.rng import Integers
from auxbench.shards.read import Shards

PIXELS_PER_BATCH = {"cpu": 1 << 17, "cuda": 1 << 21}
MIN_BATCH_SIZE = 8
EXTRACTION_MEMORY_HINT = (
    "Feature extraction needs less with a smaller --backbone or image size. On a GPU, end its other processes or use "
    "--device cpu."
)

type BatchCallback = Callable[[Integers, FeatureMaps], object]


class BackboneSource(Protocol):
    """A picklable reference to trained backbone weights."""

    @property
    def checksum(self) -> str:
        """Identifies the weights."""

    @property
    def image_size(self) -> int:
        """The input size that the backbone was built for."""

    def load(self, device: Device) -> Backbone:
        """Returns the backbone on `device`, in evaluation mode."""


@dataclass(frozen=True)
class ResizingSource:
    """The backbone of `source`, with its input images resized to `image_size`."""

    source: BackboneSource
    image_size: int

    @property
    def checksum(self) -> str:
        """Identifies the weights and the size."""
        return f"{self.source.checksum} {self.image_size}"

    def load(self, device: Device) -> Backbone:
        """Returns the backbone on `device`. A hook resizes, so that its class and its parameter names are unchanged."""
        backbone = self.source.load(device)
        backbone.register_forward_pre_hook(self._resize_input)
        return backbone

    def _resize_input(self, backbone: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return functional.interpolate(inputs[0], self.image_size, mode="bicubic", antialias=True)


def get_inference_batch_size(image_size: int, device: Device) -> int:
    """Returns how many images of side `image_size` to embed in one forward pass on `device`."""
    return max(MIN_BATCH_SIZE, PIXELS_PER_BATCH[device.torch.type] // image_size**2)


class FeatureExtractor:
    """Embeds images of `shards` on `device` with the backbone of `source`, as float16 [height, width, channel] maps."""

    def __init__(self, source: BackboneSource, shards: Shards, device: Device) -> None:
        self.source, self.shards, self.device = source, shards, device
        self.backbone = source.load(device)
        self.batch_size = get_inference_batch_size(max(shards.image_size, source.image_size), device)
        blank_image = torch.zeros(1, shards.image_size, shards.image_size, 3, dtype=torch.uint8)
        self.map_shape = tuple(self._run_backbone(device.to_device(blank_image)).shape[1:])

    def extract_features(self, image_indices: Integers, on_batch: BatchCallback) -> None:
        """Embeds `image_indices` on all ranks, and calls `on_batch` with each batch's indices and maps, in order."""
        index_batches = split_into_batches(image_indices, self.batch_size)
        if has_worker_ranks() and index_batches:
            run_on_all_ranks(_extract_on_rank, self.source, self.shards, self.device, index_batches, on_batch=on_batch)
        else:
            for batch in self.iterate_feature_batches(index_batches):
                on_batch(*batch)

    def iterate_feature_batches(self, index_batches: Sequence[Integers]) -> Iterator[tuple[Integers, FeatureMaps]]:
        """Yields each of `index_batches` with its feature maps, computed in this process."""
        if not index_batches:  # starting a loader is slow
            return
        for image_indices, pixels in stream_batches(self.shards, index_batches, self.device):
            # Rounding depends on the batch size, so short batches are padded to keep results independent of the cache.
            padding = pixels.new_zeros(self.batch_size - len(pixels), *pixels.shape[1:])
            yield image_indices, self._run_backbone(torch.cat([pixels, padding]))[: len(pixels)].cpu().numpy()

    def _run_backbone(self, pixels: Tensor) -> Tensor:
        with wrap_out_of_memory(EXTRACTION_MEMORY_HINT), torch.no_grad(), self.device.autocast():
            feature_maps: Tensor = self.backbone(normalize_pixels(pixels))
        return feature_maps.permute(0, 2, 3, 1).half().contiguous()


def _extract_on_rank(
    source: BackboneSource,
    shards: Shards,
    device: Device,
    index_batches: list[Integers],
    on_batch: BatchCallback | None = None,
) -> None:
    context = get_distributed_context()
    local_batches = FeatureExtractor(source, shards, device).iterate_feature_batches(
        context.select_local(index_batches)
    )
    # Every rank joins every gather, even after it has run out of batches.
    for local_batch, _ in zip_longest(local_batches, range(0, len(index_batches), context.world_size)):
        for batch in filter(None, context.gather_objects(local_batch)):
            if on_batch:
                on_batch(*batch)
