"""Validation and serialization of the dataclasses that make up a recipe."""

import json
from dataclasses import fields, is_dataclass
from typing import Annotated, Any

import pydantic

from auxbench.errors import UsageError, make_unknown_name_error

type Table = dict[str, Any]
type Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]

# The metadata of a field that is serialized only if it is not at its default, so that adding it changes no fingerprint.
OMIT_DEFAULT = {"omit_default": True}
# Checkpoint names are fingerprints of the serialized recipe, so these keys must never change.
_SERIALIZED_NAMES = {
    "log_count": "periods",
    "learning_rate": "rate",
    "milestones": "drops",
    "muon_learning_rate": "muon_rate",
    "decay_factor": "factor",
    "decay_count": "stairs",
    "head_learning_rate": "head_rate",
    "batch_size": "batch",
    "train_fraction": "training_share",
    "downscaled_fraction": "shrunk_share",
    "uses_unlabelled": "refines",
}


def serialize_fields(instance: Any) -> Table:
    """Returns the dataclass `instance` as checkpoints store it."""
    content = {}
    for item in fields(instance):
        value = getattr(instance, item.name)
        if not (item.metadata.get("omit_default") and value == item.default):
            content[_SERIALIZED_NAMES.get(item.name, item.name)] = (
                serialize_fields(value) if is_dataclass(value) else value
            )
    return content


def parse_fields[T](dataclass_type: type[T], table: Table, prefix: str) -> T:
    """Converts `table` to a `dataclass_type`. A `UsageError` names the invalid key, after the dotted `prefix`."""
    adapter: pydantic.TypeAdapter[T] = pydantic.TypeAdapter(dataclass_type)
    try:  # only JSON mode builds dataclasses and tuples from plain containers under `strict`
        return adapter.validate_json(json.dumps(table), strict=True, extra="forbid")
    except pydantic.ValidationError as error:
        details = min(error.errors(), key=lambda item: item["type"] == "missing")
        key = ".".join([prefix, *(part for part in details["loc"] if isinstance(part, str))])
        if details["type"] == "missing":
            raise UsageError(f"Recipe key {key} is required.") from error
        if details["type"] == "unexpected_keyword_argument":
            raise make_unknown_key_error(key, list_keys(dataclass_type, prefix)) from error
        raise UsageError(f"Recipe key {key}: {details['msg']}, not {details['input']!r}.") from error


def list_keys(dataclass_type: Any, prefix: str) -> list[str]:
    """Returns the dotted key of every field of `dataclass_type` and of the dataclasses in it, after `prefix`."""
    keys = []
    for item in fields(dataclass_type):
        key = f"{prefix}.{item.name}"
        keys += list_keys(item.type, key) if is_dataclass(item.type) else [key]
        if item.name == "steps":  # `Preset` converts this alternative to steps
            keys.append(f"{prefix}.epochs")
    return keys


def make_unknown_key_error(key: str, valid_keys: list[str]) -> UsageError:
    """Returns the error for the dotted `key`. It suggests first one of `valid_keys` that differs only in its table."""
    if matches := [valid for valid in valid_keys if valid.rpartition(".")[2] == key.rpartition(".")[2]]:
        return UsageError(f"Unknown recipe key {key!r}. Did you mean {matches[0]!r}?")
    return make_unknown_name_error("recipe key", key, valid_keys)
