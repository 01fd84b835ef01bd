"""Reads and validates a file of exported episodes, for `eval --replay`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from auxbench.config.common import LEVELS
from auxbench.config.episodes import EVAL_SPLITS
from auxbench.episodes.sampler import NO_INDEX, Episodes
from auxbench.errors import AuxbenchError
from auxbench.numerics.rng import Integers
from auxbench.shards.jobs import POOL_SPLIT
from auxbench.shards.read import ClassShard, Shards
from auxbench.storage.files import check_format_version, wrap_read_errors

MAX_FILE_BYTES = 1 << 30

LIST_FIELDS = ("support", "queries", "pseudo_shots", "pseudo_classes")  # each has a list of names for each class

type EpisodeRecord = dict[str, Any]


@dataclass(frozen=True)
class Replay:
    """The `episodes` of an exported file, with the `split`, `level` and `seed` that they were sampled with."""

    split: str
    level: int
    seed: int
    episodes: Episodes


def read_episodes(path: Path, shards: Shards) -> Replay:
    """Reads the Parquet or JSON Lines file at `path`, and resolves its image names to indices into `shards`.

    The episodes are validated against the benchmark, so that an edited file, or one exported from another benchmark,
    cannot leak held-out classes into the pseudo shots.

    Raises:
        AuxbenchError: If the file is malformed, names a missing class or image, or uses a pruned pool class.
    """
    with wrap_read_errors(path, "--replay expects a file written by `auxbench episodes`.", IndexError, RecursionError):
        records = _read_records(path)
        check_format_version(max(_get_integer(record, "format_version") for record in records), path)
        _check_fields(records)
        sampling_parameters = {
            (record["split"], _get_integer(record, "level"), _get_integer(record, "seed")) for record in records
        }
        split, level, seed = next(iter(sampling_parameters))
        if len(sampling_parameters) > 1 or split not in EVAL_SPLITS or level not in LEVELS:
            raise ValueError("all episodes must have the same seed, split (val or test) and level (0 to 3)")
        resolver = _NameResolver(path, shards, records, split, level)
        return Replay(split, level, seed, _build_episodes(records, resolver))


def _read_records(path: Path) -> list[EpisodeRecord]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the file exceeds the size limit of {MAX_FILE_BYTES >> 30} GiB")
    if path.suffix.lower() == ".parquet":
        records: list[EpisodeRecord] = pq.ParquetFile(path).read().to_pylist()
    else:
        records = [json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    if len(records) < 2:
        raise ValueError(f"a confidence interval needs at least 2 episodes, but the file has {len(records)}")
    return records


def _get_integer(record: EpisodeRecord, field: str) -> int:
    """Also accepts `"1"` and `1.0`, which other tools write when they convert the file."""
    if not isinstance(record, dict) or field not in record:
        raise ValueError(f"an episode has no `{field}` field")
    if not (match := re.fullmatch(r"\s*(\d{1,18})(?:\.0*)?\s*", str(record[field]))):
        raise ValueError(f"`{field}` must be a whole number, not {str(record[field])[:40]!r}")
    return int(match[1])


def _check_fields(records: list[EpisodeRecord]) -> None:
    """Raises ValueError unless every record has all fields, and as many classes and images as the first."""
    for number, record in enumerate(records, 1):
        for field in ("dataset", "split", "episode", "classes", *LIST_FIELDS):
            if field not in record:
                raise ValueError(f"record {number} has no `{field}` field")
        if not _is_name_list(record["classes"]) or len(record["classes"]) < 2:
            raise ValueError(f"`classes` of record {number} must be a list of at least 2 names")
        ways = len(records[0]["classes"])
        if len(record["classes"]) != ways:
            raise ValueError(f"record {number} has {len(record['classes'])} classes, but record 1 has {ways}")
        for field in LIST_FIELDS:
            lists = record[field]
            if not isinstance(lists, list) or len(lists) != ways or not all(map(_is_name_list, lists)):
                raise ValueError(f"`{field}` of record {number} must have a list of names for each of {ways} classes")
        for field in ("support", "queries"):
            expected_count = len(records[0][field][0])
            if other_counts := set(map(len, record[field])) - {expected_count}:
                raise ValueError(
                    f"`{field}` of record {number} has {min(other_counts)} images for a class, but record 1 starts "
                    f"with {expected_count}. Every class of every episode needs the same number"
                )
        if list(map(len, record["pseudo_shots"])) != list(map(len, record["pseudo_classes"])):
            raise ValueError(f"`pseudo_shots` and `pseudo_classes` of record {number} differ in length")


def _is_name_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


class _NameResolver:
    """Maps the class names and source paths in `records` to class indices and image indices."""

    def __init__(self, path: Path, shards: Shards, records: list[EpisodeRecord], split: str, level: int) -> None:
        benchmark = shards.benchmark
        self._path, self._level = path, level
        self.class_indices = {name: index for index, name in enumerate(benchmark.list_class_names(split))}
        self._pool_indices = {wnid: index for index, wnid in enumerate(benchmark.pool)}
        self._excluded_mask = benchmark.compute_excluded_mask(level, split)
        names = {name for record in records for name in record["classes"]}
        wnids = {wnid for record in records for way in record["pseudo_classes"] for wnid in way}
        if unknown_names := (names - self.class_indices.keys()) | (wnids - self._pool_indices.keys()):
            raise AuxbenchError(
                f"{path} names class {min(unknown_names)}, which is not among the {split} or pool classes of "
                f"{benchmark.name}. It was exported from {records[0]['dataset']}: build that benchmark with the same "
                "pool."
            )
        # Keyed by (in_pool, class name, source path or file name). None marks an ambiguous file name.
        self._image_indices: dict[tuple[bool, str, str], int | None] = {}
        target_classes = shards.require_classes(split, list(self.class_indices))
        pool_classes = shards.require_classes(POOL_SPLIT, sorted(wnids), "--all")
        self._index_images(shards, target_classes, in_pool=False)
        self._index_images(shards, pool_classes, in_pool=True)

    def _index_images(self, shards: Shards, classes: list[ClassShard], in_pool: bool) -> None:
        indices = np.concatenate([np.arange(0), *(shard.list_image_indices() for shard in classes)])
        source_names = shards.read_source_names(indices)
        # Also index by file name, because another layout of the same data set has the same files at other paths.
        for index, (name, source) in source_names.items():
            key = (in_pool, name, PurePosixPath(source).name)
            self._image_indices[key] = None if key in self._image_indices else index
        self._image_indices |= {(in_pool, name, source): index for index, (name, source) in source_names.items()}

    def get_image_index(self, class_name: str, source: str, in_pool: bool = False) -> int:
        """Returns the index of the image of `class_name` at the path `source`, or else with the same file name."""
        index_by_file_name = self._image_indices.get((in_pool, class_name, PurePosixPath(source).name))
        index = self._image_indices.get((in_pool, class_name, source), index_by_file_name)
        if index is None:
            raise AuxbenchError(
                f"{self._path} names image {source} of class {class_name}, which is missing from the shards. "
                "Shard the sources that the file was exported from, with the same --per-class."
            )
        return index

    def check_pseudo_classes(self, record: EpisodeRecord) -> None:
        """Raises `AuxbenchError` if a class of the episode `record` prunes one of its pseudo classes."""
        class_indices = [self.class_indices[name] for name in record["classes"]]
        for wnid in sorted({wnid for way in record["pseudo_classes"] for wnid in way}):
            if self._excluded_mask[class_indices, self._pool_indices[wnid]].any():
                raise AuxbenchError(
                    f"Episode {record['episode']} of {self._path} has pseudo shots of {wnid}, which this benchmark "
                    f"prunes for that episode at level {self._level}. Rebuild the benchmark with the options that it "
                    "had when the file was exported."
                )


def _resolve_images(records: list[EpisodeRecord], field: str, resolver: _NameResolver) -> Integers:
    """Returns the image indices of `field` ("support" or "queries") as [episode, way, image]."""

    def resolve_episode(record: EpisodeRecord) -> list[list[int]]:
        ways = zip(record["classes"], record[field], strict=True)
        return [[resolver.get_image_index(name, source) for source in sources] for name, sources in ways]

    indices = np.array([resolve_episode(record) for record in records], dtype=np.int64)
    if not indices.size and field == "queries":
        raise ValueError(f"the `{field}` field has no images")
    return indices


def _build_episodes(records: list[EpisodeRecord], resolver: _NameResolver) -> Episodes:
    support, queries = _resolve_images(records, "support", resolver), _resolve_images(records, "queries", resolver)
    max_pseudo_shots = max(1, *(len(way) for record in records for way in record["pseudo_shots"]))
    pseudo = np.full((*support.shape[:2], max_pseudo_shots), NO_INDEX)
    for episode_index, record in enumerate(records):
        resolver.check_pseudo_classes(record)
        target_images = np.concatenate([support[episode_index], queries[episode_index]], axis=1)
        if len(np.unique(target_images)) < target_images.size or len(set(record["classes"])) < len(record["classes"]):
            raise ValueError(f"episode {record['episode']} has a duplicate class or image")
        ways = zip(pseudo[episode_index], record["pseudo_classes"], record["pseudo_shots"], strict=True)
        for way_indices, wnids, sources in ways:
            way_indices[: len(sources)] = [
                resolver.get_image_index(wnid, source, in_pool=True)
                for wnid, source in zip(wnids, sources, strict=True)
            ]
    classes = np.array([[resolver.class_indices[name] for name in record["classes"]] for record in records])
    return Episodes.from_balanced_queries(classes, support, queries, pseudo)
