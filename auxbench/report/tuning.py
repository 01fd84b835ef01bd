"""The validation trials of `tune`, as text."""

from collections.abc import Iterable, Mapping
from typing import Any

from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.tables import format_table


def format_searches(records: Iterable[Mapping[str, Any]]) -> str:
    """Returns a table of the trials for each of the result `records` that was tuned."""
    return "\n\n".join(_format_search(ResultRecord.from_json(record)) for record in records if record.get("tuning"))


def _format_search(record: ResultRecord) -> str:
    tuning = record.tuning
    assert tuning
    rows = [
        {name: f"{value:g}" for name, value in trial["options"].items()}
        | {
            "val accuracy": f"{trial['accuracy']:.2f} ± {trial['ci95']:.2f}",
            "selected": "yes" if trial["options"] == tuning["selected"] else "",
        }
        for trial in tuning["trials"]
    ]
    level = f", level {record.level}" if record.has_pool else ""
    title = f"{record.method}{level}, {record.shots}-shot"
    return f"{title}: {tuning['episodes']:,} validation episodes\n{format_table(rows)}"
