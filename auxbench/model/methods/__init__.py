"""The interface of a few-shot method. Each public file of this package exports one subclass as `METHOD`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.config.evaluation import EvalConfig
from auxbench.model.nn.device import run_in_float32
lazy from auxbench.model.methods.support_only import SupportOnly


@dataclass(frozen=True)
class RelatedClassFeatures:
    """For each way, the most similar classes that its episode may use: pool classes first, then training classes."""

    means: Tensor  # [related class, channel]: the mean of its images' unit vectors
    in_pool: Tensor  # [related class]: false for a training class
    class_indices: Tensor  # [episode, way, rank]: rows of `means` and `in_pool`
    similarity: Tensor  # [episode, way, rank]
    mask: Tensor  # [episode, way, rank]: false for padding, where too few classes are usable
    # Only the `class-kernels` input sets these two.
    way_similarities: Tensor | None = None  # [episode, way, rank, kernel]
    pair_similarities: Tensor | None = None  # [related class, related class, kernel]: symmetric

    def __getitem__(self, key: slice | tuple[slice, slice | list[int]]) -> Self:
        """Selects a range of episodes, or of episodes and ways."""
        return replace(
            self,
            class_indices=self.class_indices[key],
            similarity=self.similarity[key],
            mask=self.mask[key],
            way_similarities=None if self.way_similarities is None else self.way_similarities[key],
        )

    def sum_means(self, weights: Tensor) -> Tensor:
        """Sums each way's related means with `weights`, [episode, way, rank], to [episode, way, channel]."""
        indices = self.class_indices.flatten(0, 1)
        sums = functional.embedding_bag(indices, self.means, mode="sum", per_sample_weights=weights.flatten(0, 1))
        return sums.view(*weights.shape[:2], -1)


@dataclass(frozen=True)
class EpisodeImages:
    """The images behind a batch's feature maps, each [height, width, RGB], and the backbone that embedded them."""

    backbone: nn.Module
    support: Tensor
    queries: Tensor
    unlabelled: Tensor
    seed_episode: Callable[[int], AbstractContextManager[None]]  # seeds torch from the content of that episode


