"""Each test class with its pseudo shots at each level and, where `masking` is trained, their mask."""

from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from numpy.typing import NDArray

from auxbench.config.common import DEFAULT_PSEUDO_CLASSES, DEFAULT_PSEUDO_SHOTS, LEVELS
from auxbench.episodes.class_sets import build_held_out_class_set
from auxbench.episodes.sampler import NO_INDEX, EpisodeClassSet, Episodes, EpisodeSampler, EpisodeShape
from auxbench.errors import AuxbenchError
from auxbench.model.analysis.masks import MaskRunner
from auxbench.model.nn.device import Device
from auxbench.numerics.rng import Integers, Keys
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.images import Pixels
from auxbench.taxonomy.wordnet import load_wordnet

DISPLAYED_PSEUDO_SHOTS = 3


@dataclass(frozen=True)
class PseudoShots:
    """The class `names` and `pixels` of some pseudo shots, and their `mask` if `masking` is trained."""

    names: list[str]
    pixels: Pixels
    mask: NDArray[np.float32] | None


@dataclass(frozen=True)
class GalleryEntry:
    """A test class's `name`, one `support` image, and its pseudo shots at each of the `levels`."""

    name: str
    support: Pixels
    levels: list[PseudoShots]


class _SingleClassSampler(EpisodeSampler):
    """Gives episode `i` class `i` as its only way."""

    @override
    def _sample_classes(self, keys: Keys) -> Integers:
        return np.arange(len(keys))[:, None]


def build_gallery(data: BenchmarkData) -> list[GalleryEntry]:
    """Returns an entry for each test class of `data`. The images are sampled with seed 0, to avoid cherry-picking."""
    targets = [target for target in data.benchmark.classes if target.split == "test"]
    shape = EpisodeShape(1, 1, 1, DEFAULT_PSEUDO_CLASSES, DEFAULT_PSEUDO_SHOTS)
    entries: list[GalleryEntry] = []
    for level in LEVELS:
        class_set = build_held_out_class_set(data, "test", level, 1)
        episodes = _SingleClassSampler(class_set, shape, 0).sample_episodes(0, len(targets))
        if not entries:  # the support is the same at every level
            support = data.shards.read_images(episodes.support[:, 0, 0])
            entries = [GalleryEntry(target.title, pixels, []) for target, pixels in zip(targets, support, strict=True)]
        pseudo_indices = episodes.pseudo[:, 0, :DISPLAYED_PSEUDO_SHOTS]
        origins = data.shards.read_source_names(np.unique(pseudo_indices[pseudo_indices != NO_INDEX]))
        masks = _compute_masks(data, level, class_set, episodes)
        for entry, padded_indices, mask in zip(entries, pseudo_indices, masks, strict=True):
            image_indices = padded_indices[padded_indices != NO_INDEX]
            names = [load_wordnet().get_name(origins[index][0]) for index in image_indices.tolist()]
            entry.levels.append(PseudoShots(names, data.shards.read_images(image_indices), mask))
    return entries


def _compute_masks(
    data: BenchmarkData, level: int, class_set: EpisodeClassSet, episodes: Episodes
) -> list[NDArray[np.float32] | None]:
    try:
        runner = MaskRunner(data, level, shots=1)
    except AuxbenchError:  # `masking` is not trained at this level
        return [None] * len(episodes)
    batches = [masks[:, 0, 0].cpu() for _, _, masks in runner.iterate_masks(class_set, episodes, Device())]
    return list(torch.cat(batches).numpy())
