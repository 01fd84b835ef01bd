"""The recipes of the `end-to-end` stage."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt

from auxbench.model.nn.transforms import DEFAULT_AUGMENTATION, Augmentation
from auxbench.model.training.recipes import Recipe, WayCount


@dataclass(frozen=True, kw_only=True)
class EndToEndRecipe(Recipe):
    """Training a backbone and a method together, on episodes.

    Attributes:
        batch_size: Episodes per step.
        ways: Classes per training episode, or all training classes if there are fewer.
        queries: Queries per way in a training episode.
        validation_episodes: The number of validation episodes, which have the default shape of `eval`.
        augmentation: The random changes to each training image.
    """

    batch_size: PositiveInt
    ways: WayCount
    queries: PositiveInt
    validation_episodes: PositiveInt
    augmentation: Augmentation = DEFAULT_AUGMENTATION


@dataclass(frozen=True, kw_only=True)
class FromScratchRecipe(EndToEndRecipe):
    """End-to-end training from random weights, with the backbone's channel counts multiplied by `width`."""

    width: Annotated[float, Field(gt=0, le=16)]
