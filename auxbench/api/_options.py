"""Derives the keywords and docstring of an API function from the config of its command."""

import inspect
import re
import textwrap
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate

from auxbench.config.options import OptionField, get_option_fields
from auxbench.config.parsing import parse_config
from auxbench.workspace import Workspace

type WorkspaceLike = Workspace | Path | str
type JsonObject = dict[str, Any]


def open_workspace(workspace: WorkspaceLike) -> Workspace:
    """Returns `workspace` as a `Workspace`."""
    return workspace if isinstance(workspace, Workspace) else Workspace(workspace)


def _describe_parameter(field: OptionField, parameter: inspect.Parameter) -> str:
    # The help text refers to other options by flag, and the API calls them by keyword.
    sentences = [re.sub(r"--([a-z-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", field.option.format_help())]
    if field.option.choices:
        sentences.append(f"One of: {', '.join(field.option.choices)}.")
    if field.is_repeatable and parameter.kind is not parameter.VAR_POSITIONAL:
        sentences.append("Accepts one value or a list.")
    if parameter.default not in (parameter.empty, None, ()):
        sentences.append(f"Default: {parameter.default!r}.")
    return " ".join(sentences)


def document_options[F: Callable[..., Any]](config_class: Callable[..., object]) -> Callable[[F], F]:
    """Returns a decorator that appends an `Args` section, built from the options of `config_class`, to a docstring."""

    def append_args_section(function: F) -> F:
        fields = get_option_fields(config_class)
        lines = [inspect.getdoc(function) or "", "", "Args:"]
        for name, parameter in inspect.signature(function).parameters.items():
            if name == "workspace":
                description = "The workspace directory, or a `Workspace`."
            else:
                description = _describe_parameter(fields[name], parameter)
            lines += textwrap.wrap(
                f"{name}: {description}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
            )
        function.__doc__ = "\n".join(lines)
        return function

    return append_args_section


class AcceptOptions[**P, C]:
    """Decorator that turns `function(workspace, config)` into `function(workspace, /, **options)`.

    The keywords, with their types, defaults and documentation, are the fields of `config_class`.
    """

    def __init__(self, config_class: Callable[P, C]) -> None:
        self._config_class = config_class

    def __call__[R](self, function: Callable[[Workspace, C], R]) -> Callable[Concatenate[WorkspaceLike, P], R]:
        @wraps(function)
        def call_with_options(workspace: WorkspaceLike, /, *arguments: P.args, **options: P.kwargs) -> R:
            if arguments:
                raise TypeError(f"{function.__name__}() takes only the workspace by position. Pass options by keyword.")
            return function(open_workspace(workspace), parse_config(self._config_class, options))

        fields = get_option_fields(self._config_class)
        parameters = [inspect.Parameter("workspace", inspect.Parameter.POSITIONAL_ONLY, annotation=WorkspaceLike)]
        for name, parameter in inspect.signature(self._config_class).parameters.items():
            parameters.append(parameter.replace(annotation=fields[name].annotation))
        call_with_options.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        return document_options(self._config_class)(call_with_options)
