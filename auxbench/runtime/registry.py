"""Plug-in registries. Each module of a registry's package is one entry, so adding an entry changes no other file."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, override

from auxbench.errors import make_unknown_name_error
from auxbench.runtime import plugins

PACKAGE_ROOT = Path(__file__).parents[1]


@cache  # entries are loaded on hot paths, such as once per training step
def _list_module_names(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(PACKAGE_ROOT.joinpath(*package.split(".")))])]


@dataclass(frozen=True)
class Registry:
    """The modules of one package, named with `-` for `_`. A module whose name starts with `_` is not an entry.

    Attributes:
        kind: What an entry is called in error messages.
        package: The dotted name of the package, relative to `auxbench`.
        export_name: The attribute that every entry's module defines.
        model_package: A second package, inside `model`, for the entries that need torch.
    """

    kind: str
    package: str
    export_name: str
    model_package: str | None = None

    def _map_names_to_modules(self) -> dict[str, str]:
        return {
            name.replace("_", "-"): f"auxbench.{package}.{name}"
            for package in filter(None, (self.package, self.model_package))
            for name in _list_module_names(package)
            if not name.startswith("_")
        }

    def list_names(self) -> list[str]:
        """Returns the sorted entry names. It imports no module, so that `--help` does not import torch."""
        return sorted(self._map_names_to_modules())

    def check_name(self, name: str) -> None:
        """Raises UsageError if there is no entry called `name`."""
        if name not in self.list_names():
            raise make_unknown_name_error(self.kind, name, self.list_names())

    def load(self, name: str) -> Any:
        """Imports the entry `name` and returns its exported object."""
        self.check_name(name)
        module = importlib.import_module(self._map_names_to_modules()[name])
        return getattr(module, self.export_name)


class OpenRegistry(Registry):
    """A registry that also accepts a user's file or module.

    Loading one executes its code, so load only names that the user passed, never names read from stored files.
    """

    def is_external(self, name: str) -> bool:
        """Returns whether `name` refers to a user's file or module and not to a built-in entry."""
        return "." in name or ":" in name

    def get_label(self, name: str) -> str:
        """Returns the label of `name` in results.

        It does not depend on the working directory, and a user's file never gets the label of a built-in entry.
        """
        return Path(name).name

    @override
    def check_name(self, name: str) -> None:
        if not self.is_external(name):
            super().check_name(name)

    @override
    def load(self, name: str) -> Any:
        return plugins.load_plugin(name, self.export_name) if self.is_external(name) else super().load(name)


@dataclass(frozen=True)
class TomlRegistry:
    """The TOML files of `directory`, relative to the `auxbench` package, by stem."""

    directory: str

    def list_names(self) -> list[str]:
        """Returns the sorted entry names."""
        return sorted(path.stem for path in (PACKAGE_ROOT / self.directory).glob("*.toml"))

    def get_path(self, name: str) -> Path:
        """Returns the file of the entry `name`."""
        return PACKAGE_ROOT / self.directory / f"{name}.toml"


SIMILARITIES = Registry("similarity", "taxonomy.similarity", "SIMILARITY", "model.nn.similarity")
LAYOUTS = Registry("layout", "sources.layouts", "detect_layout")
BACKBONES = Registry("backbone", "model.nn.backbones", "BACKBONE")
METHODS = OpenRegistry("method", "model.methods", "METHOD")
PROTOCOLS = Registry("setting", "episodes.protocols", "PROTOCOL")
INPUTS = Registry("method input", "model.features.inputs", "INPUT")
TRAINING_DATA = Registry("training data", "model.runs.training_data", "compute_data_fingerprint")
OBJECTIVES = OpenRegistry("objective", "model.training.objectives", "OBJECTIVE")
STAGES = Registry("training stage", "model.training.stages", "STAGE")
PRESETS = TomlRegistry("model/training/presets")