@dataclass(frozen=True)
class EpisodeBatch:
    """The input of a method. The shapes of feature maps continue with [channel, height, width]."""

    support: Tensor  # [episode, way, shot]: feature maps
    queries: Tensor  # [episode, query]: feature maps, in shuffled order
    pseudo: Tensor  # [episode, way, pseudo shot]: feature maps; empty unless the method sets `uses_pool`
    present: Tensor  # [episode, way, pseudo shot]: false for padding, whose feature map is zero
    related_classes: RelatedClassFeatures | None = None  # the `related-classes` or `class-kernels` input
    unlabelled: Tensor | None = None  # [episode, image]: feature maps; `queries` itself if transductive
    has_distractors: bool = False  # whether `unlabelled` may contain classes other than the ways
    base: Tensor | None = None  # [episode, base class]: true if it competes; base logits follow those of the ways
    feature_mean: Tensor | None = None  # [channel]: the `feature-mean` input
    images: EpisodeImages | None = None  # the `images` input, if there are unlabelled images
    class_names: list[list[str]] | None = None  # [episode][way]: the `class-names` input
    text: Tensor | None = None  # [episode, way, text channel]: unit embeddings of the names, the `text` input
    text_shares_image_space: bool = False  # whether `text` is from the backbone's own text tower
    support_mask: Tensor | None = None  # [episode, way, shot]: false for padding, whose feature map is zero
    is_session: bool = False  # whether a way has as many queries as a base class, as in `--setting sessions`
    extra_inputs: Mapping[str, Any] = field(default_factory=dict)  # inputs that have no field of their own

    @property
    def is_transductive(self) -> bool:
        """Whether the queries are the unlabelled set."""
        return self.unlabelled is self.queries

    def get_support_weights(self) -> Tensor:
        """Returns [episode, way, shot] floats: 1 for a support image, and 0 for padding."""
        if self.support_mask is None:
            return torch.ones(self.support.shape[:3], device=self.support.device)
        return self.support_mask.float()

    def sum_support(self, values: Tensor) -> Tensor:
        """Sums `values`, [episode, way, shot, ...], over the shots that are not padding."""
        if self.support_mask is None:
            return values.sum(dim=2)
        return values.where(self.support_mask.view(*values.shape[:3], *[1] * (values.ndim - 3)), 0).sum(dim=2)

    def average_support(self, values: Tensor) -> Tensor:
        """Averages `values`, [episode, way, shot, ...], over the shots that are not padding."""
        if self.support_mask is None:
            return values.mean(dim=2)
        shot_counts = self.support_mask.sum(dim=2).view(*values.shape[:2], *[1] * (values.ndim - 3))
        return self.sum_support(values) / shot_counts

    def flatten_support(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `values`, [episode, way, shot, ...], as [episode, image, ...] without padding, and one-hot labels.

        The labels are [image, way]. All episodes share them, because a batch with padding has one episode.
        """
        ways, shots = values.shape[1:3]
        values, targets = values.flatten(1, 2), torch.eye(ways, device=values.device).repeat_interleave(shots, dim=0)
        if self.support_mask is None:
            return values, targets
        indices = self.support_mask.flatten().nonzero()[:, 0]
        return values[:, indices], targets[indices]


@dataclass(frozen=True)
class FitData:
    """The input of `ValidationFittedMethod.fit`. Images are unit feature vectors, [image, channel]."""

    training: list[Tensor]  # a sample of each training class
    pool: Tensor  # a sample of the pool classes that training may use; may be empty
    validation: Tensor
    support: Tensor  # [episode, way, shot]: rows of `validation`
    queries: Tensor  # [episode, query]: rows of `validation`, sorted by way
    related_classes: RelatedClassFeatures
    baselines: dict[int, Tensor]  # for each shot count to fit, the baseline's accuracy in each episode


class Method(nn.Module):
    """Maps an `EpisodeBatch` to logits, [episode, query, way]. `channels` is the depth of the feature maps.

    Attributes:
        settings: The values of `--setting` that it supports.
        defaults: The default value of each entry of `options`, which `eval --option` overrides.
        uses_pool: Whether its batches have pseudo shots.
        uses_positions: Whether it needs spatial feature maps. If not, they may be pooled to 1 x 1, which is faster.
        needs_training: Whether `train` runs its `method_stages`.
        supports_zero_shots: Whether it can classify with an empty support set, from class names alone.
        needs_text_tower: Whether its `text` input must be comparable with image features. Other backbones are refused.
        supports_variable_shots: Whether it ignores the padding that `EpisodeBatch.support_mask` marks, as `eval
            --sampling meta-dataset` requires. It is not inherited, because a subclass may read the support itself.
        run_by_default: Whether `eval` includes it when no `--method` is specified.
        inputs: The other inputs that its batches need, named after files in `model/features/inputs/`.
        backbone_stages: The stages that produce its backbone, named after files in `model/training/stages/`.
        method_stages: The stages that then train its own weights.
        always_trained_shots: The shot counts that each of its checkpoints is trained for, whatever `train --shots` is.
        has_base_classifier: Whether its backbone stages hold out images of the training classes and learn a weight for
            each. The constructor then also takes their number. Only such a method may be scored on those classes.
    """

    settings: ClassVar[tuple[str, ...]] = ("inductive", "transductive", "semi")
    defaults: ClassVar[dict[str, float]] = {}
    uses_pool: ClassVar[bool] = False
    uses_positions: ClassVar[bool] = True
    needs_training: ClassVar[bool] = False
    supports_zero_shots: ClassVar[bool] = False
    needs_text_tower: ClassVar[bool] = False
    supports_variable_shots: ClassVar[bool] = False
    run_by_default: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ()
    backbone_stages: ClassVar[tuple[str, ...]] = ("backbone",)
    method_stages: ClassVar[tuple[str, ...]] = ("episodic",)
    always_trained_shots: ClassVar[tuple[int, ...]] = ()
    has_base_classifier: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.supports_variable_shots = vars(cls).get("supports_variable_shots", False)

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.options = dict(self.defaults)

    def needs_input(self, name: str) -> bool:
        """Returns whether the declared input `name` must be loaded under the current `options`."""
        return True

    def compute_loss(self, batch: EpisodeBatch, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns the scalar training loss for its `logits` on `batch`, whose `labels` are [episode, query]."""
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def baseline(self) -> Method:
        """Returns the method that its gain is measured against: by default, `support-only`."""
        return SupportOnly(0)

    def build_ablations(self) -> dict[str, Method]:
        """Returns, by component name, the method with its components added one at a time. The last has them all."""
        return {}


class ValidationFittedMethod(Method, ABC):
    """A method that computes its own weights from validation episodes, in place of episodic training."""

    needs_training = True
    inputs: ClassVar[tuple[str, ...]] = ("related-classes",)
    method_stages = ("validation-fit",)
    always_trained_shots = EvalConfig.shots

    @abstractmethod
    def fit(self, data: FitData) -> list[dict[str, Any]]:
        """Sets the weights from `data`, and returns a summary of each fit for the checkpoint's metadata."""


def global_average_pool(feature_maps: Tensor) -> Tensor:
    """Averages `feature_maps`, [..., channel, height, width], to float32 vectors, [..., channel]."""
    feature_maps = feature_maps.float()
    return feature_maps[..., 0, 0] if feature_maps.shape[-2:] == (1, 1) else feature_maps.mean(dim=(-2, -1))


def pool_and_normalize(feature_maps: Tensor) -> Tensor:
    """Averages `feature_maps`, [..., channel, height, width], to unit vectors, [..., channel]."""
    return functional.normalize(global_average_pool(feature_maps), dim=-1)


def center_and_normalize(batch: EpisodeBatch) -> tuple[Tensor, Tensor]:
    """Returns the support and the queries of `batch` as unit vectors, after subtracting its `feature_mean`."""
    assert batch.feature_mean is not None
    support, queries = (global_average_pool(maps) - batch.feature_mean for maps in (batch.support, batch.queries))
    return functional.normalize(support, dim=-1), functional.normalize(queries, dim=-1)


def make_balanced_labels(logits: Tensor) -> Tensor:
    """Returns the labels, [episode, query], for `logits` whose queries are sorted by way, equally many of each."""
    episode_count, query_count, ways = logits.shape
    return (torch.arange(query_count, device=logits.device) // (query_count // ways)).expand(episode_count, -1)


def compute_episode_accuracies(logits: Tensor) -> Tensor:
    """Returns each episode's accuracy in percent, for `logits` whose queries are sorted by way."""
    return 100 * (logits.argmax(dim=-1) == make_balanced_labels(logits)).double().mean(dim=1)


@run_in_float32
def cosines(queries: Tensor, centroids: Tensor) -> Tensor:
    """Returns the cosine similarities, [episode, query, way], of `queries` and `centroids`.

    Their shapes start with [episode, query] and [episode, way]; the remaining dimensions are flattened.
    """
    queries, centroids = (functional.normalize(maps.float().flatten(2), dim=-1) for maps in (queries, centroids))
    return queries @ centroids.mT
