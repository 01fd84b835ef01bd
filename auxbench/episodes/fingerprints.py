"""The fingerprints of an evaluation's images, as result records store them."""

from typing import NamedTuple

import numpy as np

from auxbench.episodes.sampler import NO_INDEX, Episodes
from auxbench.shards.read import Shards


class ImageFingerprints(NamedTuple):
    """Fingerprints of the support and queries (`episodes`), the `unlabelled` images and the `pseudo_shots`."""

    episodes: str
    unlabelled: str
    pseudo_shots: str


def compute_image_fingerprints(shards: Shards, episodes: Episodes) -> ImageFingerprints:
    """Returns the fingerprints of the images that `episodes` take from `shards`."""
    arrays = (np.append(episodes.support, episodes.queries), episodes.unlabelled, episodes.pseudo)
    return ImageFingerprints(*(shards.compute_images_fingerprint(indices[indices != NO_INDEX]) for indices in arrays))
