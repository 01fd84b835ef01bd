"""The options of `report` that select results."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath
from typing import Any

from auxbench.config.report import CONDITION_PATTERN, ReportConfig
from auxbench.errors import UsageError, make_unknown_name_error
from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.terms import get_backbone_name, get_level, get_preset

type _Filter = Callable[[ResultRecord], bool]

# The value that each option compares. None means that the option does not apply to the result, which is then kept.
_VALUE_GETTERS: dict[str, Callable[[ResultRecord], object]] = {
    "dataset": lambda record: record.dataset,
    "split": lambda record: record.split,
    "setting": lambda record: record.setting,
    "method": lambda record: record.method,
    "ways": lambda record: record.ways,
    "shots": lambda record: record.shots,
    "level": get_level,
    "preset": get_preset,
    "backbone": lambda record: get_backbone_name(record) or "",
}


def filter_records(records: Sequence[ResultRecord], config: ReportConfig) -> tuple[list[ResultRecord], Counter[str]]:
    """Returns the `records` that pass the filters of `config`, and the number of the others for each reason.

    Raises:
        UsageError: A filter names a value or a key that none of `records` has.
    """
    filters = _build_filters(records, config) if records else {}
    selected_records = []
    omitted_counts: Counter[str] = Counter()
    for record in records:
        if reason := next((reason for reason, accepts in filters.items() if not accepts(record)), None):
            omitted_counts[reason] += 1
        else:
            selected_records.append(record)
    return selected_records, omitted_counts


def resolve_name(flag: str, name: object, known_names: Collection[object]) -> object:
    """Returns the one of `known_names` that `name` denotes. Case, and the directory of a file, may differ.

    Raises:
        UsageError: There is none. The message names `flag`.
    """
    names_by_text = {PurePath(str(known)).name.lower(): known for known in sorted(known_names, key=str)}
    names_by_text |= {str(known).lower(): known for known in known_names} | {str(known): known for known in known_names}
    for text in (str(name), str(name).lower(), PurePath(str(name)).name.lower()):
        if text in names_by_text:
            return names_by_text[text]
    error = make_unknown_name_error(flag, str(name), sorted(map(str, known_names)))
    raise UsageError(f"No result matches. {error}")


def _build_filters(records: Sequence[ResultRecord], config: ReportConfig) -> dict[str, _Filter]:
    """Returns the filters of `config`, by the reason that they give for omitting a result."""
    filters: dict[str, _Filter] = {}
    for option, get_value in _VALUE_GETTERS.items():
        known_values = set(map(get_value, records)) - {None, ""}
        if (requested := getattr(config, option)) and (known_values or option == "backbone"):
            values = {resolve_name(f"--{option}", value, known_values) for value in requested}
            filters[f"not selected by --{option}"] = _make_value_filter(get_value, values)
    if config.is_paper_layout and not config.split:
        filters["the paper layout shows validation results only with --split val"] = lambda record: (
            record.split == "test"
        )
    if min_count := config.min_episodes:
        filters[f"fewer than {min_count:,} episodes"] = lambda record: (
            record.has_sessions or record.episodes >= min_count
        )
    if config.exclude:
        known_names = {name for record in records for name in (record.method, record.result_id)}
        excluded = {resolve_name("--exclude", name, known_names) for name in config.exclude}
        filters["listed in --exclude"] = lambda record: excluded.isdisjoint((record.method, record.result_id))
    conditions: dict[tuple[str, str], list[str]] = defaultdict(list)
    for condition in config.where:
        [(key, operator, text)] = re.findall(f"^{CONDITION_PATTERN}$", condition)
        conditions[_normalize_key(key), operator].append(text)
    for (key, operator), texts in conditions.items():
        reason = f"not selected by --where {key}{operator}{' or '.join(texts)}"
        filters[reason] = _make_condition_filter(records, key, texts, is_negated=operator == "!=")
    return filters


def _make_value_filter(get_value: Callable[[ResultRecord], object], values: set[object]) -> _Filter:
    return lambda record: get_value(record) in (None, *values)


def _make_condition_filter(records: Sequence[ResultRecord], key: str, texts: list[str], is_negated: bool) -> _Filter:
    contents = {record.file: _flatten_keys(record.model_dump(exclude={"confusions"})) for record in records}
    resolve_name("--where key", key, {known_key for content in contents.values() for known_key in content})
    values = [*texts, *map(_parse_value, texts)]

    def accepts(record: ResultRecord) -> bool:
        content = contents[record.file]
        if key.startswith("options.") and key not in content:  # the option belongs to another method
            return True
        return (content.get(key) in values) != is_negated

    return accepts


def _flatten_keys(content: dict[str, Any], prefix: str = "") -> dict[str, object]:
    """Returns the values in the nested `content` by dotted key."""
    values: dict[str, object] = {}
    for name, value in content.items():
        key = prefix + _normalize_key(name)
        values |= _flatten_keys(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return values


def _normalize_key(key: str) -> str:
    return key.lower().replace("-", "_")


def _parse_value(text: str) -> object:
    """Parses a number, `true`, `false`, `null` or `none` in any case. Other text is returned as it is."""
    if text.lower() == "none":
        return None
    for parse in (float, json.loads):
        try:
            return parse(text.lower())
        except ValueError:
            continue
    return text
