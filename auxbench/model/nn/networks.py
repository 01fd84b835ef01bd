"""Builds the untrained network that a `--backbone` value names: a built-in one, a timm architecture or a user's."""

import copy
import hashlib
import inspect
import re
from collections.abc import Callable
from typing import Any, Self, override

import torch
from torch import Tensor, nn
lazy import timm

from auxbench.config.common import TIMM_PREFIX, is_backbone_file, is_external_network
from auxbench.errors import AuxbenchError, UsageError, get_first_line, make_unknown_name_error
from auxbench.model.nn.backbones import Backbone
from auxbench.runtime.plugins import compute_plugin_checksum, load_plugin, wrap_plugin_errors
from auxbench.runtime.registry import BACKBONES

MIN_LOADED_FRACTION = 0.05  # a smaller part that ignores the seed may be a fixed filter or an identity matrix


def create_backbone(name: str, image_size: int, width: float) -> Backbone:
    """Returns the network `name` for images of side `image_size`, with its channel counts scaled by `width`.

    A file's code runs, so the name of a file must never come from stored data.
    """
    backbone: Backbone = (
        ExternalBackbone(name, image_size, width)
        if is_external_network(name)
        else BACKBONES.load(name)(image_size, width)
    )
    return backbone


def hash_loaded_weights(create_network: Callable[[], nn.Module]) -> str | None:
    """Returns a checksum of the weights that `create_network` loads, or None if it loads none.

    A matrix or filter counts as loaded if it is not constant, and is the same under two seeds.
    """
    weights = []
    for seed in (1, 2):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            weights.append([tensor.detach().cpu() for tensor in create_network().parameters()])
    pairs = [pair for pair in zip(*weights, strict=True) if pair[0].ndim > 1 and pair[0].flatten().diff().any()]
    loaded = [first for first, second in pairs if torch.equal(first, second)]
    if sum(map(torch.numel, loaded)) <= MIN_LOADED_FRACTION * sum(first.numel() for first, _ in pairs):
        return None
    digest = hashlib.sha256()
    for tensor in loaded:
        digest.update(tensor.float().numpy().tobytes())
    return digest.hexdigest()[:16]


class ExternalBackbone(Backbone):
    """Adapts the module that `name` selects, whose output is vectors or feature maps, to `Backbone`."""

    def __init__(self, name: str, image_size: int, width: float) -> None:
        super().__init__(image_size, width)
        self._arguments, self._needs_contiguous = (name, image_size, width), False
        images = torch.zeros(2, 3, image_size, image_size)
        self.network = _build_from_file(*self._arguments) if is_backbone_file(name) else _TimmNetwork(name, images)
        if is_backbone_file(name):
            # Features are cached by the checksum of the weights, which an edit of the evaluation path leaves the same.
            code_checksum = compute_plugin_checksum(name).encode()
            self.register_buffer("code_checksum", torch.tensor(list(code_checksum), dtype=torch.uint8))
        if width != 1 and not isinstance(self.network, Backbone):
            raise UsageError(
                f"Recipe key width is {width:g}, but {name} is not a subclass of Backbone. Remove the key."
            )
        with torch.no_grad():
            self.channels = self.eval()(images).shape[1]
            try:  # `Tensor.view`, which many networks flatten with, fails in the faster channels-last format
                self._try_channels_last(images)
            except RuntimeError:
                self._needs_contiguous = True
        if not any(parameter.requires_grad for parameter in self.train().parameters()):
            raise UsageError(f"--backbone {name} has no parameter to train. Score it with `api.evaluate_model`.")

    @override
    def forward(self, images: Tensor) -> Tensor:
        with wrap_plugin_errors(type(self.network)):
            features = self.network(images.contiguous() if self._needs_contiguous else images)
        if not isinstance(features, Tensor) or features.ndim not in (2, 4) or len(features) != len(images):
            actual = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise UsageError(
                f"--backbone {self._arguments[0]} must return vectors, [image, channel], or feature maps, "
                f"[image, channel, height, width]. For images of shape {list(images.shape)}, it returned {actual}."
            )
        return features if features.ndim == 4 else features[:, :, None, None]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the name and the weights, since another rank has not loaded the user's file yet."""
        return ExternalBackbone, self._arguments, {"weights": self.state_dict(), "training": self.training}

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state["weights"])
        self.train(state["training"])

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        convert = (lambda tensor: fn(tensor).contiguous()) if self._needs_contiguous else fn
        super()._apply(convert, recurse)
        return self

    def _try_channels_last(self, images: Tensor) -> None:
        network = copy.deepcopy(self.network).to(memory_format=torch.channels_last)
        network(images.contiguous(memory_format=torch.channels_last))


class _TimmNetwork(nn.Module):
    """A timm architecture without its classifier. It returns feature maps if it has them, and otherwise vectors."""

    def __init__(self, name: str, sample_images: Tensor) -> None:
        super().__init__()
        architecture, image_size = name.removeprefix(TIMM_PREFIX), sample_images.shape[-1]
        # Other forms of name would make timm read a configuration from the hub or from a directory.
        if not (re.fullmatch(r"\w+", architecture) and timm.is_model(architecture)):
            raise make_unknown_name_error("timm architecture", architecture, timm.list_models())
        config = timm.get_pretrained_cfg(architecture)
        size_arguments: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
        self.model: Any
        try:
            self.model = timm.create_model(architecture, pretrained=False, num_classes=0, **size_arguments).eval()
            with torch.no_grad():
                features = self.model.forward_features(sample_images)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise AuxbenchError(
                f"{name} cannot take images of {image_size} pixels: {get_first_line(error, 200)}. Use another "
                "architecture, or another `auxbench shard --size`."
            ) from error
        is_channels_first = getattr(self.model, "output_fmt", "NCHW") == "NCHW"
        self._has_maps = isinstance(features, Tensor) and features.ndim == 4 and is_channels_first

    @override
    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.model.forward_features(images) if self._has_maps else self.model(images)
        return features


def _build_from_file(name: str, image_size: int, width: float) -> nn.Module:
    with torch.random.fork_rng([]):  # the weights must not depend on whether the file has run before
        exported = load_plugin(name, BACKBONES.export_name)
    if isinstance(exported, nn.Module):  # running the file again initializes a new instance under the current seed
        network = load_plugin(name, BACKBONES.export_name, use_cache=False)
    elif callable(exported):
        with wrap_plugin_errors(exported):
            if inspect.isclass(exported) and issubclass(exported, Backbone):
                network = exported(image_size, width)
            elif "image_size" in inspect.signature(exported).parameters:
                network = exported(image_size=image_size)
            else:
                network = exported()
    else:
        network = exported
    if not isinstance(network, nn.Module):
        raise UsageError(
            f"--backbone {name} must export a torch.nn.Module, or a class or function that builds one, not "
            f"{type(network).__name__}."
        )
    return network
