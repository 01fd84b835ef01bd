"""Selects the text model behind a method's `text` input, and checks that it suits the method."""

from collections.abc import Sequence
from typing import Any

from auxbench.config.common import is_pretrained
from auxbench.config.training import TrainConfig
from auxbench.errors import UsageError
from auxbench.model.method_spec import MethodSpec
from auxbench.model.nn.hub import get_text_tower
from auxbench.model.nn.hub.text_encoder import TextEncoder, resolve_text_encoder
from auxbench.model.nn.similarity.text import resolve_similarity_encoder
from auxbench.model.runs.checkpoints import TrainedModel
from auxbench.runtime.progress import log
from auxbench.runtime.registry import SIMILARITIES
from auxbench.storage.files import wrap_read_errors

SUGGESTED_BACKBONE = "google/siglip2-base-patch16-224"
_METADATA_KEY = "text_encoder"


def needs_text_encoder(method: MethodSpec, kernels: Sequence[str]) -> bool:
    """Returns whether `method` has the `text` input, or uses a text similarity among its `kernels`."""
    has_text_kernel = method.uses_kernels and any(SIMILARITIES.load(name).uses_text_model for name in kernels)
    return has_text_kernel or "text" in method.input_names


def select_text_encoder(
    method: MethodSpec, text_model: str | None, model: TrainedModel | None, kernels: Sequence[str] = ()
) -> TextEncoder | None:
    """Returns the text encoder of `method`, or None if it needs none.

    Args:
        method: The method.
        text_model: The value of `--text-model`.
        model: The checkpoints, or None if the features come from elsewhere. A trained method keeps its text encoder.
        kernels: The values of `train --kernel`.

    Raises:
        UsageError: `text_model` differs from the one in training, or the method needs a text tower and has none.
        AuxbenchError: The text model cannot be loaded.
    """
    if not needs_text_encoder(method, kernels):
        return None
    encoder = _find_encoder(method, text_model, model)
    encoder.check_model()
    return encoder


def _find_encoder(method: MethodSpec, text_model: str | None, model: TrainedModel | None) -> TextEncoder:
    text_tower = get_text_tower(model.backbone.metadata) if model else None
    if trained_encoder := _read_trained_encoder(model):
        encoder = resolve_text_encoder(text_model, trained_encoder)
        if encoder.fingerprint != trained_encoder.fingerprint:
            raise UsageError(
                f"{method.name} was trained with the text model {trained_encoder.name}, not with {text_model} as it "
                "is now. Omit --text-model, or pass it to `auxbench train`."
            )
        return encoder
    if "text" not in method.input_names:
        return resolve_similarity_encoder(text_model)
    if not method.method_class.needs_text_tower:
        return resolve_text_encoder(text_model, text_tower)
    if not (model and text_tower):
        raise _make_text_tower_error(method, model.backbone.metadata["backbone"] if model else None)
    if not (encoder := resolve_text_encoder(text_model, text_tower)).shares_image_space:
        if text_tower.shares_image_space or "patch_tokens" in model.backbone.metadata["hub"]:
            flag = "--text-model" if text_tower.shares_image_space else "--patch-tokens"
            cause, hint = f"under {flag}", f"Remove {flag}"
        else:
            cause, hint = "after fine-tuning", "Use the original model as the backbone"
        raise UsageError(
            f"{method.name} compares image features with text embeddings, but {cause} they are in different spaces. "
            f"{hint}."
        )
    return encoder


def describe_text_encoder(
    method: MethodSpec, text_model: str | None, model: TrainedModel | None, kernels: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns the entry that a checkpoint of `method` needs in its identity, which is empty if it needs no encoder.

    The arguments are those of `select_text_encoder`. `model` is the result of the previous stage.
    """
    encoder = select_text_encoder(method, text_model, model, kernels)
    return {_METADATA_KEY: encoder.to_json()} if encoder else {}


def check_text_options(method: MethodSpec, config: TrainConfig) -> None:
    """Raises `AuxbenchError` if `method` could not get its `text` input after the training that `config` requests."""
    has_pretrained_backbone = bool(config.backbone and is_pretrained(config.backbone))
    if method.method_class.needs_text_tower and not has_pretrained_backbone:
        raise _make_text_tower_error(method, config.backbone)
    if "text" in method.input_names and method.has_checkpoint:
        if config.text_model or not has_pretrained_backbone:
            resolve_text_encoder(config.text_model, None).check_model()
    elif method.uses_kernels:
        if not select_text_encoder(method, config.text_model, None, config.kernel) and config.text_model:
            raise UsageError(f"{method.name} uses --text-model only with --kernel text. Add that, or remove it.")
    elif config.text_model:
        log.warning("%s learns nothing from text, so --text-model applies only to `auxbench eval`", method.name)


def _read_trained_encoder(model: TrainedModel | None) -> TextEncoder | None:
    if not (model and model.method and _METADATA_KEY in model.method.metadata):
        return None
    with wrap_read_errors(model.method.metadata_path, "Delete it and run `auxbench train` again."):
        return TextEncoder(**model.method.metadata[_METADATA_KEY])


def _make_text_tower_error(method: MethodSpec, backbone_name: str | None) -> UsageError:
    subject = f"the backbone {backbone_name}" if backbone_name else "this backbone"
    return UsageError(
        f"{method.name} compares image features with text embeddings, but {subject} has no text tower. Run `auxbench "
        f"train` with a CLIP or SigLIP model, such as `--backbone {SUGGESTED_BACKBONE}`. A model directory needs its "
        "tokenizer.json."
    )
