"""Plain-text output of `eval`, `run`, `compare` and `analyse`."""

from collections import defaultdict
from collections.abc import Sequence

from auxbench.report import terms
from auxbench.report.names import format_method_notes
from auxbench.report.tables import JsonObject, escape_unprintable, format_table
lazy from auxbench.model.evaluation.records import ResultRecord

LEGEND = (
    "Values are in percent, with 95% confidence intervals. "
    "Gain is the paired difference from the baseline, on the same episodes and backbone."
)
TRAINING_CONFIG_HEADING = "training config"
KNOWLEDGE_HEADING = "outside knowledge"

_METRIC_HEADINGS = {
    "acc_base_base": "base/base",
    "acc_novel_novel": "novel/novel",
    "acc_base_all": "base/all",
    "acc_novel_all": "novel/all",
    "delta": "delta",
}
_SEEDED_LIST_NOTES = {
    "test_images": "The source lacks some of the published test images, so the test split is not the published one.",
    "shots": "The support images are a seeded sample, not the published five per class.",
}


def format_results(records: Sequence[JsonObject], legend: bool = True) -> str:
    """Formats the JSON `records` of one evaluation, followed by `LEGEND` if `legend` is true."""
    return format_records([ResultRecord.from_json(record) for record in records], legend)


def format_records(records: Sequence[ResultRecord], legend: bool = True) -> str:
    """Formats `records` as tables, followed by `LEGEND` if `legend` is true. Leak-free results are separate."""
    lines = []
    for is_leak_free in (True, False):
        if section := [record for record in records if record.is_leak_free == is_leak_free]:
            lines += [*map(escape_unprintable, terms.list_leak_warnings(section)), _format_result_tables(section)]
    lines += format_method_notes(record.method for record in records)
    if any(record.baseline == "chance" for record in records):
        lines.append("A gain marked `over chance` has no baseline: it is the difference from random guessing.")
    return "\n".join([*lines, LEGEND] if legend else lines)


def _format_result_tables(records: Sequence[ResultRecord]) -> str:
    lines = [format_heading(records)]
    partitions = _partition_by_backbone(records)
    if len(partitions) == 1:
        return "\n".join(lines + _format_metric_tables(records))
    lines.append(
        f"These results use {len(partitions)} different backbones. Gains compare methods only within one table."
    )
    for partition in partitions:
        backbone_ids = ", ".join(dict.fromkeys(record.backbone_id[:6] for record in partition))
        config = ", ".join(terms.list_training_terms(partition[0], terms.METHOD_ONLY_FLAGS))
        lines += ["", f"Backbone: {escape_unprintable(config)} (embedding {backbone_ids})"]
        lines += _format_metric_tables(partition)
    return "\n".join([*lines, ""])


def _partition_by_backbone(records: Sequence[ResultRecord]) -> list[list[ResultRecord]]:
    """Splits `records` so that each part has one backbone configuration, and one backbone checkpoint per level."""
    partitions: dict[tuple[tuple[str, ...], int], list[ResultRecord]] = defaultdict(list)
    checkpoints: dict[tuple[tuple[str, ...], int], dict[str, int]] = defaultdict(dict)
    configs: dict[str, tuple[str, ...]] = {}
    for record in records:
        # Different flags can select the same checkpoint.
        config = configs.setdefault(record.embedding, terms.list_training_terms(record, terms.METHOD_ONLY_FLAGS))
        indices = checkpoints[config, record.level]
        partitions[config, indices.setdefault(record.embedding, len(indices))].append(record)
    return list(partitions.values())


def _format_metric_tables(records: Sequence[ResultRecord]) -> list[str]:
    is_marked = terms.has_mixed_knowledge(records)
    lines = [_format_rows([_build_result_row(record, is_marked) for record in records])]
    lines += terms.list_knowledge_notes(records)
    if records[0].has_sessions:
        lines += ["Accuracy after each session:", _format_rows([_build_sessions_row(record) for record in records])]
        lines += dict.fromkeys(
            f"{record.shots}-shot: {_SEEDED_LIST_NOTES[name]}" for record in records for name in record.seeded_lists
        )
    for method in dict.fromkeys(record.method for record in records if record.gain_by_part):
        rows = [_build_components_row(record) for record in records if record.method == method]
        lines += ["Gain by component:", _format_rows(rows)]
    return lines


