"""The self-contained HTML page of `score`: per-class metrics, a confusion matrix and the mistakes."""

from importlib.resources import files
from typing import Any

lazy import jinja2

from auxbench import __version__
from auxbench.config.classifier import ScoreConfig
from auxbench.model.classifier.scoring import ScoreResult, score
from auxbench.report.predictions import format_percentage, list_score_notes
from auxbench.report.tables import JsonObject, escape_unprintable
from auxbench.storage.files import write_atomically
lazy from auxbench.report.data_urls import encode_thumbnail

MAX_MATRIX_CLASSES = 30


def score_and_write_page(config: ScoreConfig) -> dict[str, Any]:
    """Runs `score`, writes its page to `config.out` if that is set, and returns the summary that `--json` prints."""
    result = score(config)
    if config.out:
        with write_atomically(config.out) as partial_path:
            partial_path.write_text(_render_page(result), "utf-8")
    return result.summary | {"page": str(config.out) if config.out else None}


def _render_page(result: ScoreResult) -> str:
    summary = result.summary
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": format_percentage, "printable": escape_unprintable, "count": "{:,}".format}
    mistakes_by_pair: dict[tuple[str, str], list[JsonObject]] = {}
    for mistake, preview in zip(summary["mistakes"], result.previews, strict=False):
        entry = mistake | {"url": encode_thumbnail(preview)}
        mistakes_by_pair.setdefault((mistake["class"], mistake["taken_for"]), []).append(entry)
    confusions = {
        (row["class"], row["taken_for"]): row
        | {"number": number, "mistakes": mistakes_by_pair.get((row["class"], row["taken_for"]), [])}
        for number, row in enumerate(summary["confused"], 1)
    }
    return environment.from_string(files("auxbench.report").joinpath("score_page.html").read_text("utf-8")).render(
        summary=summary,
        notes=list_score_notes(summary),
        class_rows=sorted(summary["classes"], key=lambda row: (row["recall"] is None, row["recall"] or 0)),
        matrix_rows=_select_matrix_classes(summary),
        confusions=confusions,
        preview_count=len(result.previews),
        version=__version__,
    )


def _select_matrix_classes(summary: JsonObject) -> list[JsonObject]:
    """Returns the metrics of all classes or, if there are too many, of those in the most frequent confusions."""
    if len(summary["classes"]) <= MAX_MATRIX_CLASSES:
        return list(summary["classes"])
    names = list(dict.fromkeys(row[key] for row in summary["confused"] for key in ("class", "taken_for")))
    return [row for row in summary["classes"] if row["class"] in names[:MAX_MATRIX_CLASSES]]
