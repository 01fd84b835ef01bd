"""Loads user code from `file.py` or `package.module`. A `:Name` suffix selects an attribute other than the default."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
lazy import hashlib

from auxbench.errors import AuxbenchError, UsageError


def _parse_spec(spec: str) -> tuple[str, str]:
    """Splits `spec` into a file path or module name, and an attribute name that may be empty."""
    location, _, attribute = spec.rpartition(":")
    return (location, attribute) if location and attribute.isidentifier() else (spec, "")


def compute_plugin_checksum(spec: str) -> str:
    """Returns a checksum of the file of `spec`, and of its `:Name`. It runs no file, but imports a module."""
    location, attribute = _parse_spec(spec)
    path = Path(location if location.endswith(".py") else str(importlib.import_module(location).__file__))
    return hashlib.sha256(_read_source(path.expanduser()) + attribute.encode()).hexdigest()[:16]


def load_plugin(spec: str, export: str, use_cache: bool = True) -> Any:
    """Imports a user's file or module, and returns one of its attributes.

    Args:
        spec: `file.py` or `package.module`, optionally followed by `:Name`.
        export: The attribute to return if `spec` has no `:Name`.
        use_cache: Whether to reuse the module of a file that has run already.

    Raises:
        UsageError: The file, module or attribute does not exist.
        AuxbenchError: The user's code raised an exception during import.
    """
    location, attribute = _parse_spec(spec)
    attribute = attribute or export
    try:
        if location.endswith(".py"):
            module = _import_file(Path(location).expanduser(), use_cache)
        else:
            module = importlib.import_module(location)
    except AuxbenchError:
        raise
    except Exception as error:  # user code can raise any exception
        if isinstance(error, ModuleNotFoundError) and f"{location}.".startswith(f"{error.name}."):
            raise UsageError(
                f"There is no module {location}. Install its package, or pass the path of a .py file."
            ) from error
        raise AuxbenchError(f"Cannot import {location}. {_describe_error(error)}") from error
    if not hasattr(module, attribute):
        raise UsageError(
            f"{location} has no {attribute}. Define `{export} = YourClass` in it, or pass {location}:YourClass."
        )
    return getattr(module, attribute)


@contextmanager
def wrap_plugin_errors(plugin_class: Callable[..., object]) -> Iterator[None]:
    """Converts an exception to an `AuxbenchError` that names `plugin_class` and the failing line of user code.

    The exception propagates unchanged if `plugin_class` is part of auxbench.
    """
    try:
        yield
    except Exception as error:
        if plugin_class.__module__.startswith("auxbench."):
            raise
        raise AuxbenchError(
            f"{getattr(plugin_class, '__name__', plugin_class)} failed. {_describe_error(error)}"
        ) from error


def _describe_error(error: Exception) -> str:
    """Formats `error` with its innermost traceback frame outside Python, installed libraries and auxbench."""
    library_prefixes = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    message = f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(library_prefixes):
            return f"{frame.filename}, line {frame.lineno}: {message}"
    return message


def _read_source(path: Path) -> bytes:
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Pass the path of an existing .py file.")
    return path.read_bytes()


def _import_file(path: Path, use_cache: bool) -> ModuleType:
    source = _read_source(path)
    module_name = f"auxbench_plugin_{hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]}"
    if use_cache and module_name in sys.modules:
        return sys.modules[module_name]
    module_spec = spec_from_file_location(module_name, path.absolute())
    assert module_spec
    sys.modules.setdefault(module_name, module := module_from_spec(module_spec))
    try:  # compiled from source, because the loader's bytecode cache can miss an edit within the same second
        exec(compile(source, path.absolute(), "exec"), vars(module))
    except BaseException:
        del sys.modules[module_name]
        raise
    return module