def _format_rows(rows: Sequence[JsonObject]) -> str:
    return format_table(terms.drop_empty_levels(rows))


def _build_key_columns(record: ResultRecord) -> dict[str, object]:
    return {
        "method": record.method,
        "level": terms.format_level(record),
        "shots": "variable" if terms.has_variable_episodes(record) else record.shots,
    }


def _build_result_row(record: ResultRecord, is_marked: bool) -> dict[str, object]:
    row = _build_key_columns(record)
    row["accuracy"] = format_accuracy(record.accuracy, record.ci95)
    row["gain"] = _format_gain(record.gain, record.gain_ci95) + (" over chance" if record.baseline == "chance" else "")
    if record.has_base_classes:
        row |= {_METRIC_HEADINGS[key]: f"{value:.2f}" for key, value in record.base_class_metrics.items()}
    elif record.has_pool:
        row["empty pool"] = "-" if record.empty_pool_share is None else f"{record.empty_pool_share:.1%}"
    if is_marked:
        row[KNOWLEDGE_HEADING] = terms.format_knowledge(record.outside_knowledge)
    return row | {TRAINING_CONFIG_HEADING: terms.format_checkpoints(record), "result": record.result_id}


def _build_sessions_row(record: ResultRecord) -> dict[str, object]:
    metrics: dict[str, float | None] = {str(session.session): session.accuracy for session in record.sessions}
    metrics |= {"mean": record.mean_accuracy, "drop": record.drop, "harmonic mean": record.sessions[-1].harmonic_mean}
    return _build_key_columns(record) | {heading: f"{value:.2f}" for heading, value in metrics.items()}


def _build_components_row(record: ResultRecord) -> dict[str, object]:
    gains = {component: _format_gain(gain.gain, gain.gain_ci95) for component, gain in record.gain_by_part.items()}
    return _build_key_columns(record) | gains


def format_experiment(title: str, records: Sequence[JsonObject], untrainable: Sequence[tuple[str, int]]) -> str:
    """Formats one experiment of a pipeline.

    Args:
        title: The experiment's title, which may be empty.
        records: Its JSON result records.
        untrainable: The (method, level) pairs that were skipped because no pool class is allowed for training.
    """
    lines = [f"== {title}"] if title else []
    if records:
        lines.append(format_results(records, legend=False))
    for method in dict.fromkeys(method for method, _ in untrainable):
        levels = " or ".join(str(level) for name, level in untrainable if name == method)
        lines.append(f"{method} cannot be trained at level {levels}: pruning leaves no pool class for training.")
    return "\n".join(lines)


def format_seed_statistics(records: Sequence[JsonObject]) -> str:
    """Formats the statistics across training seeds in the JSON `records`. Returns "" if no seed was swept."""
    rows = []
    for record in map(ResultRecord.from_json, records):
        statistics = record.across_seeds
        # The record of every seed has the same statistics, so only the first seed gets a row.
        if statistics is None or record.training.seed != statistics.seeds[0]:
            continue
        experiment = statistics.experiment or "-"
        rows.append(
            {
                "experiment": experiment
                if record.is_leak_free
                else f"{experiment} ({terms.format_leak_status(record)})",
                **_build_key_columns(record),
                "seeds": len(statistics.seeds),
                "accuracy": f"{statistics.accuracy:.2f} (sd {statistics.accuracy_sd:.2f})",
                "gain": f"{statistics.gain:+.2f} (sd {statistics.gain_sd:.2f})",
                KNOWLEDGE_HEADING: terms.format_knowledge(record.outside_knowledge),
            }
        )
    return f"== Means and standard deviations across training seeds\n{_format_rows(rows)}" if rows else ""


