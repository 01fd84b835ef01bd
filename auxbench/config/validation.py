"""Compiles option declarations to pydantic validators, and converts their errors to `UsageError`.

The validators are built with `pydantic_core`, pydantic's validation engine. Importing `pydantic` itself and building
a `TypeAdapter` takes five times as long, which every short command would pay.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any

lazy from pydantic_core import CoreSchema, ErrorDetails, SchemaValidator, ValidationError, core_schema

from auxbench.config.options import CountOrAll, OptionField, get_option_fields
from auxbench.errors import UsageError, make_unknown_name_error
from auxbench.storage.remote_path import PathOrUrl, parse_location


class ValidatedConfig:
    """Base class of config dataclasses. Construction raises `UsageError` if a value violates its option's constraints.

    Subclasses extend `__post_init__` with the checks that involve several options.
    """

    def __post_init__(self) -> None:
        for field in get_option_fields(type(self)).values():
            value = getattr(self, field.name)
            # Defaults are valid, so a command without constrained flags never imports pydantic.
            if field.option.is_constrained and value != field.default:
                validate_value(field, value, field.flag)


def validate_value(field: OptionField, value: object, label: str) -> Any:
    """Converts a value to an option's type, and checks the option's constraints.

    Args:
        field: The option.
        value: The value to convert. For a repeatable option, a sequence of values.
        label: The name of the option in a type error. A constraint error names the flag.

    Returns:
        The converted value.

    Raises:
        UsageError: If `value` has the wrong type or violates a constraint.
    """
    try:
        return _build_validator(field).validate_python(value)
    except ValidationError as error:
        raise _make_usage_error(field, error.errors()[0], label) from error


def _make_usage_error(field: OptionField, details: ErrorDetails, label: str) -> UsageError:
    value = details["input"]
    match details["type"]:
        case "greater_than_equal" | "less_than_equal":
            return UsageError(f"{field.flag} must be from {field.option.format_range()}, not {value}.")
        case "literal_error":
            return make_unknown_name_error(field.flag, value, field.option.choices)
        case _:
            return UsageError(f"{label}: {details['msg']}, not {value!r}.")


@cache
def _build_validator(field: OptionField) -> SchemaValidator:
    schema = _build_type_schema(field)
    if field.option.choices:
        schema = core_schema.chain_schema([schema, core_schema.literal_schema(list(field.option.choices))])
    if field.option.registry:
        schema = core_schema.no_info_after_validator_function(partial(_check_registered_name, field), schema)
    if field.option.predicate:
        schema = core_schema.no_info_after_validator_function(partial(_check_predicate, field), schema)
    if field.is_repeatable:
        schema = core_schema.tuple_schema([schema], variadic_item_index=0)
    return SchemaValidator(core_schema.nullable_schema(schema) if field.is_nullable else schema)


def _build_type_schema(field: OptionField) -> CoreSchema:
    bounds: dict[str, Any] = dict(zip(("ge", "le"), field.option.range or (), strict=False))
    value_type = field.value_type
    if value_type is bool:
        return core_schema.bool_schema()
    if value_type is int:
        return core_schema.int_schema(**bounds)
    if value_type is float:
        return core_schema.float_schema(**bounds)
    if value_type is str:
        return core_schema.no_info_before_validator_function(_convert_path_to_text, core_schema.str_schema())
    if value_type == CountOrAll:
        return core_schema.union_schema([core_schema.int_schema(**bounds), core_schema.literal_schema(["all"])])
    if value_type in (Path, PathOrUrl):
        parse_text = Path if value_type is Path else parse_location
        return core_schema.union_schema(
            [
                core_schema.is_instance_schema(value_type, cls_repr="Path"),
                core_schema.no_info_after_validator_function(parse_text, core_schema.str_schema()),
            ],
            custom_error_type="path_type",
            custom_error_message="Input should be a path or a string",
        )
    raise TypeError(f"Option {field.name} has the unsupported type {value_type}.")


def _convert_path_to_text(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _check_registered_name(field: OptionField, name: str) -> str:
    selects_default = field.is_nullable and not name
    if field.option.registry and not selects_default and not field.option.is_external(name):
        names = field.option.registry.list_names()
        if name not in names:
            raise make_unknown_name_error(field.flag, name, names)
    return name


def _check_predicate(field: OptionField, value: object) -> object:
    if (predicate := field.option.predicate) and not predicate.accepts(value):
        raise UsageError(f"{field.flag} must be {predicate.description}, not {str(value)!r}.")
    return value
