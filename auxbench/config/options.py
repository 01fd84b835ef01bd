"""Option declarations, from which command-line flags, API keywords and pipeline keys are derived.

A config field declares an option as `name: Annotated[type, Option(...)] = default`. This module imports only the
standard library and light auxbench modules, because `auxbench --help` loads it.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, Field, dataclass, fields
from functools import cache, reduce
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAliasType, get_args, get_origin, get_type_hints

from auxbench.runtime.registry import Registry

CountOrAll = int | Literal["all"]


class Predicate(NamedTuple):
    """A constraint that is neither a range nor a list of choices.

    Attributes:
        description: The accepted values, worded to complete "--flag must be ...".
        accepts: Returns whether a value satisfies the constraint.
    """

    description: str
    accepts: Callable[[Any], object]


def _return_false(value: str) -> bool:
    return False


@dataclass(frozen=True)
class Option:
    """The help text and constraints of an option. The constraints of a tuple field apply to each item.

    Attributes:
        help: Description for `--help` and API docstrings. If the default is None, it says what that selects.
        range: Inclusive minimum and maximum of a number.
        choices: The accepted names.
        registry: The registry whose entries are the accepted names.
        is_external: Returns whether a value is a path, module or hub ID, and so is not looked up in `registry`.
        runs_code: Returns whether a value can execute code. A pipeline file may not set such a value.
        predicate: Any other constraint.
        path_kind: What the command line requires of a `Path`: that it exists, or, if it exists, that it is a file
            or a directory.
        metavar: Placeholder for the value in `--help`.
        is_positional: Whether the command line takes the value as an argument instead of a flag.
        opposite: The field name of the flag that negates this one. Setting either in a pipeline unsets the other.
    """

    help: str
    _: KW_ONLY
    range: tuple[float, float] | None = None
    choices: Sequence[str] = ()
    registry: Registry | None = None
    is_external: Callable[[str], bool] = _return_false
    runs_code: Callable[[str], bool] = _return_false
    predicate: Predicate | None = None
    path_kind: Literal["existing", "file", "directory"] | None = None
    metavar: str | None = None
    is_positional: bool = False
    opposite: str | None = None

    @property
    def is_constrained(self) -> bool:
        """Whether the option restricts values beyond their type."""
        return bool(self.range or self.choices or self.registry or self.predicate)

    def format_range(self) -> str:
        """Returns the range as text, such as `1 to 1,000`, or an empty string if there is none."""
        return f"{self.range[0]:,} to {self.range[1]:,}" if self.range else ""

    def format_help(self) -> str:
        """Returns the help text, followed by the range if there is one."""
        return f"{self.help} Range: {self.format_range()}." if self.range else self.help


@dataclass(frozen=True, eq=False)  # hashed by identity, so that it is a cheap cache key
class OptionField:
    """A config field with its type annotation resolved.

    Attributes:
        name: The field name, which is also the API keyword.
        annotation: The field's type, without the `Option`.
        default: The default value, or `dataclasses.MISSING`.
        option: The help text and constraints.
    """

    name: str
    annotation: Any
    default: Any
    option: Option

    @property
    def key(self) -> str:
        """The pipeline key, such as `min-images`."""
        return self.name.replace("_", "-")

    @property
    def flag(self) -> str:
        """The command-line flag, such as `--min-images`."""
        return f"--{self.key}"

    @property
    def is_required(self) -> bool:
        """Whether the field has no default."""
        return self.default is MISSING

    @property
    def is_repeatable(self) -> bool:
        """Whether the field holds a tuple of values."""
        return get_origin(self.annotation) is tuple

    @property
    def is_nullable(self) -> bool:
        """Whether the field accepts None."""
        return isinstance(self.annotation, UnionType) and NoneType in get_args(self.annotation)

    @property
    def value_type(self) -> Any:
        """The type of one value: the annotation without `tuple[..., ...]` or `| None`."""
        if self.is_repeatable:
            return get_args(self.annotation)[0]
        if self.is_nullable:
            return reduce(operator.or_, (member for member in get_args(self.annotation) if member is not NoneType))
        return self.annotation


def get_option_fields(config_class: Any) -> Mapping[str, OptionField]:
    """Returns the options that the dataclass `config_class` declares, by field name and in field order."""
    return _resolve_fields(config_class)


@cache
def _resolve_fields(config_class: Any) -> Mapping[str, OptionField]:
    annotations = get_type_hints(config_class, include_extras=True)
    return {field.name: _resolve_field(field, annotations[field.name]) for field in fields(config_class)}


def _resolve_field(field: Field[Any], annotated: Any) -> OptionField:
    annotation, option = get_args(annotated.__value__ if isinstance(annotated, TypeAliasType) else annotated)
    return OptionField(field.name, annotation, field.default, option)