def format_comparison(comparison: JsonObject) -> str:
    """Formats the two results in `comparison`, the JSON output of `compare`, and their paired difference."""
    rows = [
        {
            "": label,
            "accuracy": format_accuracy(result["accuracy"], result["ci95"]),
            "file": result["file"],
            KNOWLEDGE_HEADING: terms.format_knowledge(result["outside_knowledge"]),
            "backbone": result["leak_status"],
        }
        for label, result in (("A", comparison["first"]), ("B", comparison["second"]))
    ]
    unit = "images" if comparison["first"]["setting"] == "sessions" else "episodes"
    significance = "significant" if comparison["significant"] else "not significant"
    notes = "".join(f"{escape_unprintable(note)}\n" for note in comparison["notes"])
    return (
        f"{format_table(rows)}\n{notes}"
        f"A - B: {comparison['difference']:+.2f} ± {comparison['difference_ci95']:.2f} percentage points, "
        f"{significance} at 95% confidence, paired over {comparison['episodes']:,} {unit}. "
        f"A is higher on {comparison['wins']:,} and lower on {comparison['losses']:,}."
    )


def format_analysis(summary: JsonObject) -> str:
    """Formats the mutual information and the output files in `summary`, the JSON output of `analyse`."""
    rows = [
        {"between": row["between"], "stage": row["stage"], "bits": f"{row['bits']:.3f} ± {row['ci95']:.3f}"}
        for row in summary["mutual_information"]
    ]
    title = f"Mutual information over {summary['episodes']:,} episodes, with 95% confidence intervals"
    return "\n".join([title, format_table(rows), *summary["files"]])


def format_heading(records: Sequence[ResultRecord]) -> str:
    """Describes the benchmark, protocol and episode parameters that `records` share, in one line."""
    first = records[0]
    task = f"{first.dataset}, {first.split} classes"
    if first.setting != "inductive":
        task += f", {first.setting}"
    if first.has_pool and not first.benchmark.prune_ancestors:
        task += ", ancestors kept"
    if first.benchmark.keep_copies:
        task += ", copies kept"
    if first.has_sessions:
        last_session = first.sessions[-1]
        summary = f"last session, {last_session.classes} classes, intervals over {last_session.images:,} images"
        return f"{task}: {summary}, seed {first.seed}"

    ways = f"{first.base_classes}+{first.ways}" if first.has_base_classes else str(first.ways)
    parameters = [f"{first.episodes:,} episodes", f"{ways} ways", f"{first.queries} queries per class"]
    if terms.has_variable_episodes(first):
        parameters = [f"{first.episodes:,} Meta-Dataset episodes (on average {ways} ways and {first.shots} shots)"]
    if first.unlabelled:
        unlabelled_counts = dict.fromkeys(str(record.unlabelled) for record in records)
        parameters.append(f"{' or '.join(unlabelled_counts)} unlabelled images per class")
    if first.base_ratio is not None:
        parameters.append(f"base ratio {first.base_ratio:g}")
    if first.imbalance is not None:
        parameters.append(f"imbalance {first.imbalance:g}")
    if first.distractors:
        parameters.append(f"{first.distractors} distractors")
    if first.hard:
        parameters.append("hard")
    if first.has_base_classes:
        parameters.append(f"{first.base_split} base split")
    if first.replayed:
        parameters.append(f"replayed from {escape_unprintable(first.replayed)}")
    return f"{task}: {', '.join(parameters)}, seed {first.seed}"


def format_accuracy(accuracy: float, ci95: float) -> str:
    """Formats `accuracy` with `ci95`, the half-width of its confidence interval."""
    return f"{accuracy:.2f} ± {ci95:.2f}"


def _format_gain(gain: float, ci95: float) -> str:
    return f"{gain:+.2f} ± {ci95:.2f}" if gain or ci95 else "-"
