"""Derives click parameters from config declarations, and defines the flags and output that all commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from auxbench.config.common import SeededConfig
from auxbench.config.options import CountOrAll, Option, OptionField, get_option_fields
from auxbench.storage.remote_path import PathOrUrl, is_url, parse_location

type Callback = Callable[..., None]
type Decorator = Callable[[Callback], Callback]


def add_config_options(config_class: type) -> Decorator:
    """Returns a decorator that adds a flag or an argument for each field of the dataclass `config_class`."""
    # Inheritance puts --seed and --device first, but `--help` should start with the command's specific flags.
    fields = sorted(get_option_fields(config_class).values(), key=lambda field: field.name in ("seed", "device"))
    return _compose_decorators(*map(_make_parameter_decorator, fields))


def print_result(as_json: bool, content: object, text: str) -> None:
    """Prints `content` as JSON if `as_json` is true, and `text` otherwise."""
    click.echo(json.dumps(content, indent=2) if as_json else text)


def _compose_decorators(*decorators: Decorator) -> Decorator:
    def apply_decorators(callback: Callback) -> Callback:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return apply_decorators


def _make_parameter_decorator(field: OptionField) -> Decorator:
    option = field.option
    if field.value_type is bool:
        return click.option(field.flag, is_flag=True, default=field.default, help=option.help)
    attributes: dict[str, Any] = {"type": _get_click_type(field), "required": field.is_required}
    if option.is_positional:
        return click.argument(field.name, nargs=-1 if field.is_repeatable else 1, metavar=option.metavar, **attributes)
    if not field.is_required and field.default not in (None, ()):
        attributes |= {"default": field.default, "show_default": True}
    return click.option(
        field.flag,
        multiple=field.is_repeatable,
        metavar="PATH" if field.value_type == PathOrUrl else option.metavar,
        help=f"{option.format_help()} Repeatable." if field.is_repeatable else option.format_help(),
        **attributes,
    )


def _get_click_type(field: OptionField) -> Any:
    """Returns the converter from command-line text. The config checks ranges, so that errors match the API's."""
    option = field.option
    if option.choices:
        return click.Choice(option.choices, case_sensitive=False)
    if option.registry:
        return _make_name_parser(option)
    if field.value_type is Path:
        return click.Path(
            exists=option.path_kind == "existing",
            file_okay=option.path_kind != "directory",
            dir_okay=option.path_kind != "file",
            path_type=Path,
        )
    if field.value_type == PathOrUrl:
        return _parse_source
    return _parse_count_or_all if field.value_type == CountOrAll else field.value_type


def _make_name_parser(option: Option) -> Callable[[str], str]:
    return lambda name: name if option.is_external(name) else name.lower()


def _parse_source(text: str) -> PathOrUrl:
    """Parses a URL, or a local path that must exist. The path may end in `#COLUMN`, the name of a label column."""
    if is_url(str(text)):
        return parse_location(text)
    if (path := str(text).rpartition("#")[0]) and Path(path).exists():
        return Path(text)
    return Path(str(click.Path(exists=True).convert(text, None, None)))


def _parse_count_or_all(text: str) -> CountOrAll:
    return "all" if str(text).lower() == "all" else int(text)


_add_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
add_common_options = _compose_decorators(
    click.option(
        "--workspace",
        type=click.Path(file_okay=False, path_type=Path),
        default=".",
        envvar="AUXBENCH_WORKSPACE",
        show_envvar=True,
        help="Workspace directory. Default: the current directory.",
    ),
    _add_json_option,
)
# --workspace is accepted and ignored, so that a script can pass it to every command.
add_common_options_without_workspace = _compose_decorators(
    click.option("--workspace", hidden=True, expose_value=False), _add_json_option
)
add_dataset_option = _make_parameter_decorator(get_option_fields(SeededConfig)["dataset"])
add_shards_option = click.option(
    "--shards",
    type=parse_location,
    metavar="ADDRESS",
    envvar="AUXBENCH_SHARDS",
    show_envvar=True,
    help="URL of remote shards, such as s3://bucket/shards. `shard` uploads to it, and other commands read from it.",
)
