"""The reference training loop, on webdataset, Pillow and torchvision, and a timer for any loop's optimizer steps."""

import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import loky
import torch
import webdataset
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from auxbench.config.training import TrainConfig
from auxbench.model.features.loading import MAX_LOADER_WORKERS
from auxbench.model.runs.training_data.backbone_images import BackboneImages
from auxbench.runtime.registry import BACKBONES
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace

BATCH_SIZE = 64


class StepTimer:
    """Times `step_count` optimizer steps, at least 10. The first tenth of them is the warm-up."""

    def __init__(self, step_count: int) -> None:
        self._warmup_count, self._step_count, self._completed_count = step_count // 10, step_count, 0
        self._timestamps: list[float] = []  # at the start, after the warm-up, and after the last step

    @contextmanager
    def record_steps(self):
        """Counts the steps of every optimizer inside the context."""
        self._timestamps.append(time.perf_counter())
        with register_optimizer_step_post_hook(self._count_step):
            yield

    @property
    def is_measuring(self) -> bool:
        """Whether the warm-up has ended and the last step has not."""
        return self._warmup_count <= self._completed_count < self._step_count

    @property
    def seconds_per_step(self) -> float:
        """The mean duration of the steps after the warm-up."""
        return (self._timestamps[2] - self._timestamps[1]) / (self._step_count - self._warmup_count)

    @property
    def startup_seconds(self) -> float:
        """The time until the end of the warm-up, less what its steps would take at `seconds_per_step`."""
        return self._timestamps[1] - self._timestamps[0] - self._warmup_count * self.seconds_per_step

    def _count_step(self, *_):
        self._completed_count += 1
        if self._completed_count in (self._warmup_count, self._step_count):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self._timestamps.append(time.perf_counter())


def open_backbone_images(workspace, dataset=None) -> BackboneImages:
    """Returns the images that `train` uses by default for the backbone of `dataset` in `workspace`."""
    return BackboneImages.from_config(BenchmarkData.open(Workspace(workspace), dataset), TrainConfig())


def create_plain_loader(images: BackboneImages, worker_count=0):
    """Returns an endless loader of augmented batches of `images`, with `worker_count` processes."""
    from torchvision import transforms

    image_size = images.shards.image_size
    labels_by_file = {shard.file: label for label, shard in enumerate(images.classes)}
    augment_image = transforms.Compose(
        [
            transforms.RandomCrop(image_size, padding=4 if image_size <= 32 else 8),
            transforms.ColorJitter(0.4, 0.4, 0.4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(0.5, 0.25),
        ]
    )
    shard_paths = [str(images.shards.location / file) for file in labels_by_file]
    samples = (
        webdataset.WebDataset(shard_paths, shardshuffle=False, resampled=True)
        .shuffle(2000)
        .decode("pil")
        .to_tuple("png;jpg", "__url__")
        .map_tuple(augment_image, lambda url: labels_by_file[Path(url).name])
    )
    return torch.utils.data.DataLoader(
        samples,
        BATCH_SIZE,
        num_workers=worker_count,
        pin_memory=worker_count > 0,
        multiprocessing_context="fork" if worker_count else None,
    )


def run_plain_loop(images: BackboneImages, step_count, device, is_optimized=False):
    """Trains ResNet-12 on `images` for `step_count` steps on `device`, "cpu" or "cuda".

    It runs eagerly in float32, or if `is_optimized`, with bfloat16 autocast, channels-last and `torch.compile`.
    """
    loader = create_plain_loader(images, min(loky.cpu_count() - 1, MAX_LOADER_WORKERS) if device == "cuda" else 0)
    backbone = BACKBONES.load("resnet12")(images.shards.image_size, 1.0)
    head = nn.Linear(backbone.channels, len(images.classes))
    # Both variants use torch's own convolutions: the CPU fast paths need channels-last without autocast.
    network = nn.Sequential(backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).to(device)
    memory_format = torch.channels_last if is_optimized else torch.preserve_format
    if is_optimized:
        network.to(memory_format=memory_format).compile()
    optimizer = torch.optim.SGD(network.parameters(), 0.05, 0.9, weight_decay=5e-4)
    torch.backends.cudnn.benchmark = True
    for inputs, labels in islice(loader, step_count):
        with torch.autocast(device, torch.bfloat16, enabled=is_optimized):
            logits = network(inputs.to(device, non_blocking=True, memory_format=memory_format))
            loss = nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
