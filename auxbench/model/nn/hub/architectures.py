"""The transformers architectures that can serve as backbones, and which output of each is the image's features.

`tests/test_hub.py` compares every entry with the input of its classification head, or with its documented embedding.
"""

import math
import re
from enum import StrEnum, auto
from typing import Any

import torch
from torch import Tensor
lazy import transformers


class Pooling(StrEnum):
    """How a feature vector is computed from a model. The values are stored in checkpoints."""

    POOLER = auto()
    CLASS_TOKEN = auto()
    MEAN = auto()  # over tokens or spatial positions
    PROJECTION = auto()  # CLIP's joint image and text space
    HEAD_INPUT = auto()  # for a model whose pooling or final normalization exists only in its classification class


MODEL_TYPES_BY_POOLING = {
    Pooling.POOLER: (
        "aimv2_vision_model beit bit clip_vision_model convnext convnextv2 dinov2 "
        "dinov2_with_registers dinov3_convnext dinov3_vit efficientnet focalnet hiera mobilenet_v1 mobilenet_v2 "
        "mobilevit mobilevitv2 regnet resnet siglip siglip_vision_model swin swinv2 timm_wrapper"
    ),
    Pooling.CLASS_TOKEN: "deit pvt vit vit_mae vit_msn",
    Pooling.MEAN: "ijepa levit pvt_v2 segformer",
    Pooling.PROJECTION: "clip",
    Pooling.HEAD_INPUT: "cvt data2vec-vision poolformer swiftformer",
}
POOLING_BY_MODEL_TYPE = {
    model_type: pooling for pooling, model_types in MODEL_TYPES_BY_POOLING.items() for model_type in model_types.split()
}
# The layout of a timm model's last hidden state depends on its architecture.
MODEL_TYPES_WITHOUT_PATCH_TOKENS = frozenset({"timm_wrapper"})
_TIMM_PATH_KEYS = frozenset({"checkpoint_path", "cache_dir"})


def check_stored_config(config: dict[str, Any]) -> None:
    """Raise `ValueError` if `config`, a model's config as JSON, makes timm read a file, at any depth."""
    for key, value in config.items():
        is_timm_source = key == "architecture" and not re.fullmatch(r"[\w.-]+", str(value))  # such as `local-dir:`
        if value and (key in _TIMM_PATH_KEYS or is_timm_source):
            raise ValueError(f"its model config sets {key} to {value!r}, and a checkpoint never selects a file")
        if isinstance(value, dict):
            check_stored_config(value)


def select_image_encoder(config: Any) -> tuple[Any, Pooling]:
    """Return the config of the image encoder in the model that `config` describes, and the encoder's pooling.

    Raises:
        ValueError: `config.model_type` is not supported.
    """
    if config.model_type not in POOLING_BY_MODEL_TYPE:
        raise ValueError(
            f"its model_type {config.model_type!r} is not supported, because its image features have not been "
            f"verified. The supported values are {', '.join(sorted(POOLING_BY_MODEL_TYPE))}"
        )
    pooling, class_names = POOLING_BY_MODEL_TYPE[config.model_type], config.architectures or []
    encoder_config = getattr(config, "vision_config", config)
    match encoder_config.model_type:
        case "clip_vision_model" if pooling is Pooling.PROJECTION or "CLIPVisionModelWithProjection" in class_names:
            encoder_config.projection_dim, pooling = config.projection_dim, Pooling.PROJECTION
        case "siglip_vision_model" if (
            not encoder_config.vision_use_head or "SiglipForImageClassification" in class_names
        ):
            pooling = Pooling.MEAN
        case "aimv2_vision_model" if not encoder_config.use_head:
            pooling = Pooling.MEAN
        case "vit_mae":
            encoder_config.mask_ratio = 0.0  # patches are otherwise masked in evaluation mode too
    if pooling is Pooling.HEAD_INPUT:
        encoder_config.num_labels = 0  # replaces the linear classifier with the identity
    return encoder_config, pooling


def get_model_class(config: Any, pooling: Pooling) -> Any:
    """Return the built-in transformers class that computes `pooling` for the image encoder `config`."""
    match pooling:
        case Pooling.PROJECTION:
            return transformers.CLIPVisionModelWithProjection
        case Pooling.HEAD_INPUT:
            return transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
        case _:
            return transformers.MODEL_MAPPING[type(config)]


def run_model(model: Any, pixel_values: Tensor) -> Any:
    """Return the transformers outputs of `model` for `pixel_values`, [image, channel, height, width]."""
    inputs = {"pixel_values": pixel_values}
    if model.config.model_type == "vit_mae" and not model.config.mask_ratio:
        # The encoder sorts its patches by `noise`, and a random order would change the rounding on every call.
        patch_indices = torch.arange(model.embeddings.patch_embeddings.num_patches, device=pixel_values.device)
        inputs["noise"] = patch_indices.expand(len(pixel_values), -1)
    return model(**inputs, return_dict=True)


def pool_outputs(outputs: Any, pooling: Pooling) -> Tensor:
    """Return the features, [image, channel], that `pooling` selects from a model's `outputs`."""
    match pooling:
        case Pooling.POOLER:
            features = outputs.pooler_output
        case Pooling.CLASS_TOKEN:
            features = outputs.last_hidden_state[:, 0]
        case Pooling.MEAN:
            states = outputs.last_hidden_state  # [image, token, channel] or [image, channel, height, width]
            features = states.mean(dim=1 if states.ndim == 3 else (2, 3))
        case Pooling.PROJECTION:
            features = outputs.image_embeds
        case Pooling.HEAD_INPUT:
            features = outputs.logits
    return torch.flatten(features, 1)


def arrange_patch_tokens(outputs: Any, config: Any, size: int) -> Tensor:
    """Return the last hidden state in `outputs` as [image, channel, height, width], without class or register tokens.

    Args:
        outputs: The outputs of the model that `config` describes.
        config: The model's config.
        size: Side of the model's input, in pixels.

    Raises:
        ValueError: The model has no patch tokens in a known order.
    """
    states: Tensor | None = getattr(outputs, "last_hidden_state", None)
    if states is None or config.model_type in MODEL_TYPES_WITHOUT_PATCH_TOKENS:
        raise ValueError(f"its model_type {config.model_type!r} gives no patch tokens, so remove --patch-tokens")
    if states.ndim == 4:
        return states
    side = math.isqrt(states.shape[1])
    if isinstance(patch_size := getattr(config, "patch_size", None), int):
        side = min(side, size // patch_size)
    return torch.unflatten(states[:, -side * side :].mT, 2, (side, side))
