"""`compare`: the paired difference between two result files."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from auxbench.config.report import ReportConfig
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.model.evaluation.records import ResultRecord
from auxbench.numerics.intervals import compute_mean_and_ci95
from auxbench.report.names import METHOD_NAMES, format_method_notes
from auxbench.report.pairing import read_paired_result
from auxbench.report.terms import format_leak_status, format_shots
from auxbench.storage.files import sanitize_file_stem
from auxbench.workspace import Workspace
lazy from auxbench.report.selection import list_result_paths, select_results

_PAIRING_KEYS = ("split", "sampling", "ways", "shots", "queries", "episodes", "seed", "imbalance", "hard")
_SUMMARY_KEYS = (
    "file",
    "dataset",
    "method",
    "setting",
    "level",
    "accuracy",
    "ci95",
    "pretrained",
    "trained_on",
    "outside_knowledge",
    "is_leak_free",
)


def compare_results(workspace: Workspace, first: str, second: str) -> dict[str, Any]:
    """Computes the paired difference in accuracy, `first` - `second`, over episodes (or images, under `sessions`).

    Args:
        workspace: The workspace whose `results/` is searched.
        first: The path of a result file, part of a file name in `results/`, or a name as a table shows it, such
            as `my_method.py` or `ridge, my-net, 1-shot`. An outdated or superseded result is the last choice.
        second: The result to subtract, in the same form.

    Returns:
        The JSON output of `compare`.

    Raises:
        UsageError: A name does not identify exactly one result.
        AuxbenchError: A file is not a result record, or the two results have different episodes.
    """
    first_record, second_record = (read_paired_result(_find_result_path(workspace, name)) for name in (first, second))
    _check_same_episodes(first_record, second_record)
    differences = np.array(first_record.sample_accuracies) - np.array(second_record.sample_accuracies)
    mean_difference, ci95 = compute_mean_and_ci95(differences)
    return {
        "first": _summarize_result(first_record),
        "second": _summarize_result(second_record),
        **{key: getattr(first_record, key) for key in _PAIRING_KEYS},
        "difference": mean_difference,
        "difference_ci95": ci95,
        "significant": abs(mean_difference) > ci95,
        "wins": int((differences > 0).sum()),
        "losses": int((differences < 0).sum()),
        "notes": _list_notes(first_record, second_record),
    }


def _summarize_result(record: ResultRecord) -> dict[str, Any]:
    return {key: getattr(record, key) for key in _SUMMARY_KEYS} | {"leak_status": format_leak_status(record)}


def _list_notes(*records: ResultRecord) -> list[str]:
    summaries = dict.fromkeys(record.cross_domain.summary for record in records if record.cross_domain)
    return [*summaries, *format_method_notes(record.method for record in records)]


def _check_same_episodes(first: ResultRecord, second: ResultRecord) -> None:
    mismatches = [
        f"{key} ({getattr(first, key)} and {getattr(second, key)})"
        for key in _PAIRING_KEYS
        if getattr(first, key) != getattr(second, key)
    ]
    if mismatches:
        raise AuxbenchError(
            f"Cannot pair the results: they differ in {format_truncated_list(mismatches)}. "
            "Run `auxbench eval` with the same values for both."
        )
    if first.has_base_classes != second.has_base_classes:
        raise AuxbenchError(
            f"Cannot pair the results: only one has base classes (--setting {first.setting} and {second.setting}). "
            "Run `auxbench eval` with the same --setting for both."
        )
    if first.fingerprints.episodes != second.fingerprints.episodes:
        raise AuxbenchError(
            "Cannot pair the results: they were evaluated on different images (fingerprints.episodes is "
            f"{first.fingerprints.episodes!r} and {second.fingerprints.episodes!r}). "
            "Evaluate both on shards built from the same sources."
        )


def _find_result_path(workspace: Workspace, name: str) -> Path:
    result_paths = sorted(workspace.results_directory.glob("*.json"))
    matches = _match_file_names(name, result_paths)
    # The label of a user's method is its file name, which often exists in the working directory.
    if Path(name).is_file() and (name.endswith(".json") or not matches):
        return Path(name)
    if not matches:
        matches = [path for path in list_result_paths(workspace) if _has_all_terms(read_paired_result(path), name)]
    if len(matches) > 1:  # `prior` is also part of the file names of `inc-prior`
        matches = [path for path in matches if _starts_with_method(name, read_paired_result(path).method)] or matches
    if len(matches) > 1:
        reported_names = {result.record.file for result in select_results(workspace, matches, ReportConfig()).results}
        matches = [path for path in matches if path.name in reported_names] or matches
    if len(matches) == 1:
        return matches[0]
    if not result_paths:
        raise UsageError(
            f"{name} is not a file, and {workspace.results_directory} has no results. Run `auxbench eval` first."
        )
    candidates = format_truncated_list((path.name for path in matches or result_paths), 12)
    raise UsageError(
        f"{name!r} matches {len(matches)} result files; expected exactly one. Pass an ID from the `result` column of "
        f"`auxbench eval`, or one of: {candidates}."
    )


def _normalize_name(name: str) -> str:
    """Converts a `name` from a table in any format to its spelling in a file name."""
    name = re.sub(r"\\(?=_)|^result\s+", "", name.strip().lower())  # Markdown and LaTeX escape underscores
    name = re.sub(r"(?<=\blevel)\s+(?=\d)|(?<=\d)[\s-](?=shot\b)", "", name)
    return "-".join(map(sanitize_file_stem, re.split(r"[,\s]+", name)))


def _match_file_names(name: str, paths: list[Path]) -> list[Path]:
    """Returns the `paths` whose file name contains `name`, either as it is or as `eval` would have spelled it."""
    spellings = (name.lower(), _normalize_name(name), sanitize_file_stem(name.lower()))
    return [path for path in paths if any(spelling in path.name.lower() for spelling in spellings)]


def _has_all_terms(record: ResultRecord, name: str) -> bool:
    """Returns whether each comma-separated term of `name` describes `record`, as in `ridge, my-net, seed 1`."""
    training = record.training
    terms = (
        record.dataset,
        record.method,
        METHOD_NAMES.get(record.method, record.method),
        training.backbone,
        f"level {record.level}",
        format_shots(record),
        f"seed {training.seed}",
    )
    return set(map(_normalize_name, name.split(","))) <= set(map(_normalize_name, terms))


def _starts_with_method(name: str, method: str) -> bool:
    return f"{_normalize_name(name)}-level".startswith(f"{_normalize_name(method)}-level")
