"""Builds configs from untyped values, such as API keywords and pipeline tables."""

from collections.abc import Callable, Mapping

from auxbench.config.options import get_option_fields
from auxbench.config.validation import validate_value
from auxbench.errors import UsageError, make_unknown_name_error


def parse_config[C](config_class: Callable[..., C], values: Mapping[str, object], table: str | None = None) -> C:
    """Converts each value to its field's type, and constructs the config.

    Args:
        config_class: The config dataclass.
        values: Values by field name. A repeatable option accepts one value or a list, and a path accepts a string.
        table: The pipeline table that `values` came from, for error messages; None for API keywords.

    Returns:
        The validated config.

    Raises:
        UsageError: If a name is unknown, a required option is missing, or a value is invalid.
    """
    fields = get_option_fields(config_class)
    for name in values:
        if name not in fields:
            raise make_unknown_name_error("option", name, fields)
    converted_values = {}
    for name, field in fields.items():
        label = f"In the pipeline, {table}.{field.key}" if table else name
        if name in values:
            value = values[name]
            if field.is_repeatable and not isinstance(value, list | tuple | range):
                value = [] if value is None else [value]
            converted_values[name] = validate_value(field, value, label)
        elif field.is_required:
            raise UsageError(f"{label} is required.")
    return config_class(**converted_values)
