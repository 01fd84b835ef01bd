"""The order and the labels of a table's rows. Two rows never have the same labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from auxbench.config.report import ReportConfig
from auxbench.errors import UsageError
from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.filters import resolve_name
from auxbench.report.names import BACKBONE_NAMES, DATASET_NAMES, METHOD_NAMES, format_method_notes
from auxbench.report.paper.rows import RecordsByRow, RowKey
from auxbench.report.terms import format_knowledge, get_backbone_name

_LEAK_CAUSES = {"pretrained-image-model": "a pretrained image model", "unknown": "unknown outside knowledge"}


class DisplayNames:
    """The built-in names and order of what `records` contain, overridden by those of `config`.

    Raises:
        UsageError: A `--name` matches none of `records`.
    """

    def __init__(self, records: Sequence[ResultRecord], config: ReportConfig) -> None:
        methods, datasets = {record.method for record in records}, {record.dataset for record in records}
        other_names = {name for record in records for name in (get_backbone_name(record), record.result_id) if name}
        self._custom_names = {
            str(resolve_name("--name", name, methods | datasets | other_names)): text
            for name, text in config.display_names.items()
        }
        # A model directory is shown by its name, unless another backbone has that name too.
        backbones = {name for record in records if (name := get_backbone_name(record))}
        name_counts = Counter(PurePath(name).name for name in backbones)
        directories = [PurePath(name) for name in backbones if PurePath(name).is_absolute()]
        self._backbone_names = BACKBONE_NAMES | {
            str(path): path.name for path in directories if name_counts[path.name] == 1
        }
        self.method_names = METHOD_NAMES | self._custom_names
        self._method_order = [*(name.rpartition("/")[2].lower() for name in config.method), *METHOD_NAMES]
        self._dataset_order = [*map(str.lower, config.dataset), *DATASET_NAMES]

    def get_dataset_name(self, dataset: str) -> str:
        """Returns the heading of the benchmark `dataset`."""
        return (DATASET_NAMES | self._custom_names).get(dataset, dataset)

    def get_backbone_name(self, backbone: str) -> str:
        """Returns the display name of `backbone`."""
        return (self._backbone_names | self._custom_names).get(backbone, backbone)

    def get_row_name(self, records: Iterable[ResultRecord]) -> str | None:
        """Returns the name that `--name` gives to the ID of one of `records`, if any."""
        return next(filter(None, (self._custom_names.get(record.result_id) for record in records)), None)

    def get_method_rank(self, method: str) -> tuple[int, str]:
        """Returns a sort key: the order of `--method`, then the built-in methods, then the others by name."""
        return _get_rank(self._method_order, method)

    def get_dataset_rank(self, dataset: str) -> tuple[int, str]:
        """Returns a sort key: the order of `--dataset`, then the standard data sets, then the others by name."""
        return _get_rank(self._dataset_order, dataset)


class RowLabels(NamedTuple):
    """The `headings` of the label columns, each row's `labels` in row order, and `notes` on what all rows share."""

    headings: list[str]
    labels: dict[RowKey, list[str]]
    notes: list[str]


def label_rows(records_by_row: RecordsByRow, names: DisplayNames) -> RowLabels:
    """Labels each row with how it differs from the others. What all rows share goes into the notes.

    The label of external work stays in its row.

    Raises:
        UsageError: `names` gives two rows the same labels.
    """
    keys = sorted(
        records_by_row,
        key=lambda key: (len(key.knowledge), key.knowledge, key.level, names.get_method_rank(key.method), key),
    )
    shared_terms = _find_shared_terms([key.training_terms for key in keys if key.has_preset])
    levels = {key.level for key in keys if key.level >= 0}
    columns = {
        "Method": _label_methods(keys, records_by_row, names, shared_terms),
        "Backbone": [names.get_backbone_name(key.backbone) or "unknown" for key in keys],
        "Outside knowledge": [
            format_knowledge(key.knowledge) + (f" (level {key.level})" if len(levels) > 1 and key.level >= 0 else "")
            for key in keys
        ],
    }
    notes = []
    records = [record for records in records_by_row.values() for record in records]
    has_user_label = any(record.external and get_backbone_name(record) for record in records)
    for heading in ("Outside knowledge",) if has_user_label else ("Backbone", "Outside knowledge"):
        if len(set(columns[heading])) == 1:
            notes.append(f"{heading}: {columns.pop(heading)[0]}.")
    if len(levels) == 1:
        notes.append(f"Auxiliary images are at pruning level {levels.pop()}.")
    if shared_terms:
        scope = "Training" if all(key.has_preset for key in keys) else "Training, where done by auxbench"
        notes.append(f"{scope}: {', '.join(shared_terms)}.")
    notes += format_method_notes((key.method for key in keys), names.method_names)
    notes += _list_leak_notes(records)
    labels = {key: [column[index] for column in columns.values()] for index, key in enumerate(keys)}
    _check_distinct(labels, records_by_row)
    return RowLabels(list(columns), labels, notes)


def _list_leak_notes(records: list[ResultRecord]) -> list[str]:
    """Returns the warnings about `records`, worded for a table in which they may apply to only some rows."""
    kinds = {kind for record in records if record.pretrained for kind in record.outside_knowledge}
    causes = [cause for kind, cause in _LEAK_CAUSES.items() if kind in kinds]
    notes = (
        [f"Results with {' or '.join(causes)} are not leak-free: the test classes may have been seen."]
        if causes
        else []
    )
    return notes + list(dict.fromkeys(record.cross_domain.summary for record in records if record.cross_domain))


def _label_methods(
    keys: list[RowKey], records_by_row: RecordsByRow, names: DisplayNames, shared_terms: list[str]
) -> list[str]:
    details_by_description = defaultdict(list)
    for key in keys:
        details_by_description[key.description].append(key.detail_terms)
    labels = []
    for key in keys:
        hidden_terms = {
            *(shared_terms if key.has_preset else ()),
            *_find_shared_terms(details_by_description[key.description]),
        }
        terms = [
            term for term in (*key.method_terms, *key.training_terms, *key.detail_terms) if term not in hidden_terms
        ]
        label = ", ".join([names.method_names.get(key.method, key.method), *dict.fromkeys(terms)])
        labels.append(names.get_row_name(records_by_row[key]) or label)
    return labels


def _find_shared_terms(all_terms: Sequence[Sequence[str]]) -> list[str]:
    return [term for term in all_terms[0] if all(term in terms for terms in all_terms)] if all_terms else []


def _check_distinct(labels: dict[RowKey, list[str]], records_by_row: RecordsByRow) -> None:
    keys_by_labels: dict[tuple[str, ...], RowKey] = {}
    for key, row_labels in labels.items():
        if (other_key := keys_by_labels.setdefault(tuple(row_labels), key)) != key:
            first_id, second_id = (records_by_row[row][0].result_id for row in (other_key, key))
            raise UsageError(
                f"The rows of results {first_id} and {second_id} would both be labelled {row_labels[0]!r}. "
                f"Pass distinct names, such as --name {second_id}=TEXT."
            )


def _get_rank(order: list[str], name: str) -> tuple[int, str]:
    return order.index(name.lower()) if name.lower() in order else len(order), name
