"""Copies a pretrained backbone into a checkpoint, so that it cannot change and needs no further download."""

import hashlib
import re
from pathlib import Path
from typing import Any

from auxbench.config.common import is_external_network
from auxbench.errors import UsageError
from auxbench.model.nn.backbones import Backbone
from auxbench.model.nn.device import Device
from auxbench.model.nn.hub import load_hub_model
from auxbench.model.runs.checkpoints import BackboneCheckpoint, serialize_weights
from auxbench.runtime.registry import BACKBONES
from auxbench.storage.files import compute_fingerprint, compute_sha256

HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+")
COPIED_METADATA_KEYS = ("image_size", "recipe", "hub", "revision")


def import_backbone(name: str, directory: Path, prefix: str, patch_tokens: bool = False) -> BackboneCheckpoint:
    """Saves the backbone `name` in `directory` as `<prefix>-<fingerprint>`, unless it is there already.

    `name` is a Hugging Face model, a directory that contains one, or a checkpoint file. Raises `UsageError` otherwise.
    With `patch_tokens`, a Hugging Face model gives spatial feature maps.
    """
    backbone, metadata = _load_pretrained(name, patch_tokens)
    metadata |= {"backbone": name, "pretrained": True}
    checksum = hashlib.sha256(serialize_weights(backbone)).hexdigest()
    # A new revision that changes only the model card must not invalidate the methods trained on this backbone.
    identity = {key: value for key, value in metadata.items() if key != "revision"}
    checkpoint = BackboneCheckpoint(directory, f"{prefix}-{compute_fingerprint(identity, checksum)}")
    if not checkpoint.is_complete() or compute_sha256(checkpoint.weights_path) != checksum:
        checkpoint.save(backbone, metadata)
    return checkpoint


def _load_pretrained(name: str, patch_tokens: bool) -> tuple[Backbone, dict[str, Any]]:
    """Returns the backbone, and the metadata from which its architecture can be rebuilt."""
    path = Path(name).expanduser()
    is_checkpoint_path = path.suffix in (".safetensors", ".json")
    if is_checkpoint_path and (source := BackboneCheckpoint(path.parent, path.stem)).is_complete():
        if patch_tokens:
            raise UsageError(f"--patch-tokens needs a Hugging Face model ID or directory, not the checkpoint {name}.")
        if source.needs_code:
            raise UsageError(
                f"{name} needs the code in {source.metadata['backbone']}, so it cannot be imported. Score it with "
                f"`auxbench eval --checkpoint {name} --backbone {source.metadata['backbone']}`."
            )
        backbone = source.load(Device("cpu"))
        metadata = {key: source.metadata[key] for key in COPIED_METADATA_KEYS if key in source.metadata}
        return backbone, metadata | {"network": source.metadata.get("network", source.metadata["backbone"])}
    if name in BACKBONES.list_names() or is_external_network(name):
        raise UsageError(f"--backbone {name} has no weights. Specify a checkpoint that `auxbench train` wrote.")
    if not path.is_dir() and (is_checkpoint_path or not HUB_NAME_PATTERN.fullmatch(name)):
        raise UsageError(f"--backbone {name} is neither a hub model (owner/name), a directory, nor a checkpoint.")
    model, revision = load_hub_model(str(path) if path.is_dir() else name, patch_tokens)
    return model, {"image_size": model.metadata["size"], "hub": model.metadata, "revision": revision}
