"""Checks what a model of one benchmark was trained on against the classes and images of another benchmark."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from auxbench.audit.cross_domain_images import CrossDomainCopy, find_cross_domain_copies
from auxbench.audit.summary import CLEAR, NOT_CHECKED, Finding
from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.target_classes import TargetClass
from auxbench.benchmark.train_class_similarity import NEVER_PRUNED, compute_first_pruning_levels
from auxbench.config.training import TrainConfig
from auxbench.episodes.class_sets import build_held_out_class_set, build_training_class_set
from auxbench.errors import format_truncated_list
from auxbench.runtime.progress import log
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.jobs import POOL_SPLIT
from auxbench.shards.read import Shards
from auxbench.taxonomy.names import list_singular_forms
from auxbench.taxonomy.wordnet import load_wordnet

OVERLAP = "overlap"
MAX_LISTED_FINDINGS = 20  # of the copies and of the related classes


class TrainedClass(NamedTuple):
    """The class `name` of the source benchmark's `split` or pool, whose images influenced a model's weights."""

    split: str
    name: str


def list_trained_classes(
    source: BenchmarkData,
    config: TrainConfig,
    backbone_metadata: Mapping[str, Any],
    *,
    has_method_weights: bool,
    method_reads_pool: bool,
    has_helper_classes: bool = True,
) -> list[TrainedClass] | None:
    """Returns the classes of `source` that a model was trained, fitted or selected on, or None if they are unknown.

    Args:
        source: The benchmark that the model was trained on.
        config: The options of that training.
        backbone_metadata: The metadata of the backbone's checkpoint.
        has_method_weights: Whether the method has a checkpoint, which the validation classes select or fit.
        method_reads_pool: Whether the method's training reads the pool.
        has_helper_classes: Whether the method's training episodes included helper classes.
    """
    if backbone_metadata.get("pretrained") or "classes" not in backbone_metadata:
        return None
    benchmark, names = source.benchmark, set(backbone_metadata["classes"])
    train_names = benchmark.list_class_names("train")
    is_validated = has_method_weights or any("validation" in entry for entry in backbone_metadata.get("curve", ()))
    validation_names = benchmark.list_class_names("val") if is_validated else []
    if has_method_weights and benchmark.pool:
        no_helper = config.no_helper or not has_helper_classes
        class_set = build_training_class_set(source, replace(config, no_helper=no_helper))
        shards = class_set.classes
        if method_reads_pool:
            shards = [*shards, *class_set.pool, *build_held_out_class_set(source, "val", config.level).pool]
            # A method that is fitted on validation episodes samples the default pseudo classes, whatever `config` says.
            shards += build_training_class_set(source, replace(config, no_helper=True, pseudo_classes="all")).pool
        names |= {shard.name for shard in shards}
    names_by_split = {"train": train_names, "val": validation_names, POOL_SPLIT: sorted(names - set(train_names))}
    return [TrainedClass(split, name) for split, split_names in names_by_split.items() for name in split_names]


def audit_cross_domain(
    source: BenchmarkData, trained: Sequence[TrainedClass] | None, target: BenchmarkData, split: str, level: int
) -> dict[str, Any]:
    """Compares the `trained` classes of `source`, and their images, with those of `split` in `target`.

    Logs a warning unless the status is `clear`. A trained pool class also overlaps if an evaluated class prunes it at
    `level`. As within one benchmark, a training class that is only that closely related does not.

    Returns:
        The `cross_domain` entry of a result, as docs/leakage.md describes it.
    """
    findings: dict[str, Any] = {"source": source.benchmark.name}
    if trained is None:
        findings |= {"status": NOT_CHECKED, "summary": "The backbone's training data is unknown."}
    else:
        findings |= _compare_classes(source.benchmark, trained, target.benchmark, split, level)
        findings |= _compare_images(source.shards, trained, target.shards, split)
        # A data set of characters has no synset to look for. Any other class without one may be a class of the other.
        needs_synsets = source.benchmark.spec.has_synsets and target.benchmark.spec.has_synsets
        findings |= _summarize_findings(findings, f"{split} classes of {target.benchmark.name}", needs_synsets)
    if findings["status"] != CLEAR:
        log.warning("Trained on %s: %s. %s", source.benchmark.name, findings["status"], findings["summary"])
    return findings


def _compare_classes(
    source: Benchmark, trained: Sequence[TrainedClass], target: Benchmark, split: str, level: int
) -> Finding:
    evaluated = [concept for concept in target.classes if concept.split == split]
    concepts = list(_resolve_concepts(source, trained))
    relations = _index_relations(evaluated)
    first_levels = compute_first_pruning_levels(source, evaluated, concepts)
    overlaps, related = [], []
    for concept, levels in zip(concepts, first_levels.T, strict=True):
        first_level = int(levels.min(initial=NEVER_PRUNED))
        finding: Finding = {"trained": concept.title, "split": concept.split}
        pruning_names = [evaluated[index].name for index in np.flatnonzero(levels == first_level)]
        if match := _find_relation(concept, relations):
            overlaps.append(finding | {"relation": match[0], "evaluated": match[1]})
        elif concept.split == POOL_SPLIT and set(concept.wnids) & set(target.spec.extra_ancestors):
            overlaps.append(finding | {"relation": "superclass", "evaluated": [entry.name for entry in evaluated]})
        elif concept.split == POOL_SPLIT and first_level <= level:
            overlaps.append(finding | {"relation": f"pruned at level {first_level}", "evaluated": pruning_names})
        elif first_level < NEVER_PRUNED:
            related.append(finding | {"from_level": first_level, "evaluated_classes": len(pruning_names)})
    return {
        "trained_classes": len(concepts),
        "evaluated_classes": len(evaluated),
        "classes_without_synset": sum(not concept.wnids for concept in (*concepts, *evaluated)),
        "class_overlaps": overlaps,
        "related_classes": sorted(related, key=lambda finding: finding["from_level"])[:MAX_LISTED_FINDINGS],
    }


def _resolve_concepts(source: Benchmark, trained: Sequence[TrainedClass]) -> Iterator[TargetClass]:
    targets = {(concept.split, concept.name): concept for concept in source.classes}
    named_senses = {senses[0]: tuple(senses) for senses in source.metadata["named_pool_classes"].values()}
    for split, name in trained:
        yield targets.get((split, name)) or TargetClass(name, named_senses.get(name, (name,)), False, split)


def _list_keys(concept: TargetClass) -> tuple[set[str], set[str], set[str]]:
    """Returns the spellings of the name of `concept`, its physical synsets, and all their ancestors."""
    wordnet = load_wordnet()
    senses = wordnet.filter_physical_senses(concept.wnids)
    ancestors = {ancestor for sense in senses for ancestor in wordnet.get_ancestor_distances(sense)}
    return {concept.name, *list_singular_forms(concept.name)}, set(senses), ancestors


def _index_relations(evaluated: Sequence[TargetClass]) -> list[dict[str, set[str]]]:
    """Returns, for each set of `_list_keys`, the names of the `evaluated` classes that have each key."""
    indexes: list[dict[str, set[str]]] = [defaultdict(set) for _ in range(3)]
    for concept in evaluated:
        for index, keys in zip(indexes, _list_keys(concept), strict=True):
            for key in keys:
                index[key].add(concept.name)
    return indexes


def _find_relation(concept: TargetClass, indexes: list[dict[str, set[str]]]) -> tuple[str, list[str]] | None:
    """Returns the closest relation of `concept` to any evaluated class in `indexes`, and the classes that have it."""
    (names, senses, ancestors), (by_name, by_sense, by_ancestor) = _list_keys(concept), indexes
    for relation, keys, index in (
        ("same name", names, by_name),
        ("same synset", senses, by_sense),
        ("subclass", ancestors, by_sense),
        ("superclass", senses, by_ancestor),
    ):
        if evaluated_names := {name for key in keys for name in index.get(key, ())}:
            return relation, sorted(evaluated_names)
    return None


def _compare_images(source: Shards, trained: Sequence[TrainedClass], target: Shards, split: str) -> Finding:
    trained_shards = [shard for entry in trained for shard in source.require_classes(entry.split, [entry.name])]
    evaluated_shards = target.require_classes(split, target.benchmark.list_class_names(split))
    copies = find_cross_domain_copies(source, trained_shards, target, evaluated_shards)
    return {
        "trained_images": sum(shard.image_count for shard in trained_shards),
        "evaluated_images": sum(shard.image_count for shard in evaluated_shards),
        "copied_images": len({copy.evaluated_index for copy in copies}),
        "copies": _describe_copies(source, target, sorted(copies, key=lambda copy: -copy.similarity)),
    }


def _describe_copies(source: Shards, target: Shards, copies: list[CrossDomainCopy]) -> list[Finding]:
    copies = copies[:MAX_LISTED_FINDINGS]
    trained_names = source.read_source_names(np.array([copy.trained_index for copy in copies], dtype=np.int64))
    evaluated_names = target.read_source_names(np.array([copy.evaluated_index for copy in copies], dtype=np.int64))
    return [
        {
            "trained": trained_names[copy.trained_index][1],
            "evaluated": evaluated_names[copy.evaluated_index][1],
            "similarity": copy.similarity,
        }
        for copy in copies
    ]


def _summarize_findings(findings: Finding, evaluated_title: str, needs_synsets: bool) -> Finding:
    overlaps, copied_count = findings["class_overlaps"], findings["copied_images"]
    examples = format_truncated_list([overlap["trained"] for overlap in overlaps], 3)
    sentences = [
        f"Trained classes that overlap the {evaluated_title}: {len(overlaps):,} of {findings['trained_classes']:,}"
        + (f" ({examples})." if overlaps else "."),
        f"Evaluated images with a copy in training: {copied_count:,} of {findings['evaluated_images']:,}.",
    ]
    status = CLEAR
    if unknown_count := findings["classes_without_synset"]:
        sentences.append(f"Classes compared by name alone, because WordNet lacks them: {unknown_count:,}.")
        if needs_synsets:
            status = NOT_CHECKED
            sentences.append("To complete the check, give their wnids in --classes.")
    return {"status": OVERLAP if overlaps or copied_count else status, "summary": " ".join(sentences)}
