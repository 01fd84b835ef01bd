"""Plain-text table layout, and the output of the commands that build and check a benchmark."""

from collections.abc import Mapping, Sequence
from typing import Any

lazy from tabulate import tabulate

from auxbench.config.common import LEVELS, MAX_NEIGHBOURS

type JsonObject = Mapping[str, Any]

_MAX_SECONDS_SHOWN_AS_MINUTES = 90 * 60


def escape_unprintable(value: object) -> str:
    """Returns `value` as text, with line breaks and terminal control codes replaced by escape sequences."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_table(rows: Sequence[JsonObject]) -> str:
    """Formats `rows` as a table whose headings are the keys of the first row. Integer columns are right-aligned."""
    headings = list(rows[0])
    cells = [[_format_cell(row[heading]) for heading in headings] for row in rows]
    alignments = ["right" if all(isinstance(row[heading], int) for row in rows) else "left" for heading in headings]
    return tabulate(cells, headings, "plain", disable_numparse=True, preserve_whitespace=True, colalign=alignments)


def _format_cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else escape_unprintable(value)


def format_levels(benchmark: JsonObject) -> str:
    """Formats the class counts and pruning levels of `benchmark`, the content of `benchmark.json`."""
    splits = " / ".join(f"{count} {split}" for split, count in benchmark["classes"].items())
    if not benchmark["pool_classes"]:
        return f"{benchmark['name']}: {splits} classes, and no pool"
    rows = [
        {
            "level": level["level"],
            "allowed classes": level["allowed"],
            "classes that prune the most": "; ".join(
                f"{target['title']}: {target['removes']:,}" for target in level["remove_most"]
            ),
        }
        for level in benchmark["levels"]
    ]
    return (
        f"{benchmark['name']}: {splits} classes\n"
        f"Pool: {benchmark['pool_classes']:,} classes from {', '.join(benchmark['sources'])} with at least "
        f"{benchmark['settings']['min_images']:,} images ({benchmark['classes_too_small']:,} have fewer)\n"
        f"{format_table(rows)}"
    )


def format_neighbours_summary(summary: JsonObject) -> str:
    """Formats the numbers of candidate and helper classes in `summary`, the JSON output of `neighbours`."""
    return (
        f"With {summary['similarity']} similarity, {summary['within_reach']:,} of {summary['pool_classes']:,} pool "
        f"classes are candidates for {summary['ways']}-way episodes. "
        f"Helper classes at levels 0 to 3: {', '.join(map(str, summary['helpers']))}."
    )


def format_neighbours(rows: Sequence[JsonObject]) -> str:
    """Formats the top `MAX_NEIGHBOURS` ranks at each level, from one class's `rows` of `neighbours.parquet`.

    Lower ranks are used only in episodes whose other classes prune the top ranks.
    """
    table_rows: list[JsonObject] = []
    for level in LEVELS:
        nearest_rows = [row for row in rows if row["level"] == level and row["rank"] <= MAX_NEIGHBOURS]
        cells = [(row["rank"], row["wnid"], f"{row['similarity']:.3f}", row["title"]) for row in nearest_rows]
        for rank, wnid, similarity, title in cells or [("-", "-", "-", "all pool classes are pruned")]:
            table_rows.append({"level": level, "rank": rank, "wnid": wnid, "similarity": similarity, "class": title})
    return format_table(table_rows)


def format_shards(metadata: JsonObject) -> str:
    """Formats the size of each split in `metadata`, the content of `_info.json`."""
    return format_table(
        [
            {
                "split": name,
                "classes": len(split["classes"]),
                "images": split["num_samples"],
                "MB": round(sum(split["shard_bytes"]) / 1e6),
            }
            for name, split in metadata["splits"].items()
        ]
    )


def format_estimate(estimate: JsonObject) -> str:
    """Formats the size and duration in `estimate`, the JSON output of `shard --dry-run`."""
    size = f"{estimate['classes']:,} classes, {estimate['images']:,} images and about {estimate['bytes'] / 1e9:,.2f} GB"
    if (seconds := estimate["seconds"]) is None:
        return f"To shard: {size}. No time estimate is available, because the source can only be read sequentially."
    is_long = seconds > _MAX_SECONDS_SHOWN_AS_MINUTES
    duration = f"{seconds / 3600:,.1f} hours" if is_long else f"{seconds / 60:.1f} minutes"
    return f"To shard: {size}, in about {duration} with {estimate['workers']} workers, unless limited by disk I/O."


def format_verification(verification: JsonObject) -> str:
    """Formats the corrupt files in `verification`, the JSON output of `verify`, and the command that rebuilds them."""
    total = f"{verification['files']:,} files ({verification['bytes'] / 1e6:,.0f} MB)"
    if not (corrupt_files := verification["damaged"]):
        return f"All {total} match their recorded checksums."
    return (
        f"{format_table(corrupt_files)}\nChecked {total}; those listed above are missing or corrupt. "
        f"Run `{verification['remedy']}` to rebuild them."
    )


def format_status(status: JsonObject) -> str:
    """Formats the stages of each benchmark in `status`, the JSON output of `status`, and the next command."""
    sections = [f"Workspace: {status['workspace']}"]
    if not status["benchmarks"]:
        sections[0] += "\nThe workspace has no benchmark."
    for name, stages in status["benchmarks"].items():
        rows = [{name: stage["stage"], "status": stage["status"], "": stage["detail"]} for stage in stages]
        sections.append(format_table(rows))
    return "\n\n".join([*sections, f"Next: {status['next']}"])
