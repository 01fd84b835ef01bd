"""Plain-text output of `fit`, `predict`, `score` and `export`."""

import json
from collections.abc import Iterable, Iterator, Sequence

from auxbench.errors import format_truncated_list
from auxbench.report.markup import format_csv_table
from auxbench.report.tables import JsonObject, escape_unprintable, format_table

MAX_LISTED_ROWS = 10


def format_fit_summary(summary: JsonObject) -> str:
    """Formats the image counts, label changes and accuracy estimates in `summary`, the JSON output of `fit`."""
    image_counts = summary["images"]
    lines = [
        f"{summary['model']}: {len(image_counts):,} classes from {sum(image_counts.values()):,} images, "
        f"backbone {summary['backbone']}"
    ]
    if named_classes := [name for name, count in image_counts.items() if not count]:
        lines.append(f"Recognized by name alone, with no image: {_format_names(named_classes)}")
    if summary["unlabelled"]:
        lines.append(f"Refined with {summary['unlabelled']:,} unlabelled images.")
    if pool_class_count := summary["pool_classes"]:
        if summary["prior"]:
            lines.append(f"Using {pool_class_count:,} pool classes.")
        else:
            lines.append(f"The {pool_class_count:,} pool classes are not used, because none has two images.")
    lines += _format_rows("Moved to another class", summary["moved"])
    if left_out_count := sum(conflict["is_identical"] for conflict in summary["conflicts"]):
        lines.append(f"Pictures left out because they have several labels: {left_out_count:,}")
    lines += _format_leave_one_out(summary["leave_one_out"])
    lines += _format_rows("Likely mislabelled", list(map(_format_mistake, summary["likely_mislabelled"])))
    for split, metrics in summary["held_out"].items():
        lines += [f"Accuracy on the {split} split: {format_accuracy(metrics)}", *list_score_notes(metrics)]
    return "\n".join(lines)


def _format_leave_one_out(estimate: JsonObject | None) -> list[str]:
    if not estimate:
        return ["No accuracy estimate: leave-one-out needs a class with at least two different pictures."]
    lines = [f"Leave-one-out accuracy: {format_accuracy(estimate)}"]
    if count := estimate["near_duplicates"]:
        lines.append(f"Near-duplicates that are held out with their original, and not counted: {count:,}")
    if untested := estimate["untested_classes"]:
        tested_count = len(estimate["tested_classes"])
        lines.append(
            f"It tests {tested_count:,} of {tested_count + len(untested):,} classes. "
            f"These have fewer than two different pictures: {_format_names(untested)}"
        )
    return lines + _format_rows("Most frequent errors", list(map(_format_confusion, estimate["confused"])))


def format_score(summary: JsonObject) -> str:
    """Formats the accuracy, the per-class metrics and the confusions in `summary`, the JSON output of `score`."""
    class_rows = [
        {"class": row["class"], "images": row["images"]}
        | {metric: format_percentage(row[metric]) for metric in ("precision", "recall", "f1")}
        for row in summary["classes"]
    ]
    lines = [
        f"Accuracy: {format_accuracy(summary)}",
        f"Balanced accuracy (mean recall): {format_percentage(summary['balanced_accuracy'])}",
        *list_score_notes(summary),
        format_table(class_rows),
        *_format_rows("Most frequent errors", list(map(_format_confusion, summary["confused"]))),
    ]
    if summary["page"]:
        lines.append(f"Wrote {summary['page']}")
    elif summary["mistakes"]:
        lines.append("To see the mistakes, add --out mistakes.html.")
    return "\n".join(lines)


def list_score_notes(metrics: JsonObject) -> list[str]:
    """Returns sentences on the images in `metrics` that the model has seen, flags as unknown or has no class for."""
    notes = []
    if metrics["seen_images"] and metrics["unseen"]:
        notes.append(
            f"The model was fitted on {metrics['seen_images']:,} of these images, or on near-duplicates of them. "
            f"Accuracy on the others: {format_accuracy(metrics['unseen'])}."
        )
    elif metrics["seen_images"]:
        notes.append("The model was fitted on all of these images, or on near-duplicates, so this is no test of it.")
    if metrics["flagged_unknown"]:
        notes.append(f"{format_percentage(metrics['flagged_unknown'])} of these images are flagged as unknown.")
    if other_counts := (other_classes := metrics["other_classes"])["images"]:
        notes.append(
            f"Images that are not counted, because the model lacks their class: {sum(other_counts.values()):,} "
            f"({_format_names(other_counts)}). {format_percentage(other_classes['flagged_unknown'])} of them are "
            "flagged as unknown."
        )
    if metrics["unreadable"]:
        notes.append(f"Images that are not counted, because they are unreadable: {len(metrics['unreadable']):,}.")
    return notes


