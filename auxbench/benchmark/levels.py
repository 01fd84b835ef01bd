"""The `build-levels` command: prunes the pool at each level and writes the manifests."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from auxbench.benchmark import changed_inputs
from auxbench.benchmark.custom import load_custom_classes
from auxbench.benchmark.episode_capacity import warn_small_test_split
from auxbench.benchmark.manifests import Benchmark, write_table
from auxbench.benchmark.pool import Pool, list_pruning_senses, scan_pool
from auxbench.benchmark.saved_settings import apply_saved_settings, read_saved_settings
from auxbench.benchmark.target_classes import SPLITS, TargetClass, load_standard_classes
from auxbench.benchmark.targets import find_target_sources
from auxbench.config.benchmark import PRUNE_BY, RELEASES, BuildLevelsConfig
from auxbench.config.common import LEVELS
from auxbench.datasets.specs import DATASETS, DatasetSpec, get_dataset_spec
from auxbench.datasets.tables import read_release_counts
from auxbench.errors import AuxbenchError, UsageError
from auxbench.runtime.progress import log
from auxbench.sources.class_source import ClassSource, DeferredClassSource
from auxbench.sources.unused import suppress_unused_entry_log
from auxbench.storage.files import compute_fingerprint, write_json
from auxbench.taxonomy.names import describe_synset
from auxbench.taxonomy.pruning import Pruner
from auxbench.taxonomy.wordnet import load_wordnet
from auxbench.workspace import Workspace

TOP_PRUNING_CLASS_COUNT = 3  # how many of the classes that prune the most a level's summary lists
CLASS_SCHEMA = pa.schema(
    {"name": pa.string(), "split": pa.string(), "wnids": pa.list_(pa.string()), "pinned": pa.bool_()}
)


class _BuildInputs:
    """The target classes, pool and resolved options that `config` specifies in `workspace`, and their fingerprint."""

    def __init__(self, workspace: Workspace, config: BuildLevelsConfig) -> None:
        config.check_class_source()
        seed = config.seed or 0
        self.is_standard = (
            config.dataset in DATASETS and not config.classes and not _is_built_as_custom(workspace, config)
        )
        self.spec = get_dataset_spec(config.dataset) if self.is_standard else DatasetSpec()
        if not self.spec.has_synsets:
            if config.aux or config.release:
                raise UsageError(
                    f"The classes of {config.dataset} are not in WordNet, so a pool cannot be pruned for them. Remove "
                    "--aux and --release."
                )
            config = replace(config, no_aux=True)
        self.classes = (
            load_standard_classes(config.dataset)
            if self.is_standard
            else load_custom_classes(
                config.classes,
                config.images,
                seed,
                prune_ancestors=config.is_pruning_ancestors,
                needs_synsets=not config.no_aux,
            )
        )
        # Raises if a class has no images.
        self.target_sources = find_target_sources(config.images, self.classes, config.dataset) if config.images else {}
        self.release = None if config.aux or config.no_aux else config.release or RELEASES[0]
        if config.aux:
            self.unfiltered_pool = scan_pool(config.aux)
        else:
            self.unfiltered_pool = Pool(read_release_counts(self.release) if self.release else {})
        min_images = config.min_images or self.unfiltered_pool.get_default_min_images()
        self.pool = self.unfiltered_pool if config.no_aux else self.unfiltered_pool.drop_small_classes(min_images)
        self.resolved_config = {
            "dataset": config.dataset,
            "release": self.release,
            "min_images": min_images,
            "max_prune": config.max_prune,
            "prune_ancestors": config.is_pruning_ancestors,
            "prune_by": config.prune_by or PRUNE_BY[0],
        }
        if config.no_aux:
            self.resolved_config["no_aux"] = True
        if not self.is_standard:
            self.resolved_config["seed"] = seed
        self.fingerprint = compute_fingerprint(
            self.resolved_config, [asdict(target) for target in self.classes], asdict(self.pool)
        )


def _is_built_as_custom(workspace: Workspace, config: BuildLevelsConfig) -> bool:
    """Returns whether `config` rebuilds a custom benchmark with a standard name, which keeps its own classes."""
    if config.images and "all" not in config.reset:
        with suppress(AuxbenchError):  # not built yet
            benchmark = Benchmark(workspace, config.name or config.dataset)
            return benchmark.dataset == config.dataset and not benchmark.is_standard
    return False


@suppress_unused_entry_log()
def find_current_benchmark(workspace: Workspace, config: BuildLevelsConfig) -> Benchmark | None:
    """Returns the benchmark in `workspace` if it is up to date with `config` and its inputs, otherwise None."""
    with suppress(AuxbenchError):
        benchmark = Benchmark(workspace, config.name or config.dataset)
        if benchmark.fingerprint == _BuildInputs(workspace, config).fingerprint:
            return benchmark
    return None


@suppress_unused_entry_log()
def find_changed_inputs(benchmark: Benchmark) -> str | None:
    """Returns a sentence on how the class list or sources of `benchmark` have changed since `build-levels`, or None.

    It reads directory listings and cached counts only. Deleted or unreachable sources and class directories count as
    unchanged, because shards do not need them. Changes to the images of a class concern `shard`, and are not reported.
    """
    saved, change = read_saved_settings(benchmark), None
    if "classes" in saved:
        change = changed_inputs.describe_class_file_change(benchmark, saved["classes"])
    elif "images" in saved:
        change = changed_inputs.describe_image_class_change(benchmark, saved["images"])
    if not change and "aux" in saved:
        change = changed_inputs.describe_pool_change(benchmark, saved["aux"])
    return change


def build_levels(workspace: Workspace, config: BuildLevelsConfig, *, use_saved_settings: bool = True) -> Benchmark:
    """Writes the manifests for `config` to `workspace`, makes that benchmark the default, and returns it.

    If `use_saved_settings` is true, the options that `config` omits keep their values from the previous build.
    """
    name = config.name or config.dataset
    output_directory = workspace.get_manifests_directory(name)
    explicit_aux = config.aux
    if use_saved_settings:
        config = apply_saved_settings(workspace, config)
    inputs = _BuildInputs(workspace, config)
    if config.dataset in DATASETS and not inputs.is_standard:
        log.warning(
            f"{name} is a custom benchmark, not the standard {config.dataset}. For the published splits, pass another "
            "--name, without --classes."
        )
    classes, pool = inputs.classes, inputs.pool
    tables, level_summaries = _build_level_tables(classes, pool, config, inputs.spec)
    tables["classes"] = pa.Table.from_pylist([asdict(target) for target in classes], CLASS_SCHEMA)
    metadata: dict[str, Any] = {
        "name": name,
        "fingerprint": inputs.fingerprint,
        "settings": inputs.resolved_config,
        "sources": [inputs.release] if inputs.release else [str(path.resolve()) for path in config.aux],
        "image_size": inputs.spec.image_size,
        "classes": {split: sum(target.split == split for target in classes) for split in SPLITS},
        "pool_classes": len(pool.counts),
        "classes_too_small": len(inputs.unfiltered_pool.counts) - len(pool.counts),
        "named_pool_classes": pool.named,
        "levels": level_summaries,
        "class_overlap_checked": not inputs.is_standard,
    }
    with workspace.acquire_lock("manifests", name):
        # After an interruption, the previous benchmark.json still has the settings, and rejects the newer tables.
        for stem, table in tables.items():
            write_table(output_directory / f"{stem}.parquet", table, inputs.fingerprint)
        write_json(output_directory / "benchmark.json", metadata)
    # `shard` overwrites `aux` with the location that it reads images from, so `pool` records what defined the classes.
    reset_flags = [flag for flag in ("images", "aux") if {flag, "all"} & set(config.reset)]
    workspace.save_state(
        name,
        last_built=True,
        cleared_flags=["classes", "pool", *reset_flags],
        images=config.images,
        aux=explicit_aux,
        classes=config.classes,
        pool=config.aux,
    )
    benchmark = Benchmark.open(workspace, name)
    _log_senses([] if inputs.is_standard or config.no_aux else classes, pool)
    if not inputs.is_standard:
        test_names = benchmark.list_class_names("test")
        warn_small_test_split(len(test_names), _count_class_images(inputs.target_sources, test_names))
    return benchmark


def _count_class_images(source_index: Mapping[str, list[ClassSource]], names: list[str]) -> dict[str, int]:
    """Returns the image count of each class in `names`, except those that an archive must be extracted to count."""
    return {
        name: sum(source.count_images() for source in sources)
        for name in names
        if (sources := source_index.get(name))
        and not any(isinstance(source, DeferredClassSource) and source.image_count is None for source in sources)
    }


def _log_senses(classes: list[TargetClass], pool: Pool) -> None:
    if classes:
        log.info(
            "Each class prunes by all the senses listed below. To restrict them, add a `wnid` column to --classes."
        )
    for target in classes:
        log.info(f"  {target.name} ({target.split}): {'; '.join(map(describe_synset, target.wnids))}")
    if pool.named:
        log.info(
            "These pool classes were resolved by name. To select another sense, prefix the directory with its wnid."
        )
    for name, (selected_sense, *other_senses) in pool.named.items():
        suffix = f"; also pruned as {', '.join(other_senses)}" if other_senses else ""
        log.info(f"  {name}: {describe_synset(selected_sense)}{suffix}")


def _build_level_tables(
    classes: list[TargetClass], pool: Pool, config: BuildLevelsConfig, spec: DatasetSpec
) -> tuple[dict[str, pa.Table], list[dict[str, Any]]]:
    """Returns the table of each level, keyed by file stem, and the summary of each level."""
    wnids = list(pool.counts)
    senses = list_pruning_senses(pool.named, config.is_pruning_ancestors)
    pruner = Pruner(wnids, senses, config.max_prune, config.is_pruning_ancestors)
    held_out_classes = [target for target in classes if target.split != "train"]
    # With `--prune-by test`, a validation class restricts its episodes but does not prune the training pool.
    prunes_training_pool = np.array(
        [target.split == "test" or config.prune_by != "test" for target in held_out_classes]
    )
    names = [load_wordnet().get_name(wnid) for wnid in wnids]
    common_columns = {
        "wnid": pa.array(wnids, pa.string()),
        "name": pa.array(names, pa.string()),
        "images": pa.array(pool.counts.values(), pa.int64()),
    }
    tables, summaries = {}, []
    for level in LEVELS:
        excluded_mask = np.stack([pruner.compute_pruned_mask(target.wnids, level) for target in held_out_classes])
        if config.is_pruning_ancestors:
            excluded_mask |= np.isin(wnids, spec.extra_ancestors)
        pruned_mask = excluded_mask & prunes_training_pool[:, None]
        allowed_mask, pruned_counts = ~pruned_mask.any(axis=0), pruned_mask.sum(axis=1)
        level_columns = {
            "allowed": allowed_mask,
            "pruned_by": _build_name_lists(pruned_mask, held_out_classes),
            "unusable_for": _build_name_lists(excluded_mask, held_out_classes),
        }
        tables[f"level-{level}"] = pa.table(common_columns | level_columns)
        top_pruning_classes = [
            {
                "name": held_out_classes[index].name,
                "title": held_out_classes[index].title,
                "removes": int(pruned_counts[index]),
            }
            for index in np.argsort(-pruned_counts, kind="stable")[:TOP_PRUNING_CLASS_COUNT]
            if pruned_counts[index]
        ]
        summaries.append({"level": level, "allowed": int(allowed_mask.sum()), "remove_most": top_pruning_classes})
    return tables, summaries


def _build_name_lists(mask: NDArray[np.bool_], classes: list[TargetClass]) -> pa.Array:
    """Returns, for each column of `mask` (shape [class, pool class]), the names of the `classes` where it is True."""
    offsets = np.concatenate([[0], mask.sum(axis=0).cumsum()]).astype(np.int32)
    _, class_indices = mask.T.nonzero()
    return pa.ListArray.from_arrays(offsets, pa.array([target.name for target in classes]).take(class_indices))
