"""The `why` command: reports which target classes prune a pool class, and through which ancestor."""

from typing import Any

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.pool import list_pruning_senses
from auxbench.benchmark.target_classes import TargetClass
from auxbench.config.common import LEVELS
from auxbench.errors import AuxbenchError, UsageError
from auxbench.sources.class_source import normalize_class_name
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.names import describe_synset, format_unknown_names, resolve_synsets
from auxbench.taxonomy.pruning import Pruner
from auxbench.taxonomy.wordnet import load_wordnet
from auxbench.workspace import Workspace


def explain_pruning(workspace: Workspace, dataset: str | None, label: str) -> list[dict[str, Any]]:
    """Lists the target classes that prune a pool class at each level.

    Args:
        workspace: The workspace that contains the benchmark.
        dataset: The benchmark name, or None for the default benchmark.
        label: A wnid or class name.

    Returns:
        One record for each level and each sense of `label` that is in the pool.

    Raises:
        UsageError: `label` is not in WordNet.
        AuxbenchError: No sense of `label` is in the pool.
    """
    class_name = normalize_class_name(label)
    if not (senses := resolve_synsets(class_name)):
        raise UsageError(f"This wnid or class name is not in WordNet 3.0:\n{format_unknown_names([class_name])}")
    benchmark = Benchmark.open(workspace, dataset)
    config = benchmark.metadata["settings"]
    if not (pool_senses := [wnid for wnid in senses if wnid in benchmark.pool]):
        raise AuxbenchError(
            f"{describe_synset(senses[0])} is not in the pool, so no class prunes it. The auxiliary data does not "
            f"contain it, or has fewer than {config['min_images']:,} images of it (--min-images)."
        )
    named_senses = list_pruning_senses(benchmark.metadata["named_pool_classes"], config["prune_ancestors"])
    pruner = Pruner(benchmark.pool, named_senses, config["max_prune"])
    classes_by_name = {target.name: target for target in benchmark.classes}
    pruned_by = {level: benchmark.read_pruning_classes(level) for level in LEVELS}
    return [
        {
            "wnid": wnid,
            "name": load_wordnet().get_name(wnid),
            "level": level,
            "allowed": not pruned_by[level][wnid],
            "pruned_by": [_build_reason(classes_by_name[name], wnid, level, pruner) for name in pruned_by[level][wnid]],
        }
        for wnid in pool_senses
        for level in LEVELS
    ]


def _build_reason(target: TargetClass, wnid: str, level: int, pruner: Pruner) -> dict[str, Any]:
    root = pruner.find_pruning_root(target.wnids, level, wnid)
    return {
        "name": target.name,
        "title": target.title,
        "split": target.split,
        "through": root,
        "through_title": Concept.from_synset(root).title if root else "ancestor of the class",
    }
