"""Random episodes with the inputs that a method requests."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.errors import UsageError
from auxbench.model.methods import EpisodeBatch, Method, RelatedClassFeatures
from auxbench.model.methods._pixels import EpisodePixels
from auxbench.model.nn.hub.text_encoder import DEFAULT_SENTENCE_CHANNELS
from auxbench.model.nn.networks import create_backbone

CHANNELS = 16
EPISODE_COUNT, QUERIES_PER_WAY, PSEUDO_SHOT_COUNT, RELATED_CLASS_COUNT = 2, 3, 3, 9
BACKBONE_ARGUMENTS = ("conv4", 32, 0.25)  # gives 2 x 2 maps of `CHANNELS` channels
CLASS_SEPARATION = 0.2  # classes overlap, since saturated probabilities have ill-conditioned logarithms
CLASS_NAMES = ("apple", "bicycle", "camel", "dolphin")

type Selection = slice | list[int]


@dataclass(frozen=True)
class RandomEpisodes:
    """A `batch` and its `labels`, [episode, query]. If `is_transductive`, the queries are the unlabelled set."""

    batch: EpisodeBatch
    labels: Tensor
    is_transductive: bool = False

    @classmethod
    def sample(cls, method_class: type[Method], ways: int = 4, shots: int = 2, map_size: int = 2) -> Self:
        """Samples episodes of `ways` and `shots` for `method_class`, with maps of side `map_size`, by torch's seed."""
        inputs, map_shape = method_class.inputs, (CHANNELS, map_size, map_size)
        means, way_shape = torch.randn(EPISODE_COUNT, ways, 1, CHANNELS, 1, 1), (EPISODE_COUNT, ways)
        support, queries, pseudo = (
            (CLASS_SEPARATION * means + torch.randn(*way_shape, count, *map_shape)).relu()
            for count in (shots, QUERIES_PER_WAY, PSEUDO_SHOT_COUNT if method_class.uses_pool else 0)
        )
        present = torch.rand(pseudo.shape[:3]) < 0.8
        batch = EpisodeBatch(support, queries.flatten(1, 2), pseudo * present[..., None, None, None], present)
        if "related-classes" in inputs:
            batch = replace(batch, related_classes=_sample_related_classes((*way_shape, 3)))
        if "class-kernels" in inputs:
            batch = replace(batch, related_classes=_add_kernels(_sample_related_classes((*way_shape, 3))))
        if "feature-mean" in inputs:
            batch = replace(batch, feature_mean=torch.rand(CHANNELS) / 2)
        if "class-names" in inputs:
            batch = replace(batch, class_names=[list(CLASS_NAMES[:ways])] * EPISODE_COUNT)
        if "text" in inputs:
            text_channels = CHANNELS if method_class.needs_text_tower else DEFAULT_SENTENCE_CHANNELS
            text = functional.normalize(torch.randn(*way_shape, text_channels), dim=-1)
            batch = replace(batch, text=text, text_shares_image_space=method_class.needs_text_tower)
        if "pixels" in inputs:
            images = [torch.randn(*maps.shape[:-3], 3, 32, 32) for maps in (batch.support, batch.queries)]
            pixels = EpisodePixels(create_backbone(*BACKBONE_ARGUMENTS).eval(), *images)
            batch = replace(batch, extra_inputs={"pixels": pixels})
        labels = torch.arange(ways).repeat_interleave(QUERIES_PER_WAY).expand(EPISODE_COUNT, -1)
        is_inductive = not {"inductive", "incremental", "sessions"}.isdisjoint(method_class.settings)
        if "images" in inputs and not is_inductive:
            raise UsageError(
                "A method with the `images` input is checked without unlabelled images. Add "
                "`inductive` to its `settings`, or test it with `auxbench eval`."
            )
        return cls(batch, labels, not is_inductive)

    @property
    def backbone(self) -> nn.Module | None:
        """The backbone of the `pixels` input, if the method requests it."""
        pixels: EpisodePixels | None = self.batch.extra_inputs.get("pixels")
        return pixels.backbone if pixels else None

    def build_batch(self) -> EpisodeBatch:
        """Returns the method's input."""
        return replace(self.batch, unlabelled=self.batch.queries) if self.is_transductive else self.batch

    def select(
        self, episodes: slice = slice(None), ways: Selection = slice(None), queries: Selection = slice(None)
    ) -> Self:
        """Returns the `episodes`, with `ways` and `queries` in the given order. The labels are not renumbered."""

        def select_ways(tensor: Tensor) -> Tensor:
            return tensor[episodes][:, ways]

        batch = self.batch
        names = ("support", "pseudo", "present", "text", "support_mask")
        changes = {name: select_ways(tensor) for name in names if (tensor := getattr(batch, name)) is not None}
        batch = replace(batch, queries=batch.queries[episodes][:, queries], **changes)  # type: ignore[arg-type]
        if related := batch.related_classes:
            batch = replace(batch, related_classes=related[episodes, ways])
        if batch.class_names:
            order = torch.arange(len(batch.class_names[0]))[ways].tolist()
            batch = replace(batch, class_names=[[row[way] for way in order] for row in batch.class_names[episodes]])
        if pixels := batch.extra_inputs.get("pixels"):
            pixels = replace(pixels, support=select_ways(pixels.support), queries=pixels.queries[episodes][:, queries])
            batch = replace(batch, extra_inputs={"pixels": pixels})
        return replace(self, batch=batch, labels=self.labels[episodes][:, queries])

    def pad_support(self) -> Self:
        """Returns the episodes with one more shot in each way, which `support_mask` marks as padding."""

        def pad_shots(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, torch.zeros_like(tensor[:, :, :1])], dim=2)

        batch = self.batch
        support_mask = pad_shots(torch.ones(batch.support.shape[:3], dtype=torch.bool))
        batch = replace(batch, support=pad_shots(batch.support), support_mask=support_mask)
        if pixels := batch.extra_inputs.get("pixels"):
            batch = replace(batch, extra_inputs={"pixels": replace(pixels, support=pad_shots(pixels.support))})
        return replace(self, batch=batch)

    def remove_pseudo_shots(self) -> Self:
        """Returns the episodes with only padding as their pseudo shots, as when a level prunes the whole pool."""
        batch = self.batch
        empty = replace(batch, pseudo=torch.zeros_like(batch.pseudo), present=torch.zeros_like(batch.present))
        return replace(self, batch=empty)


def _sample_related_classes(shape: tuple[int, ...]) -> RelatedClassFeatures:
    means = functional.normalize(torch.rand(RELATED_CLASS_COUNT, CHANNELS), dim=-1)
    in_pool, class_indices = torch.arange(RELATED_CLASS_COUNT) < 5, torch.randint(RELATED_CLASS_COUNT, shape)
    return RelatedClassFeatures(means, in_pool, class_indices, torch.rand(shape), torch.rand(shape) < 0.8)


def _add_kernels(related: RelatedClassFeatures) -> RelatedClassFeatures:
    pair_similarities = (related.means @ related.means.T)[..., None]
    return replace(related, way_similarities=related.similarity[..., None], pair_similarities=pair_similarities)
