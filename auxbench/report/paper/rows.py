"""Assigns results to rows. The results in a row differ only in data set, shot count and training seed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from auxbench.config.training import BACKBONE_OVERRIDES
from auxbench.model.evaluation.records import ResultRecord
from auxbench.report import terms

type RecordsByRow = dict[RowKey, list[ResultRecord]]


@dataclass(frozen=True, order=True)
class RowKey:
    """Everything that the results of a row have in common.

    Attributes:
        method: The method's name.
        backbone: The backbone's name, or "" if it is unknown.
        knowledge: The kinds of outside knowledge.
        level: The pruning level, or -1 without auxiliary images.
        has_preset: Whether auxbench trained any of the weights.
        training_terms: The preset and the other training flags.
        method_terms: The method's options, and what else describes it apart from training.
        detail_terms: Checksums and other long terms, which are shown only if nothing else tells two rows apart.
    """

    method: str
    backbone: str
    knowledge: tuple[str, ...]
    level: int
    has_preset: bool
    training_terms: tuple[str, ...]
    method_terms: tuple[str, ...]
    detail_terms: tuple[str, ...]

    @property
    def description(self) -> RowKey:
        """This key without its `detail_terms`."""
        return replace(self, detail_terms=())


def assign_rows(records: Sequence[ResultRecord]) -> RecordsByRow:
    """Splits `records`, the results of one table, into rows with at most one result per column and training seed."""
    varied_options = terms.find_varied_options(records)
    rows: RecordsByRow = defaultdict(list)
    seen_evaluations = set()
    for record in sorted(records, key=lambda record: (record.training.seed, record.training.level)):
        key = _build_row_key(record, varied_options)
        # The same weights are one run: at every level without auxiliary images, and under every seed if imported.
        evaluation = (key, record.dataset, record.shots, record.backbone_id, record.checkpoint, record.accuracy)
        if evaluation not in seen_evaluations:
            seen_evaluations.add(evaluation)
            rows[key].append(record)
    for split_row in (_split_by_stated_level, _split_by_weights_shot_count, _split_by_weights, _split_by_result):
        rows = {new_key: part for key, row in rows.items() for new_key, part in split_row(key, row).items()}
    return rows


def _build_row_key(record: ResultRecord, varied_options: set[tuple[str, str]]) -> RowKey:
    level = terms.get_level(record)
    preset = terms.get_preset(record)
    excluded_flags = ["seed"]
    if level is None and "unknown" not in record.outside_knowledge:
        excluded_flags += terms.POOL_FLAGS
    if not (preset or record.external):  # a frozen backbone
        excluded_flags += ["steps", *BACKBONE_OVERRIDES]
    return RowKey(
        method=record.method,
        backbone=terms.get_backbone_name(record) or "",
        knowledge=tuple(record.outside_knowledge),
        level=-1 if level is None else level,
        has_preset=preset is not None,
        training_terms=(*([f"{preset} preset"] if preset else []), *terms.list_flag_terms(record, excluded_flags)),
        method_terms=(*terms.list_origin_terms(record), *terms.list_option_terms(record, varied_options)),
        detail_terms=terms.list_detail_terms(record),
    )


def _get_cell_key(record: ResultRecord) -> tuple[str, int, int]:
    return record.dataset, record.shots, record.training.seed


def _split_by_stated_level(key: RowKey, records: list[ResultRecord]) -> RecordsByRow:
    """Separates external work by the level that it states, since its training may have used that level's pool."""
    if "unknown" not in key.knowledge or len({record.training.level for record in records}) == 1:
        return {key: records}
    return _split_by_term(key, records, (f"level {record.training.level}" for record in records))


def _split_by_weights_shot_count(key: RowKey, records: list[ResultRecord]) -> RecordsByRow:
    """Separates weights that were trained for another shot count from those that were trained for their column."""
    has_single_count = len({record.weights_shot_count for record in records}) == 1
    are_all_marked = has_single_count and any(map(terms.has_other_shot_weights, records))
    suffixes = (
        f"{record.weights_shot_count}-shot weights" if are_all_marked or terms.has_other_shot_weights(record) else ""
        for record in records
    )
    return _split_by_term(key, records, suffixes)


def _split_by_weights(key: RowKey, records: list[ResultRecord]) -> RecordsByRow:
    """Separates weights that have the same recorded configuration, if one seed of a row would mix them."""
    is_mixed = any(
        (first.dataset, first.training.seed) == (second.dataset, second.training.seed)
        and not terms.can_share_row(first, second)
        for first, second in combinations(records, 2)
    )
    if not is_mixed:
        return {key: records}
    return _split_by_term(key, records, (f"version {record.backbone_id[:6]}" for record in records))


def _split_by_result(key: RowKey, records: list[ResultRecord]) -> RecordsByRow:
    """Gives a row to each result that still shares its cell and training seed with another."""
    result_counts = Counter(map(_get_cell_key, records))
    ids = (f"result {record.result_id}" if result_counts[_get_cell_key(record)] > 1 else "" for record in records)
    return _split_by_term(key, records, ids)


def _split_by_term(key: RowKey, records: list[ResultRecord], record_terms: Iterable[str]) -> RecordsByRow:
    rows: RecordsByRow = defaultdict(list)
    for record, term in zip(records, record_terms, strict=True):
        rows[replace(key, method_terms=(*key.method_terms, term)) if term else key].append(record)
    return rows
