"""Builds the tables of the paper layout, with their captions and notes, independently of the output format."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

from auxbench.config.report import ReportConfig
from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.grouping import ResultGroup, get_custom_unlabelled_count, group_by_task
from auxbench.report.paper.cells import Cell, build_column
from auxbench.report.paper.labels import DisplayNames, label_rows
from auxbench.report.paper.rows import RecordsByRow, RowKey, assign_rows
from auxbench.report.results import format_accuracy
from auxbench.report.selection import SAMPLING_KEYS, CheckedResult
from auxbench.report.terms import has_variable_episodes

DEFAULT_LABEL = "tab:results"

_TABLE_KEYS = ("setting", "split", "queries", "sampling", *SAMPLING_KEYS)


class Column(NamedTuple):
    """The results of the benchmark `dataset` at `shots`, under the headings `dataset_heading` and `shots_heading`."""

    dataset: str
    shots: int
    dataset_heading: str
    shots_heading: str


class Row(NamedTuple):
    """The `key` of a row, the `labels` in its first columns, and one of `cells` per column, None if it is empty."""

    key: RowKey
    labels: list[str]
    cells: list[Cell | None]


@dataclass(frozen=True)
class PaperTable:
    """One table.

    Attributes:
        caption: The caption, as plain text.
        label: The LaTeX label.
        label_headings: The headings of the columns that describe a row.
        columns: The columns of accuracies.
        rows: The rows. Those with the same outside knowledge are adjacent.
        cell_notes: Sentences on the notation of the cells.
        setup_notes: Sentences on the tasks, and on what all rows share.
        footnotes: The mark and the text for each seed count that `cell_notes` does not describe.
    """

    caption: str
    label: str
    label_headings: list[str]
    columns: list[Column]
    rows: list[Row]
    cell_notes: list[str]
    setup_notes: list[str]
    footnotes: dict[int, tuple[str, str]]

    @property
    def notes(self) -> list[str]:
        """The sentences below the table, before the footnotes."""
        return [*self.cell_notes, *self.setup_notes]

    def list_dataset_spans(self) -> list[tuple[str, int]]:
        """Returns the heading of each data set, and its number of columns."""
        spans = groupby(self.columns, key=lambda column: (column.dataset, column.dataset_heading))
        return [(heading, len(list(columns))) for (_, heading), columns in spans]

    def list_blocks(self) -> list[list[Row]]:
        """Returns the rows, split wherever the outside knowledge or the pruning level changes."""
        return [list(rows) for _, rows in groupby(self.rows, key=lambda row: (row.key.knowledge, row.key.level))]

    def format_cell(self, cell: Cell) -> tuple[str, str]:
        """Returns the text of `cell`, and its footnote mark or ""."""
        mark, _ = self.footnotes.get(len(cell.seeds), ("", ""))
        return format_accuracy(cell.accuracy, cell.ci95 if cell.sd is None else cell.sd), mark


def build_paper_tables(
    results: Sequence[CheckedResult], config: ReportConfig, results_directory: Path
) -> list[PaperTable]:
    """Returns the tables of `results`, whose files are in `results_directory`, with the names that `config` sets.

    Raises:
        UsageError: A `--name` matches no result, or makes two rows indistinguishable.
    """
    names = DisplayNames([result.record for result in results], config)
    groups_by_table = _merge_datasets(group_by_task(results))
    tables = []
    for number, groups in enumerate(groups_by_table, 1):
        caption, label = config.caption or _format_caption(groups[0].records[0]), config.label or DEFAULT_LABEL
        if len(groups_by_table) > 1:
            caption += f" (Part {number} of {len(groups_by_table)}.)"
            label += f"-{number}" if number > 1 else ""
        groups.sort(key=lambda group: names.get_dataset_rank(group.dataset))
        tables.append(_build_table(groups, names, caption, label, results_directory))
    return tables


def _merge_datasets(groups: Sequence[ResultGroup]) -> list[list[ResultGroup]]:
    """Returns the groups of each table: the same protocol and episode shape, on distinct benchmarks.

    A benchmark with several such groups contributes the one with the most episodes to the first table.
    """
    tables: dict[tuple[object, ...], list[ResultGroup]] = defaultdict(list)
    group_counts: Counter[tuple[object, ...]] = Counter()
    for group in sorted(groups, key=lambda group: (-group.records[0].episodes, -len(group.records))):
        first = group.records[0]
        ways = None if has_variable_episodes(first) else first.ways
        task = (ways, get_custom_unlabelled_count(first), *(getattr(first, key) for key in _TABLE_KEYS))
        tables[task, group_counts[task, group.dataset]].append(group)
        group_counts[task, group.dataset] += 1
    return list(tables.values())


def _build_table(
    groups: list[ResultGroup], names: DisplayNames, caption: str, label: str, results_directory: Path
) -> PaperTable:
    records_by_row = assign_rows([record for group in groups for record in group.records])
    columns = [
        Column(group.dataset, shots, names.get_dataset_name(group.dataset), heading)
        for group in groups
        for shots, heading in group.shot_headings.items()
    ]
    cells = [build_column(_select_column(records_by_row, column), results_directory) for column in columns]
    row_labels = label_rows(records_by_row, names)
    rows = [Row(key, labels, [column.get(key) for column in cells]) for key, labels in row_labels.labels.items()]
    all_cells = [cell for column in cells for cell in column.values()]
    cell_notes, footnotes = _describe_statistics(
        all_cells, "images" if groups[0].records[0].has_sessions else "episodes"
    )
    setup_notes = [*_describe_tasks(groups, names), *row_labels.notes]
    return PaperTable(caption, label, row_labels.headings, columns, rows, cell_notes, setup_notes, footnotes)


def _select_column(records_by_row: RecordsByRow, column: Column) -> RecordsByRow:
    return {
        key: selected
        for key, records in records_by_row.items()
        if (selected := [record for record in records if (record.dataset, record.shots) == column[:2]])
    }


def _format_caption(record: ResultRecord) -> str:
    if record.has_sessions:
        return "Accuracy (%) after the last session."
    protocol = "" if record.setting == "inductive" else f" in the {record.setting} setting"
    split = "validation" if record.split == "val" else record.split
    ways = "Variable" if has_variable_episodes(record) else record.ways
    return f"{ways}-way accuracy (%) on the {split} classes{protocol}."


def _describe_statistics(cells: list[Cell], unit: str) -> tuple[list[str], dict[int, tuple[str, str]]]:
    """Returns the notes on what `cells` show, and a footnote for each seed count other than the most common one."""

    def describe_seed_count(seed_count: int) -> str:
        if seed_count == 1:
            return f"Mean ± 95% confidence interval across {unit}, for one training run."
        return f"Mean ± standard deviation across {seed_count} training seeds."

    cell_counts = Counter(len(cell.seeds) for cell in cells)
    main_count, *other_counts = sorted(cell_counts, key=lambda count: (cell_counts[count], count), reverse=True)
    notes = [describe_seed_count(main_count)]
    if any(cell.is_best for cell in cells):
        notes.append("Bold: the best in its column, and those within the paired 95% interval of it.")
    marks = (ascii_lowercase[index % 26] * (index // 26 + 1) for index in range(len(other_counts)))
    return notes, {count: (mark, describe_seed_count(count)) for count, mark in zip(other_counts, marks, strict=True)}


def _describe_tasks(groups: list[ResultGroup], names: DisplayNames) -> list[str]:
    datasets_by_description = defaultdict(list)
    for group in groups:
        description = group.title.removeprefix(group.dataset).replace(", seed ", ", episode seed ")
        datasets_by_description[description].append(names.get_dataset_name(group.dataset))
    return [f"{' and '.join(datasets)}{description}." for description, datasets in datasets_by_description.items()]
