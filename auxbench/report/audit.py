"""Plain-text output of `audit` and `why`."""

from collections import Counter
from collections.abc import Mapping, Sequence

from auxbench.audit.summary import AS_PUBLISHED, CLEAR, LEAK, NOT_CHECKED
from auxbench.errors import format_truncated_list
from auxbench.report.tables import JsonObject, format_table

_MAX_ROW_COUNT = 20
_CHECK_TITLES = {
    "ancestors": "ancestors of test classes",
    "class_overlap": "class overlap between splits",
    "pool_copies": "held-out copies in the pool",
    "training_copies": "held-out copies in training classes",
    "base_split_copies": "copies within the training split",
    "held_out_copies": "copies among held-out images",
    "query_order": "query order",
}


def format_audit(audit: JsonObject) -> str:
    """Formats `audit`, the JSON output of `audit`, with one section per check and a conclusion."""
    ancestor_rows = [
        {
            "test class": row["test_class"],
            "ancestor": f"{row['name']} ({row['wnid']})",
            "levels": format_truncated_list(row["levels"]),
        }
        for row in audit["ancestors_in_pool"]
    ]
    training_class_rows = [
        {
            "training class": row["name"],
            "from level": row["from_level"],
            "pruned by": format_truncated_list(row["pruned_by"], 3),
        }
        for row in sorted(audit["training_classes_pruned"], key=lambda row: row["from_level"])
    ]
    distance_rows = [
        {
            "level": row["level"],
            "allowed classes": row["allowed"],
            "min distance": "-" if row["least"] is None else row["least"],
            "mean distance": "-" if row["mean"] is None else row["mean"],
        }
        for row in audit["distances"]
    ]
    sections = [
        _format_section(
            "Near-duplicates of val or test images in the pool", _build_duplicate_rows(audit["pool_copies"])
        ),
        _format_section(
            "Near-duplicates among the benchmark's own images", _build_duplicate_rows(audit["target_copies"])
        ),
        _format_section("Ancestors of test classes in the pool (--prune-ancestors removes them)", ancestor_rows),
        _format_section("Training classes that a test class prunes (still used for training)", training_class_rows),
        f"WordNet distance (edges) from a test class to the nearest allowed pool class\n{format_table(distance_rows)}",
        _format_vector_fallbacks(audit["vector_fallbacks"]),
        _format_checks(audit["checks"]),
    ]
    return "\n\n".join(sections)


def _format_checks(checks: Sequence[JsonObject]) -> str:
    """Formats the outcome of each of `checks`, a conclusion that claims no more than they show, and the remedies."""
    rows = [
        {"check": _CHECK_TITLES[check["check"]], "status": check["status"], "detail": check["detail"]}
        for check in checks
    ]
    lines = [
        f"{label}: {'; '.join(titles)}."
        for status, label in ((LEAK, "Leakage"), (NOT_CHECKED, "Not checked"), (AS_PUBLISHED, "Left as published"))
        if (titles := [row["check"] for row in rows if row["status"] == status])
    ]
    if any(row["status"] == CLEAR for row in rows):
        lines.append(f"The {'other ' if lines else ''}checks in this table found no leakage.")
    if commands := dict.fromkeys(f"`{check['command']}`" for check in checks if check["command"]):
        lines.append(f"Run {', then '.join(commands)}.")
    return "\n".join([format_table(rows), "", *lines])


def _format_section(title: str, rows: Sequence[JsonObject] | None) -> str:
    """Formats up to `_MAX_ROW_COUNT` of `rows`. None means that the check could not run."""
    if rows is None:
        return f"{title}: not checked; run `auxbench shard` first"
    if not rows:
        return f"{title}: none"
    lines = [f"{title}: {len(rows):,}", format_table(rows[:_MAX_ROW_COUNT])]
    if len(rows) > _MAX_ROW_COUNT:
        lines.append(f"and {len(rows) - _MAX_ROW_COUNT:,} more; --json lists all")
    return "\n".join(lines)


def _build_duplicate_rows(duplicates: Sequence[JsonObject] | None) -> list[JsonObject] | None:
    if duplicates is None:
        return None
    return [
        {
            "image": f"{duplicate['split']}: {duplicate['source']}",
            "duplicate of": f"{duplicate['original_split']}: {duplicate['original_source']}",
            "similarity": f"{duplicate['similarity']:.3f}",
            "action": "kept" if duplicate["kept"] else "excluded",
        }
        # Pairs across splits come first, because they matter most.
        for duplicate in sorted(duplicates, key=lambda row: (row["split"] == row["original_split"], -row["similarity"]))
    ]


def _format_vector_fallbacks(fallback_by_class: Mapping[str, str] | None) -> str:
    title = "Word vector fallbacks"
    if not fallback_by_class:
        return _format_section(title, None if fallback_by_class is None else [])
    rows = []
    for fallback, class_count in Counter(fallback_by_class.values()).most_common():
        class_names = [name for name in fallback_by_class if fallback_by_class[name] == fallback]
        rows.append({"fallback": fallback, "classes": class_count, "examples": format_truncated_list(class_names, 5)})
    return f"{title}\n{format_table(rows)}"


def format_pruning_table(rows: Sequence[JsonObject]) -> str:
    """Formats `rows`, the JSON output of `why`, with one line per level and class that prunes the pool class."""
    not_pruned = {"title": "none (allowed)", "split": "", "through_title": ""}
    return format_table(
        [
            {
                "pool class": f"{row['name']} ({row['wnid']})",
                "level": row["level"],
                "pruned by": reason["title"],
                "split": reason["split"],
                "via synset": reason["through_title"],
            }
            for row in rows
            for reason in row["pruned_by"] or [not_pruned]
        ]
    )
