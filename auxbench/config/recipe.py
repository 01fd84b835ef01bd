"""Reads the value of `--recipe`, and converts it to one line of TOML that configs, histories and results can hold."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from auxbench.errors import UsageError, get_first_line
from auxbench.storage.files import wrap_read_errors

MAX_RECIPE_BYTES = 1 << 16
MAX_KEY_DEPTH = 3  # stage.schedule.key


def is_recipe_file(recipe: str) -> bool:
    """Returns whether `recipe` is a path, rather than comma-separated `KEY=VALUE` assignments."""
    return "=" not in recipe or recipe.lower().endswith(".toml")


def read_recipe(recipe: str) -> dict[str, Any]:
    """Returns the table in `recipe`: a TOML file, or the content of an inline TOML table."""
    if not is_recipe_file(recipe):
        try:
            table: dict[str, Any] = tomllib.loads(f"recipe = {{{recipe}}}")["recipe"]
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            reason = get_first_line(error, 200).partition(" (at ")[0]
            raise UsageError(
                f"--recipe {recipe!r} is not valid TOML: {reason}. Separate keys with commas and quote strings, as in "
                "'backbone.width=2, backbone.schedule.shape=\"cosine\"'."
            ) from error
        return table
    path = Path(recipe).expanduser()
    with wrap_read_errors(path, "--recipe must be a UTF-8 TOML file, or KEY=VALUE.", RecursionError):
        with path.open("rb") as stream:
            content = stream.read(MAX_RECIPE_BYTES + 1)
        if len(content) > MAX_RECIPE_BYTES:
            raise ValueError(f"it exceeds {MAX_RECIPE_BYTES >> 10} KiB")
        return tomllib.loads(content.decode("utf-8-sig"))


def format_recipe(table: Mapping[str, Any]) -> str:
    """Returns `table` as sorted `dotted.key=value` assignments, which `read_recipe` parses."""
    return ", ".join(sorted(_iterate_assignments(table, ())))


def _iterate_assignments(table: Mapping[str, Any], parents: tuple[str, ...]) -> Iterator[str]:
    for name, value in table.items():
        keys = (*parents, name.lower().replace("-", "_"))
        dotted_key = ".".join(keys)
        if len(keys) > MAX_KEY_DEPTH or not re.fullmatch(r"\w+", keys[-1], re.ASCII):
            raise UsageError(f"Unknown recipe key {dotted_key!r}. Keys have the form backbone.schedule.learning_rate.")
        if isinstance(value, dict):
            yield from _iterate_assignments(value, keys)
            continue
        try:
            yield f"{dotted_key}={json.dumps(value, allow_nan=False, ensure_ascii=False)}"
        except (TypeError, ValueError) as error:
            raise UsageError(f"Recipe key {dotted_key} cannot be {value}. Use a finite number or a string.") from error
