"""Fits the classifier head: the `blend` method, a test for images of no class, and classes that have only a name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from auxbench.model.classifier.unknown import (
    EXCLUDED_LOGIT,
    DistancePrior,
    compute_blank_probabilities,
    compute_unknown_probabilities,
    estimate_max_distance,
    estimate_min_logits,
)
from auxbench.model.methods._blending import BlendData, fit_blend
from auxbench.model.methods._linear import LinearFit, compute_class_means
lazy from auxbench.model.classifier.saved_model import Examples

UNKNOWN_THRESHOLD = 0.5  # an image is unknown if its probability of belonging to no class is above this
NAME_LOGIT_SCALE = 100.0
MIN_NAME_COSINE = 0.08  # with a lower similarity to its name, an image is not of a class that has no images
NAME_COSINE_MARGIN = 0.02  # by which the images of a class outscore the classes that have none, on average
POOL_WEIGHT = 0.3  # of a pool image in the within-class scatter, relative to a labelled image
MAX_EFFECTIVE_POOL_SIZE = 100
SELF_TRAINING_ROUNDS = 3
MIN_PSEUDO_LABEL_PROBABILITY = 0.5
MAX_PSEUDO_LABEL_TEMPERING = 0.4  # pseudo-labels widen the margins more than they raise accuracy


@dataclass(frozen=True)
class BlendHead:
    """The fitted head. Field names are safetensors keys.

    The name logits only divide the probability between the classes that have images and those that have none.
    """

    class_weights: Tensor  # [channel, class]
    class_biases: Tensor  # [class]
    name_weights: Tensor  # [channel, class]: zero if every class has images
    name_biases: Tensor  # [class]
    has_images: Tensor  # [class]: 1 or 0
    distance_mask: Tensor  # [channel]: 1 in the block in which distances are measured, and 0 elsewhere
    prototypes: Tensor  # [channel, class]: the mean of each class's vectors, masked and L2-normalized
    blank_prototypes: Tensor  # [channel, uniform image]: likewise, or zero for one that must not be flagged
    max_distance: Tensor  # [1]: an image that is farther from every prototype is unknown
    min_logits: Tensor  # [class]: an image whose logits are all lower is unknown

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return len(self.class_biases)

    def compute_probabilities(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Classify `vectors`, [image, channel].

        Returns:
            The class probabilities given that the image is of some class, [image, class], and the probability that it
            is of none, [image].
        """
        return self.convert_logits(vectors, vectors @ self.class_weights + self.class_biases)

    def convert_logits(self, vectors: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Like `compute_probabilities`, given the blend's `logits`, [image, class], for `vectors`."""
        name_logits = vectors @ self.name_weights + self.name_biases
        name_probabilities = name_logits.softmax(dim=1)
        name_only = name_probabilities * (1 - self.has_images)
        labelled = (name_probabilities * self.has_images).sum(dim=1)
        unit_vectors = functional.normalize(vectors * self.distance_mask, dim=1)
        similarities = unit_vectors @ self.prototypes
        far_from_images = compute_unknown_probabilities(similarities, self.max_distance, logits, self.min_logits)
        far_from_names = (NAME_LOGIT_SCALE * MIN_NAME_COSINE - name_logits).sigmoid()
        unknown = labelled * far_from_images + (name_only * far_from_names).sum(dim=1)
        blank = compute_blank_probabilities(unit_vectors @ self.blank_prototypes).amax(dim=1)
        return labelled[:, None] * logits.softmax(dim=1) + name_only, torch.maximum(unknown, blank).clamp(max=1)


@dataclass(frozen=True)
class FittedHead:
    """A head, and its predictions for held-out labelled images."""

    head: BlendHead
    held_out_indices: Tensor  # [tested image]: rows of the labelled vectors
    held_out_probabilities: Tensor  # [tested image, class]
    name_weight: float  # from 0, if the class names are ignored, to 1
    pool_components: list[str]  # what the pool contributed


def fit_head(
    examples: Examples,
    class_count: int,
    block_sizes: Sequence[int],
    text: Tensor | None,
    groups: Tensor,
    distance_prior: DistancePrior | None = None,
    blank_vectors: Tensor | None = None,
) -> FittedHead:
    """Fit a head on the labelled, unlabelled and pool vectors of `examples`.

    The held-out predictions do not use the unlabelled vectors, which may include the held-out image.

    Args:
        examples: The vectors. A class may have none if `text` is given.
        class_count: The number of classes.
        block_sizes: The lengths of the blocks that a vector concatenates.
        text: The unit vectors of the class names, [class, text channel], in the space of the first block.
        groups: [labelled image], equal for near-duplicates. One image of each group and class is held out, from a
            fit that omits the others.
        distance_prior: How to detect unknown images with these features, if that was measured.
        blank_vectors: [uniform image, channel]. Images like one of these are unknown, unless such an image is labelled.
    """
    head = _build_name_head(examples, class_count, text)
    head.distance_mask.split(list(block_sizes))[distance_prior.block_index if distance_prior else 0].fill_(1)
    unit_vectors = functional.normalize(examples.vectors * head.distance_mask, dim=1)
    if blank_vectors is not None:
        blank_prototypes = functional.normalize(blank_vectors * head.distance_mask, dim=1).T
        is_labelled = (compute_blank_probabilities(unit_vectors @ blank_prototypes) > UNKNOWN_THRESHOLD).any(dim=0)
        head = replace(head, blank_prototypes=blank_prototypes.masked_fill(is_labelled, 0))
    if not len(examples.labels):
        return FittedHead(head, examples.labels, torch.zeros(0, class_count), 1.0, [])
    classes, labels = examples.labels.unique(return_inverse=True)
    targets, nuisance = torch.eye(len(classes))[labels], _compute_pool_residuals(examples)
    data = BlendData(examples.vectors, targets, block_sizes, None if text is None else text[classes], nuisance)
    indices = _select_distinct_images(groups, labels)
    has_duplicates = len(indices) < len(labels)
    distinct = replace(data, vectors=data.vectors[indices], targets=targets[indices]) if has_duplicates else data
    blend = fit_blend(distinct)

    assert blend.classifier.held_out_scores is not None
    is_tested = distinct.targets @ distinct.targets.sum(dim=0) > 1
    held_out_logits = blend.classifier.held_out_scores[is_tested]

    head.prototypes[:, classes] = compute_class_means(unit_vectors, targets).T
    head.max_distance.fill_(estimate_max_distance(unit_vectors[indices], distinct.targets, distance_prior))
    head.min_logits[classes] = min_logits = estimate_min_logits(held_out_logits, distinct.targets.sum(dim=0))
    classifier = fit_blend(data, blend.expert_weights).classifier if has_duplicates else blend.classifier
    head = _replace_classifier(head, classes, classifier)
    for _ in range(SELF_TRAINING_ROUNDS if len(examples.unlabelled) else 0):
        extended = _add_pseudo_labels(data, examples.unlabelled, head, classes)
        pseudo_fraction, shots = 1 - len(labels) / len(extended.targets), len(labels) / len(classes)
        logit_scale = 1 - MAX_PSEUDO_LABEL_TEMPERING * pseudo_fraction / shots
        head = _replace_classifier(head, classes, fit_blend(extended, logit_scale * blend.expert_weights).classifier)
        head.min_logits[classes] = logit_scale * min_logits

    logits = torch.full((len(held_out_logits), class_count), EXCLUDED_LOGIT).index_copy(1, classes, held_out_logits)
    probabilities, _ = head.convert_logits(distinct.vectors[is_tested], logits)
    pool_components = [] if nuisance is None else ["features"]
    return FittedHead(head, indices[is_tested], probabilities, float(blend.name_weight), pool_components)


def _build_name_head(examples: Examples, class_count: int, text: Tensor | None) -> BlendHead:
    """Build a head that can only tell the classes without images from each other and from the rest."""
    image_counts = examples.labels.bincount(minlength=class_count)
    channels = examples.vectors.shape[1]
    name_weights, name_biases = torch.zeros(channels, class_count), torch.zeros(class_count)
    if not image_counts.all():
        assert text is not None
        name_weights[: text.shape[1]] = NAME_LOGIT_SCALE * text.T
        # A name such as `Rex` may describe its images worse than the name of a class that has none.
        logits = examples.vectors @ name_weights
        deficits = logits[:, image_counts == 0].amax(dim=1) - logits.gather(1, examples.labels[:, None])[:, 0]
        name_biases.index_add_(0, examples.labels, deficits + NAME_LOGIT_SCALE * NAME_COSINE_MARGIN)
        name_biases = (name_biases / image_counts.clamp(min=1)).clamp(min=0)
    return BlendHead(
        class_weights=torch.zeros(channels, class_count),
        class_biases=torch.full([class_count], EXCLUDED_LOGIT),
        name_weights=name_weights,
        name_biases=name_biases,
        has_images=(image_counts > 0).float(),
        distance_mask=torch.zeros(channels),
        prototypes=torch.zeros(channels, class_count),
        blank_prototypes=torch.zeros(channels, 1),
        max_distance=torch.ones(1),
        min_logits=torch.zeros(class_count),
    )


def _replace_classifier(head: BlendHead, classes: Tensor, classifier: LinearFit) -> BlendHead:
    """Return `head` with the weights of `classifier`, whose columns are the labels `classes`."""
    return replace(
        head,
        class_weights=head.class_weights.index_copy(1, classes, classifier.weights),
        class_biases=head.class_biases.index_copy(0, classes, classifier.biases[0]),
    )


def _select_distinct_images(groups: Tensor, labels: Tensor) -> Tensor:
    """Return, in ascending order, the index of the first image of each combination of group and label."""
    first_indices: dict[tuple[int, int], int] = {}
    for index, key in enumerate(zip(groups.tolist(), labels.tolist(), strict=True)):
        first_indices.setdefault(key, index)
    return torch.tensor(list(first_indices.values()))


def _compute_pool_residuals(examples: Examples) -> Tensor | None:
    """Return the weighted offsets of the pool vectors from their class means, or None if no class has two."""
    pool_classes, labels = examples.pool_labels.unique(return_inverse=True)
    if len(pool_classes) == len(labels):
        return None
    class_means = compute_class_means(examples.pool, torch.eye(len(pool_classes))[labels])
    return math.sqrt(min(POOL_WEIGHT, MAX_EFFECTIVE_POOL_SIZE / len(labels))) * (examples.pool - class_means[labels])


def _add_pseudo_labels(data: BlendData, unlabelled: Tensor, head: BlendHead, classes: Tensor) -> BlendData:
    """Extend `data` by the `unlabelled` vectors that `head` confidently assigns to one of the labels `classes`."""
    probabilities, unknown_probabilities = head.compute_probabilities(unlabelled)
    confidences, labels = (probabilities[:, classes] * (1 - unknown_probabilities[:, None])).max(dim=1)
    is_selected = confidences > MIN_PSEUDO_LABEL_PROBABILITY
    return replace(
        data,
        vectors=torch.cat([data.vectors, unlabelled[is_selected]]),
        targets=torch.cat([data.targets, torch.eye(len(classes))[labels[is_selected]]]),
    )
