"""Exceptions for errors that the user can fix. Each message states the cause and the remedy."""

import difflib
from collections.abc import Iterable


class AuxbenchError(Exception):
    """Reports that an operation cannot be completed. The CLI exits with status 1."""


class UsageError(AuxbenchError):
    """Reports an invalid argument or option value. The CLI exits with status 2."""


class NoPoolError(AuxbenchError):
    """Reports that a method trains on pseudo shots but the level allows none. A pipeline logs it and continues."""


def format_truncated_list(items: Iterable[object], max_count: int = 8) -> str:
    """Joins the first `max_count` of `items` with commas, and appends the number of omitted items."""
    labels = [str(item) for item in items]
    suffix = f" and {len(labels) - max_count:,} more" if len(labels) > max_count else ""
    return ", ".join(labels[:max_count]) + suffix


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> UsageError:
    """Returns the error for an unknown `name` of a `category`, such as "method", with a hint from `valid_names`."""
    choices = list(valid_names)
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {format_truncated_list(choices, 24)}."
    return UsageError(f"Unknown {category} {name!r}. {hint}")


def get_first_line(error: Exception, max_length: int) -> str:
    """Returns the first line of the message of `error`, truncated to `max_length` and without a trailing period."""
    return str(error).strip().partition("\n")[0][:max_length].rstrip(".")
