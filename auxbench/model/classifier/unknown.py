"""The tests for an image of no class: it is far from every class, every logit is low, or it is blank.

Each of the first two limits is a quantile of the held-out labelled images, widened if they are few.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from auxbench.model.methods._linear import compute_class_means

EXCLUDED_LOGIT = -1e4
DISTANCE_SHARPNESS = 25.0  # the log-odds of no class, per unit of relative distance beyond the limit
LOGIT_SHARPNESS = 3.0  # the log-odds of no class, per unit of logit below the limit
DISTANCE_QUANTILE, LOGIT_QUANTILE = 0.96, 0.015
MIN_DISTANCE, MIN_SIMILARITY = 1e-4, 1e-3
MIN_LOGIT_LIMIT = 2.0  # a lower limit would only flag the images that lie between two classes
SINGLE_IMAGE_LOGIT_FACTOR = 0.5  # of the limit, for a class with one image: it is never held out, and has lower logits
# The number of held-out images that the prior distance is worth. New photos vary more than those of one session, so
# narrowing the limit takes more evidence than widening it.
WIDENING_IMAGE_COUNT, NARROWING_IMAGE_COUNT = 15, 100
# With fewer classes than this, an unrelated image is near one less often, so the prior distance can be larger.
PRIOR_CLASS_COUNT, CLASS_COUNT_EXPONENT = 10, 1 / 8
MIN_BLANK_COSINE, BLANK_SHARPNESS = 0.8, 100.0  # to the features of a uniform image; the log-odds per unit of cosine
OTHER_CLASS_DISTANCE_FACTOR = 1.6  # without a prior, the limit is this multiple of the distance between classes


class DistancePrior(NamedTuple):
    """The block of a vector in which distances are measured, and the distance limit for one image per class."""

    block_index: int
    max_distance: float


def compute_unknown_probabilities(
    similarities: Tensor, max_distance: Tensor, logits: Tensor, min_logits: Tensor
) -> Tensor:
    """Return the probability of no class, [image], for mean cosine `similarities` and `logits`, [image, class]."""
    distance_odds = DISTANCE_SHARPNESS * (_compute_distances(similarities.amax(dim=1)) / max_distance - 1)
    return torch.maximum(distance_odds, LOGIT_SHARPNESS * (min_logits - logits).amin(dim=1)).sigmoid()


def compute_blank_probabilities(similarities: Tensor) -> Tensor:
    """Convert the cosine `similarities` of images to a uniform image into probabilities that they are blank."""
    return (BLANK_SHARPNESS * (similarities - MIN_BLANK_COSINE)).sigmoid()


def estimate_max_distance(vectors: Tensor, targets: Tensor, prior: DistancePrior | None) -> float:
    """Estimate a distance that few known images exceed, from unit `vectors` and their one-hot `targets`."""
    is_own_class, class_counts = targets > 0, targets @ targets.sum(dim=0)
    similarities = vectors @ compute_class_means(vectors, targets).T
    other_distances = _compute_distances(similarities.masked_fill(is_own_class, 0).amax(dim=1))
    if prior:
        prior_distance = prior.max_distance * math.pow(
            max(PRIOR_CLASS_COUNT / targets.shape[1], 1), CLASS_COUNT_EXPONENT
        )
    else:
        prior_distance = OTHER_CLASS_DISTANCE_FACTOR * float(other_distances.median())
    own_similarities = (similarities[is_own_class] * class_counts - 1) / (class_counts - 1)  # without the image itself
    distances = torch.minimum(_compute_distances(own_similarities), other_distances)[class_counts > 1]
    if not len(distances):
        return prior_distance
    distance = float(distances.quantile(DISTANCE_QUANTILE)) * (1 + 3 / len(distances))
    prior_count = NARROWING_IMAGE_COUNT if distance < prior_distance else WIDENING_IMAGE_COUNT
    return distance * math.pow(prior_distance / distance, prior_count / (prior_count + len(distances)))


def estimate_min_logits(held_out_logits: Tensor, image_counts: Tensor) -> Tensor:
    """Estimate a limit, [class], that the logit of most images of each class exceeds.

    Args:
        held_out_logits: [held-out image, class].
        image_counts: The number of distinct images, [class].
    """
    factors = torch.where(image_counts > 1, 1.0, SINGLE_IMAGE_LOGIT_FACTOR)
    if not len(held_out_logits):
        return factors * EXCLUDED_LOGIT
    limit = float(held_out_logits.amax(dim=1).quantile(LOGIT_QUANTILE)) / (1 + 8 / len(held_out_logits))
    return factors * (limit if limit > MIN_LOGIT_LIMIT else EXCLUDED_LOGIT)


def _compute_distances(similarities: Tensor) -> Tensor:
    """Return the negative logarithm of cosine `similarities`, which has no upper bound for a limit to exceed."""
    return (-similarities.clamp(min=MIN_SIMILARITY).log()).clamp(min=MIN_DISTANCE)
