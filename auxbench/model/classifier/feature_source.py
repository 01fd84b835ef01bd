"""Selects the backbones of a classifier, and computes the features of its images and class names with them."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from auxbench.model.classifier.embedding import BACKBONES_BY_PRESET, EmbeddingRule, ImageEmbedder
from auxbench.model.classifier.images import ImageItem, check_all_readable
from auxbench.model.classifier.saved_model import BackboneSet
from auxbench.model.nn.device import Device
from auxbench.model.nn.hub import get_text_tower
from auxbench.model.runs.importing import import_backbone


def import_backbones(name: str, directory: Path) -> BackboneSet:
    """Copy the backbones that `name` selects, a preset or a single backbone, to `directory`."""
    names = BACKBONES_BY_PRESET.get(name, (name,))
    checkpoints = tuple(import_backbone(backbone_name, directory, "backbone") for backbone_name in names)
    return BackboneSet(name, checkpoints, EmbeddingRule.WHOLE_IMAGE)


class FeatureSource:
    """Computes features with `backbones` on `device`. The networks are loaded on first use."""

    def __init__(self, backbones: BackboneSet, device: Device) -> None:
        self.backbones, self.device = backbones, device

    @cached_property
    def embedder(self) -> ImageEmbedder:
        """The loaded image encoders."""
        return ImageEmbedder.load(self.backbones.checkpoints, self.backbones.rule, self.device)

    def embed_images(self, images: Sequence[ImageItem], progress_label: str) -> Tensor:
        """Return the vectors, [image, channel], of `images`. Raise `AuxbenchError` if one of them is unreadable."""
        embedded = self.embedder.embed_images(images, progress_label)
        check_all_readable(embedded.unreadable_files)
        return embedded.vectors

    def embed_names(self, names: Sequence[str]) -> Tensor | None:
        """Return the vectors, [name, text channel], of the class `names`, or None if there is no text encoder."""
        tower = get_text_tower(self.backbones.checkpoints[0].metadata)
        return tower.embed_class_names(names, self.device) if tower and tower.shares_image_space else None
