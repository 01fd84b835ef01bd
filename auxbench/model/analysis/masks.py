"""Runs a trained `masking` module over episodes."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.sampler import EpisodeClassSet, Episodes
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.inputs import InputContext
from auxbench.model.methods import EpisodeBatch
from auxbench.model.methods.masking import Masking
from auxbench.model.nn.device import Device
from auxbench.model.runs.selection import select_checkpoints
from auxbench.model.runs.store import RunStore
from auxbench.shards.benchmark_data import BenchmarkData


class MaskRunner:
    """The `masking` checkpoint of `data` for `level` and `shots`. Raises `AuxbenchError` if it is missing or stale."""

    def __init__(self, data: BenchmarkData, level: int, shots: int) -> None:
        self._data, self._runs = data, RunStore(data.benchmark.workspace, data.benchmark.name)
        config = EvalConfig(method=("masking",), level=(level,), shots=(shots,))
        [self.selection] = select_checkpoints(data, self._runs, config)

    @torch.no_grad()
    def iterate_masks(
        self, class_set: EpisodeClassSet, episodes: Episodes, device: Device
    ) -> Iterator[tuple[Masking, EpisodeBatch, Tensor]]:
        """Yields the module, each batch of `episodes` of `class_set` on `device`, and its masks.

        A batch's queries are in the order of `episodes`.
        """
        selection = self.selection
        loader = EpisodeLoader(InputContext(self._data, class_set, selection.level, selection.method), episodes)
        backbone, shards = selection.model.backbone, self._data.shards
        with self._runs.open_features(backbone, shards, loader.list_indices(), device) as features:
            method = selection.load_method(features.channels, device)
            assert isinstance(method, Masking)
            start = 0
            for shuffled_batch in loader.iterate_batches(method, features):
                stop = start + len(shuffled_batch.queries)
                batch, start = replace(shuffled_batch, queries=features.get_maps(episodes.queries[start:stop])), stop
                with device.autocast():
                    masks = method.compute_masks(batch)
                yield method, batch, masks
