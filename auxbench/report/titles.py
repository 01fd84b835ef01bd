"""Titles of the report's tables. Two tables never have the same title."""

from collections import defaultdict
from collections.abc import Sequence

from auxbench.config.benchmark import DEFAULT_PER_CLASS, PRUNE_BY
from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.results import format_heading
from auxbench.report.selection import CheckedResult
from auxbench.report.staleness import DataStatus
from auxbench.storage.files import compute_fingerprint

_STATUS_LABELS = {DataStatus.OTHER_BUILD: "earlier build", DataStatus.UNVERIFIED: "not checked against the shards"}


def format_titles(tables: Sequence[Sequence[CheckedResult]]) -> list[str]:
    """Returns a title for each of `tables`: its task and build, and whatever else separates it from the others."""
    titles = [_format_base_title(results) for results in tables]
    # Fingerprints are the last resort, since they do not say how the data differs.
    for list_terms in (_list_parameter_terms, _list_fingerprint_terms):
        indices_by_title = defaultdict(list)
        for index, title in enumerate(titles):
            indices_by_title[title].append(index)
        for indices in indices_by_title.values():
            terms_by_index = {index: list_terms(tables[index]) for index in indices}
            shared_terms = set.intersection(*map(set, terms_by_index.values()))
            for index, terms in terms_by_index.items():
                titles[index] = ", ".join([titles[index], *(term for term in terms if term not in shared_terms)])
    return titles


def _format_base_title(results: Sequence[CheckedResult]) -> str:
    record = results[0].record
    benchmark = record.benchmark
    resizing = " stretched" if benchmark.to_json().get("stretch") else ""
    terms = [f"{benchmark.size}-pixel{resizing} images", *(_list_pool_terms(record) if record.has_pool else [])]
    if label := _STATUS_LABELS.get(results[0].status):
        terms.append(label)
    return f"{format_heading([result.record for result in results])}; {', '.join(terms)}"


def _list_pool_terms(record: ResultRecord) -> list[str]:
    benchmark = record.benchmark
    terms = [f"{record.similarity} similarity"]
    if benchmark.release:
        terms.append(f"{benchmark.release} pool")
    if benchmark.per_class != DEFAULT_PER_CLASS:
        terms.append(f"{f'up to {benchmark.per_class:,}' if benchmark.per_class else 'all'} images per pool class")
    if benchmark.max_prune is not None:
        terms.append(f"max prune {benchmark.max_prune:g}")
    if benchmark.prune_by != PRUNE_BY[0]:
        terms.append(f"pruned by {benchmark.prune_by} classes")
    return terms


def _list_parameter_terms(results: Sequence[CheckedResult]) -> list[str]:
    record = results[0].record
    terms = [f"benchmark {key.replace('_', ' ')} {value}" for key, value in record.benchmark.to_json().items()]
    shot_counts = sorted({result.record.shots for result in results})
    return [*terms, f"{record.target_images:,} images", " and ".join(f"{shots}-shot" for shots in shot_counts)]


def _list_fingerprint_terms(results: Sequence[CheckedResult]) -> list[str]:
    fingerprints = results[0].record.fingerprints
    episodes = compute_fingerprint(sorted({result.record.fingerprints.episodes for result in results}))
    return [
        f"build {fingerprints.benchmark[:6]}",
        f"pool ranking {fingerprints.neighbours[:6]}",
        f"episode images {episodes[:6]}",
    ]
