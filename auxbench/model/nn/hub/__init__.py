"""Pretrained Hugging Face models as backbones, loaded from the hub or from a local directory."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from torch import Tensor
lazy import transformers
lazy from transformers.initialization import no_init_weights

from auxbench.errors import AuxbenchError
from auxbench.model.nn.backbones import Backbone
from auxbench.model.nn.hub.architectures import (
    Pooling,
    arrange_patch_tokens,
    check_stored_config,
    get_model_class,
    pool_outputs,
    run_model,
    select_image_encoder,
)
from auxbench.model.nn.hub.download import ModelSnapshot, load_weights, summarize_error, wrap_load_errors
from auxbench.model.nn.hub.preprocessing import Preprocessing, read_preprocessing
from auxbench.model.nn.hub.text_encoder import TextEncoder
from auxbench.model.nn.hub.text_models import DUAL_ENCODER_TYPES, TOKENIZER_FILE
from auxbench.model.nn.transforms import to_unit_range
from auxbench.runtime.progress import log


class HubModel(Backbone):
    """Backbone that wraps a transformers image `model`.

    `metadata` holds the model's config, pooling, `Preprocessing` fields, output width and text tower, and is stored in
    the checkpoint.

    Attributes:
        has_resize_rule: False for a checkpoint of 0.2.0, which takes the whole central square of an image.
        has_patch_tokens: Whether its feature maps are the patch tokens, instead of one pooled vector.
        text_tower: The text encoder that was trained together with `model`, if any.
    """

    def __init__(self, model: Any, metadata: dict[str, Any]) -> None:
        super().__init__(metadata["size"], 1.0)
        self.model, self.metadata, self.channels = model.eval(), metadata, metadata["channels"]
        self.pooling, self.has_resize_rule = _get_pooling(metadata), "resize_size" in metadata
        self.has_patch_tokens, self.text_tower = "patch_tokens" in metadata, get_text_tower({"hub": metadata})
        options = {field.name: metadata[field.name] for field in fields(Preprocessing) if field.name in metadata}
        self.preprocessing = Preprocessing(**{"resize_size": metadata["size"]} | options)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(metadata[name]).view(1, 3, 1, 1), persistent=False)
        if self.has_resize_rule:
            # Cached features are keyed by the checksum of the weights, so it must cover all that determines them.
            output = "patch-tokens" if self.has_patch_tokens else self.pooling
            signature = json.dumps([output, options], sort_keys=True).encode()
            self.register_buffer("signature", torch.tensor(list(signature), dtype=torch.uint8))

    def forward(self, images: Tensor, crop: bool = True) -> Tensor:
        """Return the feature maps of `images`: [image, channel, 1, 1], or the patch tokens if `has_patch_tokens`.

        With `crop`, `images` are square and the model's resize rule applies. Otherwise they are stretched whole.
        """
        resize = self.preprocessing.crop_squares if crop else self.preprocessing.stretch_pixels
        pixel_values = (resize(to_unit_range(images)) - self.get_buffer("mean")) / self.get_buffer("std")
        outputs = run_model(self.model, pixel_values)
        if self.has_patch_tokens:
            return arrange_patch_tokens(outputs, self.model.config, self.preprocessing.size)
        return pool_outputs(outputs, self.pooling)[..., None, None]

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> HubModel:
        """Build the architecture that `metadata` describes, with uninitialized weights.

        Only transformers' built-in classes are instantiated, so a checkpoint cannot execute code.
        """
        check_stored_config(metadata["config"])
        try:
            with no_init_weights():
                config = transformers.AutoConfig.for_model(**metadata["config"])
                model = get_model_class(config, _get_pooling(metadata))(config)
        except ImportError as error:
            raise AuxbenchError(
                f"Cannot build the backbone: {summarize_error(error)}. Install the missing package."
            ) from error
        return cls(model, metadata)


def get_text_tower(checkpoint_metadata: Mapping[str, Any]) -> TextEncoder | None:
    """Return the text tower of the backbone whose checkpoint has `checkpoint_metadata`, if any. Nothing is loaded."""
    stored_fields = checkpoint_metadata.get("hub", {}).get("text_tower")
    return TextEncoder(**stored_fields) if stored_fields else None


def detach_text_tower(checkpoint_metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `checkpoint_metadata` for a fine-tuned copy of its backbone, which has left its text tower's space."""
    if not (text_tower := get_text_tower(checkpoint_metadata)):
        return checkpoint_metadata
    stored_fields = replace(text_tower, shares_image_space=False).to_json()
    return checkpoint_metadata | {"hub": checkpoint_metadata["hub"] | {"text_tower": stored_fields}}


def load_hub_model(name: str, patch_tokens: bool = False) -> tuple[HubModel, str | None]:
    """Load the model `name`, a hub ID or a directory. With `patch_tokens`, its feature maps are spatial.

    Returns:
        The backbone, and the hub's commit hash or None for a directory.

    Raises:
        AuxbenchError: The model cannot be read, or its features or preprocessing are not supported.
    """
    log.info("Loading %s", name)
    hint = (
        "--backbone must be a supported transformers image model with safetensors weights. Without network access, "
        "pass a directory that contains one."
    )
    with wrap_load_errors(f"the backbone {name}", hint):
        snapshot = ModelSnapshot.fetch_configs(name)
        return _load_snapshot(snapshot, patch_tokens), snapshot.revision


def _load_snapshot(snapshot: ModelSnapshot, patch_tokens: bool) -> HubModel:
    full_config = transformers.AutoConfig.from_pretrained(snapshot.directory, trust_remote_code=False)
    config, pooling = select_image_encoder(full_config)
    preprocessing = read_preprocessing(snapshot.directory, config.model_type)
    model, size = load_weights(snapshot, get_model_class(config, pooling), config), preprocessing.size
    with torch.no_grad():
        outputs = run_model(model, torch.zeros(1, 3, size, size))
    features = arrange_patch_tokens(outputs, config, size) if patch_tokens else pool_outputs(outputs, pooling)
    metadata = {
        "config": json.loads(model.config.to_json_string(use_diff=False)) | {"_name_or_path": ""},
        "pooling": pooling.value,
        "channels": features.shape[1],
    }
    if patch_tokens:
        metadata["patch_tokens"] = True
    is_dual_encoder = full_config.model_type in DUAL_ENCODER_TYPES and pooling is not Pooling.MEAN
    if is_dual_encoder and (snapshot.revision or (snapshot.directory / TOKENIZER_FILE).is_file()):
        # Only the pooled vector is projected into the joint space.
        metadata["text_tower"] = TextEncoder.from_snapshot(snapshot, shares_image_space=not patch_tokens).to_json()
    return HubModel(model, metadata | asdict(preprocessing))


def _get_pooling(metadata: dict[str, Any]) -> Pooling:
    if "pooling" in metadata:
        return Pooling(metadata["pooling"])
    return Pooling.POOLER if metadata["pooled"] else Pooling.CLASS_TOKEN  # written by 0.2.0
