"""Encodes plots and images as `data:` URLs, for embedding in the HTML report."""

import base64
import io

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from auxbench.model.analysis.gallery import PseudoShots
from auxbench.shards.images import Pixels

_MAX_THUMBNAIL_SIZE = 144  # at least twice the displayed size, for high-density screens


def encode_figure(figure: Figure) -> str:
    """Returns `figure` as an SVG data URL. The output is deterministic, and its text is not converted to paths."""
    stream = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "auxbench", "svg.fonttype": "none"}):
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return _make_data_url("image/svg+xml", stream.getvalue())


def encode_thumbnail(pixels: Pixels) -> str:
    """Returns a thumbnail of `pixels`, of shape [height, width, 3], as a WebP data URL."""
    image = Image.fromarray(pixels)
    image.thumbnail((_MAX_THUMBNAIL_SIZE, _MAX_THUMBNAIL_SIZE))
    stream = io.BytesIO()
    image.save(stream, "WEBP", quality=80)
    return _make_data_url("image/webp", stream.getvalue())


def overlay_mask(pseudo_shots: PseudoShots) -> Pixels:
    """Returns the first of `pseudo_shots` in greyscale under a heatmap of its mask, with shape [height, width, 3]."""
    assert pseudo_shots.mask is not None
    greyscale = pseudo_shots.pixels[0].mean(axis=-1, keepdims=True)
    mask = np.asarray(Image.fromarray(pseudo_shots.mask).resize(greyscale.shape[:2], Image.Resampling.BILINEAR))
    heatmap = matplotlib.colormaps["viridis"](mask)[..., :3]
    return np.asarray(0.35 * greyscale + 0.65 * 255 * heatmap, dtype=np.uint8)


def _make_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
