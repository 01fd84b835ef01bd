"""Summarizes an audit as one outcome for each kind of leak."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from auxbench.audit.checks import MissingCheck, list_missing_checks
from auxbench.benchmark.manifests import Benchmark
from auxbench.shards.read import Shards

CLEAR, AS_PUBLISHED, NOT_CHECKED, LEAK = "clear", "as published", "not checked", "leak"

type Finding = dict[str, Any]


class CheckOutcome(NamedTuple):
    """The `status` of one kind of leak, a `detail` on what was done, and a `command` that would clear it, if any."""

    check: str
    status: str
    detail: str
    command: str | None = None


def list_check_outcomes(
    benchmark: Benchmark, shards: Shards | None, duplicates: dict[str, list[Finding]], ancestors: list[Finding]
) -> Iterator[CheckOutcome]:
    """Yields the outcome of each check.

    Args:
        benchmark: The audited benchmark.
        shards: Its shards, or None if it has none.
        duplicates: The rows of `copies.parquet`, grouped by the result of `classify_duplicate`.
        ancestors: The ancestors of test classes that some level allows.
    """
    missing = {check.name: check for check in list_missing_checks(benchmark, shards)}
    if ancestors:
        command = missing["ancestors"].command if "ancestors" in missing else None
        yield CheckOutcome("ancestors", LEAK, f"{len(ancestors):,} ancestors of test classes are in the pool", command)
    else:
        yield CheckOutcome("ancestors", CLEAR, "no level allows an ancestor of a test class")
    if "class_overlap" in missing:
        yield _describe_missing_check("class_overlap", missing["class_overlap"])
    elif benchmark.is_standard:
        yield CheckOutcome("class_overlap", AS_PUBLISHED, "the classes and their splits are the published ones")
    else:
        detail = "no class is in two splits under a synonym or a plural"
        if "ancestors" in missing:
            detail += "; subclasses were not checked"
        yield CheckOutcome("class_overlap", CLEAR, detail)
    for check, rows in duplicates.items():
        if shards:
            missing_check = missing.get("pool_copies" if check == "pool_copies" else "target_copies")
            yield _describe_duplicates(check, rows, shards, missing_check)
        else:
            yield CheckOutcome(check, NOT_CHECKED, "there are no shards", benchmark.format_command("shard"))
    yield CheckOutcome("query_order", CLEAR, "methods receive queries and unlabelled images in a permuted order")


def classify_duplicate(row: Finding) -> str:
    """Returns the check that `row` of `copies.parquet` belongs to."""
    if row["split"] != "train":
        return "pool_copies" if row["split"] == "pool" else "held_out_copies"
    return "base_split_copies" if row["original_split"] == "train" else "training_copies"


def _describe_missing_check(check: str, missing_check: MissingCheck) -> CheckOutcome:
    return CheckOutcome(check, NOT_CHECKED, missing_check.description, missing_check.command)


def _describe_duplicates(
    check: str, rows: list[Finding], shards: Shards, missing_check: MissingCheck | None
) -> CheckOutcome:
    kept_count = len({(row["split"], row["name"], row["source"]) for row in rows if row["kept"]})
    is_keeping_all = shards.metadata["settings"]["keep_copies"]
    if kept_count and check == "held_out_copies" and shards.benchmark.is_standard:
        return CheckOutcome(check, AS_PUBLISHED, f"{kept_count:,} kept, so that the episodes are the published ones")
    if kept_count and (missing_check or is_keeping_all):
        command = shards.format_shard_command("--drop-copies") if is_keeping_all else shards.format_shard_command()
        return CheckOutcome(check, LEAK, f"{kept_count:,} kept", command)
    if missing_check and check == "pool_copies":  # the audit itself searched the target images
        return _describe_missing_check(check, missing_check)
    detail = f"{sum(not row['kept'] for row in rows):,} excluded" if rows else "none found"
    if kept_count and check == "training_copies":
        detail += f"; {kept_count:,} stored as published base images, and never trained on"
    elif kept_count:
        detail += f"; {kept_count:,} stored, and left out of base training if they match a base val or test image"
    return CheckOutcome(check, CLEAR, detail)
