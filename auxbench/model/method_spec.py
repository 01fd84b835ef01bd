"""Resolves a `--method` name, built-in or external, to its class and capabilities."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from auxbench.episodes.protocols import Protocol
from auxbench.errors import UsageError, format_truncated_list, make_unknown_name_error
from auxbench.model.methods import Method
from auxbench.model.nn.layers import check_no_lazy_parameters
from auxbench.runtime.plugins import wrap_plugin_errors
from auxbench.runtime.registry import INPUTS, METHODS
from auxbench.storage.files import compute_fingerprint, compute_sha256

POSITIVE_OPTIONS = ("sharpness", "tim-scale", "c", "inner-steps", "inner-rate")


@dataclass(frozen=True)
class MethodSpec:
    """A method's `name` on the command line, and the `method_class` that it loads."""

    name: str
    method_class: type[Method]

    @classmethod
    def resolve(cls, name: str) -> Self:
        """Loads the method called `name`. This runs external code, so `name` must never come from a stored file."""
        return cls.from_class(METHODS.load(name), name)

    @classmethod
    def from_class(cls, loaded: object, name: str | None = None) -> Self:
        """Returns the spec of the class `loaded`, called `name` or else after the class."""
        name = name or getattr(loaded, "__name__", type(loaded).__name__)
        if not (inspect.isclass(loaded) and issubclass(loaded, Method)):
            raise UsageError(f"--method {name} must be a subclass of auxbench.model.methods.Method, not {loaded!r}.")
        return cls(name, loaded)

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        """Pickles by name, since another rank has not loaded an external method's file yet."""
        return type(self).resolve, (self.name,)

    @property
    def label(self) -> str:
        """The method's name in results and checkpoints, which does not depend on the working directory."""
        return METHODS.get_label(self.name)

    @property
    def is_external(self) -> bool:
        """Whether the method comes from a user's file or module."""
        return METHODS.is_external(self.name)

    @property
    def has_checkpoint(self) -> bool:
        """Whether the method has weights of its own, without which it cannot be evaluated."""
        return self.method_class.needs_training or self.method_class.has_base_classifier

    @property
    def input_names(self) -> tuple[str, ...]:
        """The name of every input that the method requests."""
        return list_input_names(self.method_class)

    @property
    def reads_pool(self) -> bool:
        """Whether any input of the method comes from the pool."""
        return any(INPUTS.load(name).reads_pool for name in self.input_names)

    @property
    def uses_kernels(self) -> bool:
        """Whether the method reads the class similarities that `train --kernel` selects."""
        return "class-kernels" in self.input_names

    @property
    def stage_names(self) -> tuple[str, ...]:
        """The training stages, in order."""
        method_stages = self.method_class.method_stages if self.has_checkpoint else ()
        return (*self.method_class.backbone_stages, *method_stages)

    @cached_property
    def code_checksum(self) -> str:
        """A checksum of the file that defines an external method, or of the model package for a built-in one."""
        if self.is_external:
            return compute_sha256(Path(str(sys.modules[self.method_class.__module__].__file__)))[:16]
        return _compute_package_checksum()

    @property
    def external_code_checksum(self) -> str | None:
        """The checksum that checkpoints depend on. Built-in methods have none, so theirs survive an upgrade."""
        return self.code_checksum if self.is_external else None

    def has_option(self, name: str) -> bool:
        """Returns whether the method declares the option `name`, which is in lower case, with `-` for `_`."""
        return name in map(_normalize_option_name, self.method_class.defaults)

    def get_options(self, overrides: Mapping[str, float]) -> dict[str, float]:
        """Returns every option of the method, with its value in `overrides` if it has one there."""
        values = {_normalize_option_name(name): value for name, value in overrides.items()}
        defaults = self.method_class.defaults
        return {name: float(values.get(_normalize_option_name(name), value)) for name, value in defaults.items()}

    def get_changed_options(self, overrides: Mapping[str, float]) -> dict[str, float]:
        """Returns the options of the method that `overrides` changes from their defaults."""
        defaults = self.method_class.defaults
        return {name: value for name, value in self.get_options(overrides).items() if value != defaults[name]}

    def create_method(
        self, channels: int, base_class_count: int = 0, options: Mapping[str, float] | None = None
    ) -> Method:
        """Instantiates the method for feature maps of `channels` channels and `base_class_count` base classes.

        `options` replace the instance's defaults before its constructor runs, so they may size its layers.
        """
        arguments = (base_class_count,) if self.method_class.has_base_classifier else ()
        with wrap_plugin_errors(self.method_class):
            method = self.method_class.__new__(self.method_class)
            vars(method)["defaults"] = method.defaults | self.get_changed_options(options or {})
            self.method_class.__init__(method, channels, *arguments)
        check_no_lazy_parameters(method)
        return method

    def supports_protocol(self, protocol: Protocol) -> bool:
        """Returns whether the method declares `protocol`, and can be scored under it without leakage."""
        has_leakage = protocol.scores_base_classes and not self.method_class.has_base_classifier
        return self._is_declared(protocol) and not has_leakage

    def check_protocol(self, protocol: Protocol) -> None:
        """Raises `UsageError` unless the method supports `protocol`."""
        if not self._is_declared(protocol):
            supported = format_truncated_list(self.method_class.settings)
            raise UsageError(f"{self.name} does not support --setting {protocol.name}. It supports {supported}.")
        if not self.supports_protocol(protocol):
            raise UsageError(
                f"--setting {protocol.name} scores images of the training classes, and the backbone of {self.name} "
                "trains on all of those. Subclass auxbench.model.methods.meta_inc.MetaInc, which holds them out."
            )

    def _is_declared(self, protocol: Protocol) -> bool:
        return (protocol.method_setting or protocol.name) in self.method_class.settings


def list_input_names(method_class: type[Method]) -> tuple[str, ...]:
    """Returns the name of every input that `method_class` requests."""
    return (*method_class.inputs, "pseudo-shots") if method_class.uses_pool else method_class.inputs


def resolve_options(
    methods: Iterable[MethodSpec], overrides: Mapping[str, float]
) -> dict[MethodSpec, dict[str, float]]:
    """Returns the options of each of `methods`. An entry of `overrides` applies to every method that declares it.

    The keys of `overrides` are in lower case, with `-` for `_`. Raises `UsageError` if no method declares one.
    """
    defaults = {method: method.method_class.defaults for method in methods}
    known_names = dict.fromkeys(_normalize_option_name(name) for options in defaults.values() for name in options)
    for name, value in overrides.items():
        if not known_names:
            raise UsageError(f"No --option is accepted by {format_truncated_list(method.name for method in defaults)}.")
        if name not in known_names:
            raise make_unknown_name_error("--option", name, known_names)
        if value < 0 and any(not method.is_external and method.has_option(name) for method in defaults):
            raise UsageError(f"--option {name} must be 0 or more, not {value:g}.")
        if name in POSITIVE_OPTIONS and value == 0:
            raise UsageError(f"--option {name} must be above 0. At 0, every class has the same logit.")
    return {method: method.get_options(overrides) for method in defaults}


def _normalize_option_name(name: str) -> str:
    return name.lower().replace("_", "-")


@cache
def _compute_package_checksum() -> str:
    return compute_fingerprint([compute_sha256(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])
