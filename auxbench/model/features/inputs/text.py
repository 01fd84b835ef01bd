"""The `text` input."""

from functools import lru_cache
from typing import Any, override

import torch
from torch import Tensor

from auxbench.episodes.sampler import Episodes
from auxbench.model.features.inputs.class_names import ClassNamesProvider
from auxbench.model.features.store import FeatureSource
from auxbench.model.nn.device import Device
from auxbench.model.nn.hub import HubModel
from auxbench.model.nn.hub.prompts import PROMPT_TEMPLATE
from auxbench.model.nn.hub.text_encoder import TextEncoder, resolve_text_encoder
from auxbench.storage.files import compute_fingerprint


class TextProvider(ClassNamesProvider):
    """Supplies the unit embedding of each way's prompt and, in incremental episodes, those of the base classes."""

    uses_text_model = True

    @override
    def load(self, features: FeatureSource, batch: Episodes, batch_range: slice) -> dict[str, Any]:
        context, device = self.context, features.device
        text_tower = features.backbone.text_tower if isinstance(features.backbone, HubModel) else None
        encoder = context.text_encoder or resolve_text_encoder(context.text_model, text_tower)
        embeddings = _embed_prompts(encoder, self.class_names + self.base_class_names, device)
        values = {
            "text": embeddings[device.to_device(torch.tensor(batch.classes))],
            "text_shares_image_space": encoder.shares_image_space,
        }
        if self.base_class_names:
            values["base_text"] = embeddings[len(self.class_names) :].clone()
        return values

    @override
    def compute_fingerprint(self) -> str:
        encoder = self.context.text_encoder
        return compute_fingerprint(super().compute_fingerprint(), PROMPT_TEMPLATE, encoder and encoder.fingerprint)


@lru_cache(maxsize=4)  # training creates a provider for every few steps
def _embed_prompts(encoder: TextEncoder, names: tuple[str, ...], device: Device) -> Tensor:
    return device.to_device(encoder.embed_texts([PROMPT_TEMPLATE.format(name) for name in names], device))


INPUT = TextProvider