def format_accuracy(metrics: JsonObject) -> str:
    """Formats the `accuracy`, `images` and `interval` of `metrics`."""
    lower_bound, upper_bound = metrics["interval"]
    return (
        f"{metrics['accuracy']:.1f}% of {metrics['images']:,} images "
        f"(95% confidence interval: {lower_bound:.0f} to {upper_bound:.0f}%)"
    )


def format_percentage(value: float | None) -> str:
    """Formats the percentage `value`, which is None if it is undefined."""
    return "n/a" if value is None else f"{value:.1f}%"


def format_export_summary(summary: JsonObject) -> str:
    """Formats `summary`, the JSON output of `export`."""
    check = summary["check"]
    return (
        f"{summary['file']}: {len(summary['classes']):,} classes, {summary['bytes'] / 1e6:,.1f} MB\n"
        f"Input: {summary['input']}, uint8 RGB of shape [batch, height, width, 3]\n"
        f"Outputs: {', '.join(summary['outputs'])}\n"
        f"Checked against predict on {check['images']} synthetic images: probabilities differ by at most "
        f"{check['max_probability_difference']:.4f}."
    )


def stream_predictions(batches: Iterable[Sequence[JsonObject]], output_format: str) -> Iterator[str]:
    """Yields the text of each of `batches` of predictions, as one `table`, `csv` file or `json` array."""
    widths: dict[str, int] = {}
    for batch_index, rows in enumerate(batches):
        if output_format == "json":
            yield (",\n" if batch_index else "[\n") + json.dumps(rows, indent=2)[2:-2]
        elif output_format == "csv":
            text = format_csv_table(list(map(_flatten_prediction, rows)))
            yield f"{text.partition('\n')[2] if batch_index else text}\n"
        else:
            yield _format_prediction_rows(rows, widths)
    if output_format == "json":
        yield "\n]\n"


def _flatten_prediction(row: JsonObject) -> JsonObject:
    """Returns `row` with the columns `label_2`, `confidence_2` and so on, instead of `top_k`."""
    columns = {key: value for key, value in row.items() if key != "top_k"}
    for rank, entry in enumerate(row.get("top_k", [])[1:], 2):
        columns |= {f"{key}_{rank}": value for key, value in entry.items()}
    return columns


def _format_prediction_rows(rows: Sequence[JsonObject], widths: dict[str, int]) -> str:
    """Formats `rows` with the column `widths` of the rows before them, and updates those. If empty, adds a header."""
    table = [{key: _format_prediction_cell(value) for key, value in _flatten_prediction(row).items()} for row in rows]
    if not widths:
        table.insert(0, {key: key for key in table[0]})
    widths |= {key: max(widths.get(key, 0), *(len(cells[key]) for cells in table)) for key in table[0]}
    return "".join("  ".join(text.ljust(widths[key]) for key, text in cells.items()).rstrip() + "\n" for cells in table)


def _format_prediction_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.2f}" if isinstance(value, float) else escape_unprintable(value)


def _format_confusion(row: JsonObject) -> JsonObject:
    return {"class": row["class"], "predicted as": row["taken_for"], "images": row["images"]}


def _format_mistake(row: JsonObject) -> JsonObject:
    confidence = f"{row['confidence']:.2f}"
    return {"path": row["path"], "class": row["class"], "predicted as": row["taken_for"], "confidence": confidence}


def _format_rows(title: str, rows: Sequence[JsonObject]) -> list[str]:
    """Returns `title` and a table of the first `rows`, or nothing if there are none."""
    if len(rows) > MAX_LISTED_ROWS:
        title += f" (the first {MAX_LISTED_ROWS}; --json lists {len(rows):,})"
    return [f"{title}:", format_table(rows[:MAX_LISTED_ROWS])] if rows else []


def _format_names(names: Iterable[str]) -> str:
    return format_truncated_list(map(escape_unprintable, names))
