"""Turns episodes of image indices into the `EpisodeBatch` that a method takes."""

import math
from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from auxbench.episodes.sampler import Episodes
from auxbench.episodes.shuffling import shuffle_episodes
from auxbench.episodes.variable_sampler import VariableEpisodes
from auxbench.model.features.inputs import InputContext, InputProvider
from auxbench.model.features.store import FeatureSource
from auxbench.model.method_spec import list_input_names
from auxbench.model.methods import EpisodeBatch, Method
from auxbench.model.nn.distributed import get_distributed_context
from auxbench.numerics.rng import Integers
from auxbench.runtime.registry import INPUTS

VALUES_PER_BATCH = {"cpu": 1 << 21, "cuda": 1 << 26}
_BATCH_FIELDS = {field.name for field in fields(EpisodeBatch)}


class EpisodeLoader:
    """Lists the images that the method of `context` needs for `episodes`, and loads their features in batches.

    Batches have their queries and unlabelled images in shuffled order. A batch of `VariableEpisodes` has one episode.
    """

    def __init__(
        self, context: InputContext, episodes: Episodes, providers: dict[str, InputProvider] | None = None
    ) -> None:
        self.episodes, self._context = episodes, context
        names = context.method.input_names
        self._providers = providers or {name: self._create_provider(name) for name in names}

    @property
    def batch_labels(self) -> Integers:
        """The labels of the queries in the order of the batches: [episode, query]."""
        return self._shuffled[0].labels

    @property
    def query_order(self) -> Integers:
        """The position in `episodes` of each query of the batches: [episode, query]."""
        return self._shuffled[1]

    @cached_property
    def _shuffled(self) -> tuple[Episodes, Integers]:
        return shuffle_episodes(self.episodes)

    def with_episodes(self, episodes: Episodes) -> Self:
        """Returns a loader with the same inputs for `episodes`: these episodes with fewer ways, shots or queries."""
        return type(self)(self._context, episodes, self._providers)

    def list_indices(self) -> Integers:
        """Returns the sorted indices of all images whose features the batches are built from."""
        input_indices = [provider.list_indices() for provider in self._providers.values()]
        return np.unique(np.concatenate([self.episodes.list_image_indices(with_pool=False), *input_indices]))

    def compute_input_fingerprints(self) -> dict[str, str]:
        """Returns, by input name, the fingerprint of each input that has one."""
        fingerprints = {name: provider.compute_fingerprint() for name, provider in self._providers.items()}
        return {name: fingerprint for name, fingerprint in fingerprints.items() if fingerprint}

    def iterate_batches(self, method: Method, features: FeatureSource) -> Iterator[EpisodeBatch]:
        """Yields this rank's batches for `method` from `features`, sized to bound memory use."""
        providers = self._select_providers(method)
        map_count = self.episodes[:1].list_image_indices(with_pool=False).size
        map_count += sum(provider.maps_per_episode for provider in providers)
        values_per_episode = map_count * math.prod(_select_source(method, features).map_shape)
        batch_size = max(1, VALUES_PER_BATCH[features.device.torch.type] // values_per_episode)
        batch_size = min([batch_size, *filter(None, (provider.max_batch_size for provider in providers))])
        if isinstance(self.episodes, VariableEpisodes):
            batch_size = 1
        for start in get_distributed_context().select_local(range(0, len(self.episodes), batch_size)):
            yield self.load_batch(method, features, slice(start, start + batch_size))

    def load_batch(self, method: Method, features: FeatureSource, batch_range: slice = slice(None)) -> EpisodeBatch:
        """Returns the episodes in `batch_range` as one batch for `method`, built from `features`."""
        episodes, source, device = self._shuffled[0][batch_range], _select_source(method, features), features.device
        support_mask = None
        if isinstance(episodes, VariableEpisodes):
            episodes, is_support = episodes.unpad_episode(0)
            support_mask = device.to_device(torch.from_numpy(is_support))
        support, queries = source.get_maps(episodes.support), source.get_maps(episodes.queries)
        unlabelled = source.get_maps(episodes.unlabelled) if episodes.unlabelled.size else None
        values: dict[str, Any] = {
            "support": support if support_mask is None else support * support_mask[..., None, None, None],
            "support_mask": support_mask,
            "queries": queries,
            "pseudo": queries.new_zeros(*episodes.classes.shape, 0, *queries.shape[2:]),
            "present": queries.new_zeros(*episodes.classes.shape, 0, dtype=torch.bool),
            "unlabelled": queries if episodes.transductive else unlabelled,
            "has_distractors": episodes.has_distractors,
            "is_session": episodes.is_session,
            "base": device.to_device(torch.from_numpy(episodes.base)) if episodes.base.size else None,
        }
        for provider in self._select_providers(method):
            values |= provider.load(source, episodes, batch_range)
        extra_inputs = {name: values.pop(name) for name in values.keys() - _BATCH_FIELDS}
        return EpisodeBatch(**values, extra_inputs=extra_inputs)

    def _select_providers(self, method: Method) -> list[InputProvider]:
        """`method` may be a baseline or an ablation, whose inputs differ from those of the context's method."""
        names = filter(method.needs_input, list_input_names(type(method)))
        return [self._providers.get(name) or self._create_provider(name) for name in names]

    def _create_provider(self, name: str) -> InputProvider:
        provider: InputProvider = INPUTS.load(name)(self._context, self.episodes)
        return provider


def _select_source(method: Method, features: FeatureSource) -> FeatureSource:
    return features if method.uses_positions else features.pooled_source
