"""Runs a method over episodes and records its predictions. Both evaluation and validation use it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from auxbench.episodes.sampler import NO_INDEX
from auxbench.errors import AuxbenchError
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.store import FeatureSource
from auxbench.model.methods import EpisodeBatch, Method
from auxbench.model.nn.distributed import get_distributed_context
from auxbench.numerics.rng import Integers
from auxbench.runtime.plugins import wrap_plugin_errors

type Accuracies = NDArray[np.float64]


@dataclass(frozen=True)
class Predictions:
    """The outcome for each query. Every array is [episode, query]. Padding has the label `NO_INDEX`."""

    predicted_labels: Integers
    is_correct: NDArray[np.bool_]
    is_correct_in_group: NDArray[np.bool_]  # when only the novel classes, or only the base classes, compete
    is_novel: NDArray[np.bool_]

    @property
    def accuracies(self) -> Accuracies:
        """The accuracy of each episode, in percent."""
        return np.asarray(100 * self.is_correct.mean(axis=1))

    def restore_order(self, query_order: Integers) -> Predictions:
        """Undoes a shuffle: moves each query to its position in `query_order`, [episode, query]."""
        destinations = (query_order + query_order.shape[1] * np.arange(len(query_order))[:, None]).ravel()
        restored = [np.empty(array.shape, array.dtype) for array in vars(self).values()]
        for target, array in zip(restored, vars(self).values(), strict=True):
            target.ravel()[destinations] = array.ravel()
        return Predictions(*restored)


def compute_logits(method: Method, batch: EpisodeBatch) -> Tensor:
    """Returns the logits of `method` for `batch`. Raises `AuxbenchError` if they have the wrong shape."""
    class_count = batch.support.shape[1] + (0 if batch.base is None else batch.base.shape[1])
    expected_shape = (*batch.queries.shape[:2], class_count)
    with wrap_plugin_errors(type(method)):
        logits = method(batch)
    if not isinstance(logits, Tensor) or logits.shape != expected_shape:
        actual = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise AuxbenchError(
            f"{type(method).__name__} must return logits of shape [episode, query, way], here "
            f"{list(expected_shape)}, not {actual}."
        )
    return logits


def predict_episodes(
    method: Method, loader: EpisodeLoader, features: FeatureSource, on_progress: Callable[[int], object] | None = None
) -> Predictions:
    """Classifies every query of the episodes of `loader`. Ranks divide the batches, and each gets the full result.

    Args:
        method: The method, which is put in evaluation mode.
        loader: The episodes.
        features: The features of the images that `loader` lists.
        on_progress: Called after each batch with the number of episodes that it completed.

    Raises:
        AuxbenchError: A logit is NaN, which `argmax` would otherwise turn into a prediction.
    """
    context, ways = get_distributed_context(), loader.episodes.classes.shape[1]
    local_labels, nan_flags = [], []
    method.eval()
    for batch in loader.iterate_batches(method, features):
        with torch.no_grad(), features.device.autocast():
            logits = compute_logits(method, batch)
        local_labels.append(_predict_labels(logits, batch.support.shape[1]).flatten(1))
        nan_flags.append(logits.isnan().any())
        if on_progress:
            on_progress(len(logits) * context.world_size)
    rank_results = context.gather_objects(([labels.cpu().numpy() for labels in local_labels], any(nan_flags)))
    if any(has_nan for _, has_nan in rank_results):
        hint = "Try other --option values." if method.options else "Check for a division by zero on an empty pool."
        raise AuxbenchError(f"{type(method).__name__} returned NaN logits. {hint}")
    rounds = zip_longest(*(labels for labels, _ in rank_results))  # the ranks took the batches in rotation
    is_query = loader.batch_labels != NO_INDEX
    predicted = np.full((3, *is_query.shape), NO_INDEX)
    predicted[:, is_query] = np.hstack([labels for batches in rounds for labels in batches if labels is not None])
    is_correct, is_correct_novel, is_correct_base = (predicted == loader.batch_labels) & is_query
    predictions = Predictions(predicted[0], is_correct, is_correct_novel | is_correct_base, loader.batch_labels < ways)
    return predictions.restore_order(loader.query_order)


def _predict_labels(logits: Tensor, ways: int) -> Tensor:
    """Returns [3, episode, query]: the best of all classes, of the novel classes, and of the base classes."""
    labels = logits.argmax(dim=-1)
    if logits.shape[-1] == ways:
        return labels.expand(3, -1, -1)
    return torch.stack([labels, logits[..., :ways].argmax(dim=-1), ways + logits[..., ways:].argmax(dim=-1)])
