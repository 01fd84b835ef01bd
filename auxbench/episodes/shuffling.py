"""Shuffles the queries and unlabelled images of episodes. Samplers list them by class, which would leak the labels."""

from dataclasses import replace

import numpy as np

from auxbench.episodes.sampler import Episodes
from auxbench.numerics.rng import Integers, Keys, derive_keys, make_key

_QUERY_STREAM, _UNLABELLED_STREAM = range(2)


def shuffle_episodes(episodes: Episodes, first_number: int = 0) -> tuple[Episodes, Integers]:
    """Permutes the queries, with their labels, and the unlabelled images of each of `episodes`.

    An episode's permutations depend only on its classes and its number, counted from `first_number`.

    Returns:
        The shuffled episodes, and each shuffled query's original position: [episode, query].
    """
    keys = derive_keys(make_key("image order"), first_number + np.arange(len(episodes)))
    for class_indices in episodes.classes.T:
        keys = derive_keys(keys, class_indices)
    query_order = _sample_permutations(derive_keys(keys, _QUERY_STREAM), episodes.queries.shape[1])
    unlabelled_order = _sample_permutations(derive_keys(keys, _UNLABELLED_STREAM), episodes.unlabelled.shape[1])
    shuffled = replace(
        episodes,
        queries=np.take_along_axis(episodes.queries, query_order, axis=1),
        labels=np.take_along_axis(episodes.labels, query_order, axis=1),
        unlabelled=np.take_along_axis(episodes.unlabelled, unlabelled_order, axis=1),
    )
    return shuffled, query_order


def _sample_permutations(keys: Keys, size: int) -> Integers:
    return np.argsort(derive_keys(keys[:, None], np.arange(size)), axis=1)  # a stream's keys are distinct: no ties
