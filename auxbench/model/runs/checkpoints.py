"""Checkpoints: a safetensors file of weights, and a JSON file of metadata that is written last."""

import shutil
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from auxbench.config.common import is_backbone_file
from auxbench.errors import AuxbenchError, UsageError
from auxbench.model.nn.backbones import Backbone
from auxbench.model.nn.device import Device
from auxbench.model.nn.hub import HubModel
from auxbench.model.nn.networks import create_backbone
from auxbench.runtime.plugins import compute_plugin_checksum
from auxbench.storage.files import (
    compute_sha256,
    read_json,
    remove_partial_files,
    wrap_read_errors,
    write_atomically,
    write_json,
)


@dataclass(frozen=True)
class Checkpoint:
    """The files in `directory` whose stem is `name`. They need not exist yet."""

    directory: Path
    name: str

    @property
    def weights_path(self) -> Path:
        """The safetensors file."""
        return self.directory / f"{self.name}.safetensors"

    @property
    def metadata_path(self) -> Path:
        """The JSON file."""
        return self.directory / f"{self.name}.json"

    @property
    def resume_path(self) -> Path:
        """The training state of an unfinished run."""
        return self.directory / f"{self.name}.resume.pt"

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The recipe, data fingerprint and history of the training that produced the weights."""
        return read_json(self.metadata_path)

    @property
    def checksum(self) -> str:
        """The SHA-256 that the weights had when they were saved."""
        return str(self.metadata["sha256"])

    def is_complete(self) -> bool:
        """Returns whether both the weights and the metadata exist."""
        return self.metadata_path.exists() and self.weights_path.exists()

    def is_intact(self) -> bool:
        """Returns whether it is complete, and the weights match their checksum."""
        return self.is_complete() and compute_sha256(self.weights_path) == self.checksum

    def save(self, network: nn.Module, metadata: dict[str, Any]) -> None:
        """Writes the weights of `network` and `metadata`, and deletes the resume state."""
        remove_partial_files(self.directory, self.name)
        with write_atomically(self.weights_path) as partial_path:
            partial_path.write_bytes(serialize_weights(network))
        write_json(self.metadata_path, {"sha256": compute_sha256(self.weights_path), **metadata})
        self.resume_path.unlink(missing_ok=True)

    def update_metadata(self, values: dict[str, Any]) -> None:
        """Adds `values` to the stored metadata."""
        self.metadata.update(values)
        write_json(self.metadata_path, self.metadata)

    def copy_from(self, source: Checkpoint) -> None:
        """Replaces the weights and the metadata with those of `source`."""
        with write_atomically(self.weights_path) as partial_path:
            shutil.copyfile(source.weights_path, partial_path)
        write_json(self.metadata_path, source.metadata)

    def restore_weights(self, network: nn.Module, device: Device, strict: bool = True) -> None:
        """Loads the weights into `network`, and moves it to `device` in evaluation mode.

        Without `strict`, `network` may have further weights. Raises `AuxbenchError` if the file is corrupt or does not
        match `network`.
        """
        if not self.is_intact():
            raise AuxbenchError(
                f"{self.weights_path} is corrupt or missing. Delete it and rerun the command that created it."
            )
        try:
            network.load_state_dict(safetensors.torch.load_file(self.weights_path), strict=strict)
        except RuntimeError as error:
            raise AuxbenchError(
                f"The weights in {self.weights_path} do not match the parameters of {type(network).__name__}. "
                "Run `auxbench train` again with the current code."
            ) from error
        device.move_module(network.eval())


@dataclass(frozen=True)
class BackboneCheckpoint(Checkpoint):
    """The weights of a backbone. Its metadata describes the architecture.

    Attributes:
        backbone_files: The files that the user named with `--backbone`. No other file is ever run to load it.
    """

    backbone_files: tuple[str, ...] = field(default=(), compare=False)

    @property
    def needs_code(self) -> bool:
        """Whether its network is defined in a user's file."""
        return is_backbone_file(self._network_name)

    @property
    def _network_name(self) -> str:
        return "" if "hub" in self.metadata else str(self.metadata.get("network", self.metadata.get("backbone")))

    def check_code(self) -> None:
        """Raises `UsageError` if its network is defined in a file that is not among `backbone_files`."""
        self._find_network()

    def _find_network(self) -> str:
        name = self._network_name
        if not self.needs_code:
            return name
        files = list(filter(is_backbone_file, self.backbone_files))
        for file in files:
            if compute_plugin_checksum(file) == self.metadata.get("backbone_code"):
                return file
        if files:
            raise UsageError(
                f"{self.name} was trained with {name}, and the code in {', '.join(files)} differs from it. Pass the "
                "file as it was then, or run `auxbench train` again."
            )
        raise UsageError(
            f"{self.name} was trained with the network in {name}, and a checkpoint never runs code. Pass that file "
            f"to `auxbench eval`: --backbone {name}."
        )

    @property
    def image_size(self) -> int:
        """The input size that the backbone was built for."""
        return int(self.metadata["image_size"])

    @property
    def is_pretrained(self) -> bool:
        """Whether it was imported, so that its training data is unknown."""
        return bool(self.metadata.get("pretrained"))

    def load(self, device: Device) -> Backbone:
        """Returns the backbone on `device`, in evaluation mode."""
        metadata = self.metadata
        with wrap_read_errors(self.metadata_path, "Specify a backbone checkpoint that auxbench wrote."):
            if "hub" in metadata:
                backbone: Backbone = HubModel.from_metadata(metadata["hub"])
            else:
                backbone = create_backbone(self._find_network(), self.image_size, metadata["recipe"]["width"])
        self.restore_weights(backbone, device)
        return backbone


class MethodCheckpoint(Checkpoint):
    """The weights of a method, which are valid only with the backbone that they were trained on."""

    @property
    def base_classes(self) -> list[str]:
        """The classes of its base classifier, if it has one."""
        return list(self.metadata.get("base_classes", ()))

    @property
    def options(self) -> dict[str, float]:
        """The options that `train --option` changed from the method's defaults."""
        return dict(self.metadata.get("options", {}))


@dataclass(frozen=True)
class TrainedModel:
    """A `backbone` checkpoint and, for a method with weights, the `method` checkpoint that belongs to it."""

    backbone: BackboneCheckpoint
    method: MethodCheckpoint | None = None

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The backbone's checkpoint, then the method's."""
        return [self.backbone, self.method] if self.method else [self.backbone]

    @property
    def method_checkpoint_name(self) -> str | None:
        """The name of the method's checkpoint, if there is one."""
        return self.method.name if self.method else None

    @property
    def base_classes(self) -> list[str]:
        """The classes of the method's base classifier, if it has one."""
        return self.method.base_classes if self.method else []

    def list_new_checkpoints(self, previous: TrainedModel | None) -> list[Checkpoint]:
        """Returns its checkpoints that `previous`, the model that it was trained from, does not have."""
        inherited = previous.checkpoints if previous else []
        return [checkpoint for checkpoint in self.checkpoints if checkpoint not in inherited]

    def is_complete(self) -> bool:
        """Returns whether all of its checkpoints exist."""
        return all(checkpoint.is_complete() for checkpoint in self.checkpoints)


def serialize_weights(network: nn.Module) -> bytes:
    """Returns the state of `network` in safetensors format."""
    tensors, addresses = {}, set()
    for name, tensor in network.state_dict().items():
        address = tensor.untyped_storage().data_ptr()  # safetensors refuses tied weights unless they are copied
        tensors[name] = (tensor.clone() if address in addresses else tensor).cpu().contiguous()
        addresses.add(address)
    return safetensors.torch.save(tensors)
