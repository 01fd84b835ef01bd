"""Groups results into tables and rows. A table has one task and set of images, and a row one version of a method."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from auxbench.config.common import BASELINE_METHOD
from auxbench.episodes.protocols import get_default_unlabelled_count
from auxbench.model.evaluation.records import BASE_CLASS_METRICS, ResultRecord
from auxbench.report import terms
from auxbench.report.names import format_method_notes
from auxbench.report.published import PUBLISHED_NOTE, get_published_accuracy
from auxbench.report.results import KNOWLEDGE_HEADING, TRAINING_CONFIG_HEADING, format_accuracy
from auxbench.report.selection import SAMPLING_KEYS, CheckedResult
from auxbench.report.tables import JsonObject
from auxbench.report.titles import format_titles


@dataclass(frozen=True, order=True)
class Series:
    """One method with one training configuration: a line in a plot, and one row per level in a table.

    Attributes:
        method: The method's name.
        config_terms: The preset, the backbone, the non-default training flags, the varied options, and the version
            of a user's method, as text.
        knowledge: The outside knowledge, as text.
    """

    method: str
    config_terms: tuple[str, ...]
    knowledge: str

    @property
    def training_config(self) -> str:
        """The text of the "training config" column."""
        return ", ".join(self.config_terms)


@dataclass(frozen=True)
class ResultGroup:
    """The `records` of one table, which have the same task and images, and the table's `title`."""

    records: list[ResultRecord]
    title: str

    @property
    def dataset(self) -> str:
        """The name of the benchmark."""
        return self.records[0].dataset

    @property
    def is_leak_free(self) -> bool:
        """Whether all results are leak-free."""
        return all(record.is_leak_free for record in self.records)

    @cached_property
    def shot_headings(self) -> dict[int, str]:
        """The heading of each distinct shot count, in ascending order."""
        return dict(sorted((record.shots, terms.format_shots(record)) for record in self.records))

    @cached_property
    def notes(self) -> list[str]:
        """The sentences that accompany the table."""
        notes = terms.list_knowledge_notes(self.records) + format_method_notes(record.method for record in self.records)
        return [*notes, PUBLISHED_NOTE] if self.has_published_accuracies else notes

    @cached_property
    def records_by_series(self) -> dict[Series, dict[tuple[int, int], ResultRecord]]:
        """The records of each series by (level, shots). The baseline comes first, then the methods by name."""
        records_by_series: dict[Series, dict[tuple[int, int], ResultRecord]] = {}
        varied_options = terms.find_varied_options(self.records)
        varied_details = _find_varied_details(self.records)
        for record in self.records:
            config_terms = (
                *terms.list_training_terms(record),
                *terms.list_option_terms(record, varied_options),
                *(term for term in terms.list_detail_terms(record) if (record.method, term) in varied_details),
                *terms.list_version_terms(record),
            )
            series = Series(
                record.method, tuple(dict.fromkeys(config_terms)), terms.format_knowledge(record.outside_knowledge)
            )
            if not _can_join_series(record, records_by_series.get(series, {})):
                series = replace(series, config_terms=(*series.config_terms, f"result {record.result_id}"))
            records_by_series.setdefault(series, {})[record.level, record.shots] = record
        return dict(sorted(records_by_series.items(), key=lambda item: (item[0].method != BASELINE_METHOD, item[0])))

    @cached_property
    def has_published_accuracies(self) -> bool:
        """Whether the table has a "published" column."""
        return any(get_published_accuracy(record, shots) for record in self.records for shots in self.shot_headings)

    def list_records_by_row(self) -> list[ResultRecord]:
        """Returns the records in the order of the table's cells."""
        return [record for records in self.records_by_series.values() for _, record in sorted(records.items())]

    def build_table_rows(self) -> list[JsonObject]:
        """Returns one row per series and level, with a column for each shot count."""
        rows: list[JsonObject] = []
        is_marked = terms.has_mixed_knowledge(self.records)
        for series, records in self.records_by_series.items():
            for level, level_record in sorted({record.level: record for record in records.values()}.items()):
                row: dict[str, object] = {"method": series.method, "level": terms.format_level(level_record)}
                for shots, heading in self.shot_headings.items():
                    record = records.get((level, shots))
                    row[heading] = _format_accuracy_cell(record) if record else ""
                if self.has_published_accuracies:
                    row["published"] = self._format_published_cell(level_record)
                if is_marked:
                    row[KNOWLEDGE_HEADING] = series.knowledge
                # The widest column is last, so that the accuracies are visible on a narrow screen.
                row[TRAINING_CONFIG_HEADING] = series.training_config
                rows.append(row)
        return terms.drop_empty_levels(rows)

    def _format_published_cell(self, record: ResultRecord) -> str:
        accuracies = [get_published_accuracy(record, shots) for shots in self.shot_headings]
        if not any(accuracies):
            return ""
        return " / ".join(f"{accuracy:.2f}" if accuracy else "-" for accuracy in accuracies)


