"""Loads batches of images from the shards onto the device."""

import math
import os
import signal
import threading
from collections.abc import Iterable, Iterator

import loky
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from auxbench.errors import AuxbenchError
from auxbench.model.nn.device import Device
from auxbench.numerics.rng import Integers
from auxbench.runtime.parallel import block_signals
from auxbench.shards.read import ClassShard, Shards

MAX_LOADER_WORKERS = 12
MAX_GPU_CACHE_FRACTION = 0.25  # of the free GPU memory
CACHE_FILL_BATCH_SIZE = 1024

type ImageBatch = tuple[Integers, torch.Tensor]  # image indices, and their pixels: [image, height, width, RGB]


class _ShardDataset(Dataset[ImageBatch | AuxbenchError]):
    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        _ = shards.locations  # cached before the workers fork

    def __getitem__(self, image_indices: Integers) -> ImageBatch | AuxbenchError:
        try:
            return image_indices, torch.from_numpy(self.shards.read_images(image_indices))
        except AuxbenchError as error:  # DataLoader would wrap the message of a worker's exception in a traceback
            return error


def _collate_unchanged(batch: object) -> object:
    return batch


def get_loader_worker_count(device: Device) -> int:
    """Returns the number of processes that decode images for `device`. On a CPU, the network needs every core."""
    return min(loky.cpu_count() - 1, MAX_LOADER_WORKERS) if device.is_cuda else 0


def _initialize_worker(worker_index: int) -> None:
    threading.Thread(target=_exit_on_sigterm_from_parent, args=(os.getppid(),), daemon=True).start()


def _exit_on_sigterm_from_parent(parent_pid: int) -> None:
    """Discards SIGTERM from other senders. Ignoring it entirely would hang the parent, which sends it at exit."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent_pid:
        pass
    os._exit(0)


def stream_batches(shards: Shards, index_batches: Iterable[Integers], device: Device) -> Iterator[ImageBatch]:
    """Yields each of `index_batches` with its pixels, decoded from `shards` and copied to `device`."""
    worker_count = get_loader_worker_count(device)
    loader = DataLoader(
        _ShardDataset(shards),
        batch_size=None,
        sampler=index_batches,
        collate_fn=_collate_unchanged,
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,  # the default start method reruns a caller's script
        worker_init_fn=_initialize_worker,
        pin_memory=device.is_cuda,
        generator=torch.Generator(),  # otherwise starting the loader advances the global generator
    )
    # SLURM and Ctrl-C signal every process, but training needs the workers until it has finished its step and saved.
    with block_signals(signal.SIGINT, signal.SIGTERM):
        batches = iter(loader)
    for batch in batches:
        if isinstance(batch, AuxbenchError):
            raise batch
        yield batch[0], device.to_device(batch[1])


def iterate_cached_batches(
    shards: Shards, classes: list[ClassShard], index_batches: Iterable[Integers], device: Device
) -> Iterator[ImageBatch]:
    """Like `stream_batches`, for `index_batches` sampled repeatedly from `classes`, which a GPU caches if they fit.

    Raises:
        AuxbenchError: A batch has an image that is not in `classes`.
    """
    cached_indices = np.sort(np.concatenate([shard.list_image_indices() for shard in classes]))
    index_batches = _check_membership(index_batches, cached_indices, shards.image_count)
    shape = (len(cached_indices), shards.image_size, shards.image_size, 3)
    if not device.is_cuda or math.prod(shape) > MAX_GPU_CACHE_FRACTION * torch.cuda.mem_get_info(device.torch)[0]:
        yield from stream_batches(shards, index_batches, device)
        return
    cached_pixels = torch.empty(shape, dtype=torch.uint8, device=device.torch)
    decoded_batches = stream_batches(shards, split_into_batches(cached_indices, CACHE_FILL_BATCH_SIZE), device)
    for destination, (_, pixels) in zip(cached_pixels.split(CACHE_FILL_BATCH_SIZE), decoded_batches, strict=True):
        destination.copy_(pixels)
    for image_indices in index_batches:
        slots = device.to_device(torch.from_numpy(np.searchsorted(cached_indices, image_indices)))
        yield image_indices, cached_pixels.index_select(0, slots)


def _check_membership(index_batches: Iterable[Integers], allowed: Integers, image_count: int) -> Iterator[Integers]:
    is_allowed = np.zeros(image_count, dtype=bool)
    is_allowed[allowed] = True
    for image_indices in index_batches:
        if len(forbidden := image_indices[~is_allowed[image_indices]]):
            raise AuxbenchError(
                f"Training requested image {forbidden[0]}, which is not a training image. Remove the entry of the "
                "method's `inputs` that reads it."
            )
        yield image_indices


def split_into_batches(image_indices: Integers, batch_size: int) -> list[Integers]:
    """Splits `image_indices` into consecutive batches of `batch_size`. The last may be smaller."""
    return [image_indices[start : start + batch_size] for start in range(0, len(image_indices), batch_size)]
