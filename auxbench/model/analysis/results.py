"""The output of the mask analysis, as NumPy arrays, so that it can be plotted without importing torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEATURE_PAIRS = ("support and pseudo shots", "centroid and correct queries")
MASK_STAGES = ("before the mask", "after the mask", "after the transform")


@dataclass(frozen=True)
class MaskExample:
    """A support image, one of its pseudo shots, and the mask that `masking` applies to that pseudo shot.

    Attributes:
        name: The class of the support image.
        pseudo_name: The pool class of the pseudo shot.
        support: Pixels, of shape [height, width, 3].
        pseudo_shot: Pixels, of shape [height, width, 3].
        mask: Weights from 0 to 1, with the [height, width] of the feature map.
    """

    name: str
    pseudo_name: str
    support: NDArray[np.uint8]
    pseudo_shot: NDArray[np.uint8]
    mask: NDArray[np.float32]


@dataclass(frozen=True)
class MaskAnalysis:
    """The result of `analyse`.

    Attributes:
        file_stem: The prefix of the output file names.
        metadata: The parameters of the analysis, as JSON.
        mutual_information: In bits, of shape [episodes, len(FEATURE_PAIRS), len(MASK_STAGES)].
        examples: The masks to plot.
    """

    file_stem: str
    metadata: dict[str, Any]
    mutual_information: NDArray[np.float32]
    examples: list[MaskExample]