def group_results(results: Sequence[CheckedResult]) -> list[ResultGroup]:
    """Groups `results`, which are ordered latest first, into tables that are sorted by title.

    Leak-free results, and those with weights from each other benchmark, have their own tables.
    """
    groups = []
    for task_group in group_by_task(results):
        records_by_origin = defaultdict(list)
        for record in task_group.records:
            records_by_origin[record.is_leak_free, record.trained_on].append(record)
        for (_, trained_on), records in records_by_origin.items():
            title = f"{task_group.title}, trained on {trained_on}" if trained_on else task_group.title
            warnings = " ".join(terms.list_leak_warnings(records))
            groups.append(ResultGroup(records, f"{title}. {warnings}" if warnings else title))
    return sorted(groups, key=lambda group: (group.dataset, not group.is_leak_free, group.title))


def get_custom_unlabelled_count(record: ResultRecord) -> int | None:
    """Returns the `unlabelled` of `record`, or None for the default, which varies with the shot count."""
    return None if record.unlabelled == get_default_unlabelled_count(record.shots) else record.unlabelled


def group_by_task(results: Sequence[CheckedResult]) -> list[ResultGroup]:
    """Groups `results`, which are ordered latest first, so that a group has one set of episodes per shot count."""
    results_by_task: dict[tuple[str, int | None], list[CheckedResult]] = defaultdict(list)
    # Of two results for one cell, the first gets the main row: prefer weights trained for the evaluated shot count.
    for result in sorted(results, key=lambda result: terms.has_other_shot_weights(result.record)):
        results_by_task[result.compute_task_key(), get_custom_unlabelled_count(result.record)].append(result)
    tables = [table for task_results in results_by_task.values() for table in _split_by_images(task_results)]
    groups = [
        ResultGroup([result.record for result in table], title)
        for table, title in zip(tables, format_titles(tables), strict=True)
    ]
    return sorted(groups, key=lambda group: group.title)


def build_flat_rows(groups: Sequence[ResultGroup]) -> list[JsonObject]:
    """Returns one row per result in `groups`, for CSV and JSON output. `table` numbers the groups from 1."""
    task_keys = ("dataset", "pretrained", "setting", "split", "ways", "queries", "episodes", "seed", "replayed")
    parameter_keys = (*task_keys, "unlabelled", *SAMPLING_KEYS, "similarity", "method", "level", "shots")
    metric_keys = ("accuracy", "ci95", "gain", "gain_ci95", *BASE_CLASS_METRICS)
    return [
        {
            "table": table_number,
            **_select_fields(record, parameter_keys),
            "as": series.training_config,
            "checkpoints": terms.format_checkpoints(record),
            **_select_fields(record, metric_keys),
            "file": record.file,
            "published": get_published_accuracy(record, record.shots),
            "title": group.title,
            "outside_knowledge": series.knowledge,
            **_select_fields(record, ("is_leak_free", "trained_on", "sampling", "baseline")),
        }
        for table_number, group in enumerate(groups, 1)
        for series, records in group.records_by_series.items()
        for _, record in sorted(records.items())
    ]


def _select_fields(record: ResultRecord, keys: Sequence[str]) -> dict[str, Any]:
    return {key: getattr(record, key) for key in keys}


def _format_accuracy_cell(record: ResultRecord) -> str:
    """Notes weights that were trained for a different shot count, which can lower the accuracy."""
    text = format_accuracy(record.accuracy, record.ci95)
    return f"{text} ({record.weights_shot_count}-shot weights)" if terms.has_other_shot_weights(record) else text


def _split_by_images(results: list[CheckedResult]) -> list[list[CheckedResult]]:
    """Splits `results` by episode fingerprint if a shot count has several. That happens only for unchecked data.

    The shot counts are then split too, since nothing tells which of their fingerprints belong to the same images.
    """
    partitions: dict[tuple[int, str], list[CheckedResult]] = defaultdict(list)
    for result in results:
        partitions[result.record.shots, result.record.fingerprints.episodes].append(result)
    return [results] if len(partitions) == len({shots for shots, _ in partitions}) else list(partitions.values())


def _can_join_series(record: ResultRecord, records: dict[tuple[int, int], ResultRecord]) -> bool:
    """Returns whether the cell of `record` in `records` is empty, and the rest of its row has the same backbone."""
    return all(
        other.shots != record.shots and terms.can_share_row(other, record)
        for other in records.values()
        if other.level == record.level
    )


def _find_varied_details(records: list[ResultRecord]) -> set[tuple[str, str]]:
    """Returns (method, term) for each detail term that only some of a method's `records` have."""
    record_counts = Counter(record.method for record in records)
    term_counts = Counter((record.method, term) for record in records for term in terms.list_detail_terms(record))
    return {(method, term) for (method, term), count in term_counts.items() if count < record_counts[method]}
