"""Reads the files in `results/`, and selects those that are neither outdated nor superseded."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from auxbench.config.report import ReportConfig
from auxbench.errors import AuxbenchError
from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.filters import filter_records
from auxbench.report.staleness import DataStatus, ResultChecker
from auxbench.report.terms import list_detail_terms
from auxbench.storage.files import compute_fingerprint, read_json, wrap_read_errors
from auxbench.workspace import Workspace

TASK_KEYS = ("dataset", "setting", "split", "ways", "queries", "episodes", "seed", "replayed", "sampling")
SAMPLING_KEYS = ("base_ratio", "distractors", "imbalance", "hard")

_OUTDATED_REASONS = {
    DataStatus.SOURCES_CHANGED: "source files have changed since the last `auxbench shard`, which must run again",
    DataStatus.CLASSES_CHANGED: "the benchmark's classes or images have changed",
    DataStatus.EPISODES_CHANGED: "the images of the episodes have changed",
    DataStatus.POOL_CHANGED: "the pool's classes or images have changed",
    DataStatus.TRAINING_DATA_CHANGED: "the backbone's training images have changed",
}
_SUPERSEDED_REASON = "the same evaluation has a later result"


@dataclass(frozen=True)
class CheckedResult:
    """A `record`, and the `status` of its data."""

    record: ResultRecord
    status: DataStatus

    def compute_task_key(self) -> str:
        """Returns a key that is equal for results of the same task on the same build, at any level and shot count."""
        record = self.record
        task = [getattr(record, key) for key in TASK_KEYS + SAMPLING_KEYS]
        if self.status is DataStatus.CURRENT:  # a rebuild can change these fingerprints and no image
            return compute_fingerprint(task)
        fingerprints = (record.fingerprints.benchmark, record.fingerprints.neighbours)
        return compute_fingerprint(task, record.benchmark.to_json(), fingerprints, record.target_images)


@dataclass(frozen=True)
class ResultSelection:
    """The selected `results`, latest first, and `omitted_counts`, the number of the others for each reason."""

    results: list[CheckedResult]
    omitted_counts: Counter[str]

    def format_notes(self) -> list[str]:
        """Returns a sentence for each reason that results were omitted for."""
        return [
            f"Omitted {count:,} {'result' if count == 1 else 'results'}: {reason}."
            for reason, count in self.omitted_counts.items()
        ]


def select_workspace_results(workspace: Workspace, config: ReportConfig) -> ResultSelection:
    """Selects among the results in `workspace` that pass the filters of `config`.

    Raises:
        AuxbenchError: There are no such results, all are outdated, or a file in `results/` is not a result record.
    """
    selection = select_results(workspace, list_result_paths(workspace), config)
    if not selection.results:
        kind = "current results to report" if selection.omitted_counts else "results"
        hint = "Run `auxbench eval` first" + (", or change the filters." if selection.omitted_counts else ".")
        raise AuxbenchError(
            " ".join([f"{workspace.results_directory} has no {kind}.", *selection.format_notes(), hint])
        )
    return selection


def list_result_paths(workspace: Workspace) -> list[Path]:
    """Returns the sorted paths of the result files in `workspace`."""
    return sorted(workspace.results_directory.glob("[!.]*.json"))


def select_results(workspace: Workspace, paths: Iterable[Path], config: ReportConfig) -> ResultSelection:
    """Selects among the result files at `paths` that pass the filters of `config`.

    Raises:
        AuxbenchError: A file is not a result record.
    """
    records = [_read_record(path) for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)]
    # The release takes precedence, since copying files can reset their modification times.
    records.sort(key=lambda record: [int(part) for part in re.findall(r"\d{1,9}", record.version)], reverse=True)
    get_checker = cache(lambda name: ResultChecker(workspace, name))
    results: list[CheckedResult] = []
    options_by_key: dict[str, list[dict[str, int | float]]] = defaultdict(list)
    records, omitted_counts = filter_records(records, config)
    for record in records:
        status = get_checker(record.dataset).get_status(record)
        # A current result has the episodes that its seed samples, even if it read them from a file.
        result = CheckedResult(
            record.model_copy(update={"replayed": None}) if status is DataStatus.CURRENT else record, status
        )
        later_options = options_by_key[_compute_evaluation_key(result)]
        if reason := _OUTDATED_REASONS.get(result.status):
            omitted_counts[reason] += 1
        elif any(record.options.items() <= options.items() for options in later_options):  # a release may add options
            omitted_counts[_SUPERSEDED_REASON] += 1
        else:
            later_options.append(record.options)
            results.append(result)
    return ResultSelection(results, omitted_counts)


def _read_record(path: Path) -> ResultRecord:
    """Reads the record at `path`, without its per-episode accuracies. `file` is the name that it has now."""
    hint = "Move the file out of results/."
    with wrap_read_errors(path, hint):
        content = read_json(path, hint)
        for large_unused_key in ("episode_accuracies", "image_accuracies"):
            content.pop(large_unused_key, None)
        return ResultRecord.from_json(content | {"file": path.name})


def _compute_evaluation_key(result: CheckedResult) -> str:
    """Returns a key that is equal for repetitions of one evaluation, with any options, device and release."""
    record, fingerprints = result.record, result.record.fingerprints
    training_flags = record.training.to_json() | {"shots": record.weights_shot_count}
    method = (record.method, record.method_version, training_flags, record.embedding, list_detail_terms(record))
    # For a user's method, the marks of release 0.2.0 are inferred, and may differ from those of a later result.
    knowledge = None if record.method_version else record.outside_knowledge
    origin = (
        knowledge,
        record.pretrained,
        record.trained_on,
        record.tuning is None,
        record.external and record.external.checksum,
    )
    episodes = (record.level, record.shots, record.unlabelled, fingerprints.episodes, fingerprints.unlabelled)
    # On the current data, equal flags give another checkpoint only if the earlier one is stale.
    inputs = None if result.status is DataStatus.CURRENT else (fingerprints.pseudo_shots, record.checkpoint)
    return compute_fingerprint(result.compute_task_key(), method, origin, episodes, inputs)
