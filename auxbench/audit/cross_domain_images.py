"""Searches the images of one benchmark for near-duplicates of another benchmark's images."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from auxbench.audit.duplicates import compute_stored_thumbnails
from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import Progress
from auxbench.shards.jobs import PREPROCESSING_VERSION, get_thumbnails_path, list_readable_sources
from auxbench.shards.near_duplicates.index import BATCH_SIZE, DuplicateIndex
from auxbench.shards.near_duplicates.thumbnails import Thumbnails
from auxbench.shards.read import ClassShard, Shards
from auxbench.shards.stored_thumbnails import read_thumbnails
from auxbench.storage.files import compute_fingerprint, read_json, write_json


class CrossDomainCopy(NamedTuple):
    """The image `trained_index` of the source is a near-duplicate of the image `evaluated_index` of the target."""

    trained_index: int
    evaluated_index: int
    similarity: float


def find_cross_domain_copies(
    source: Shards, trained: list[ClassShard], target: Shards, evaluated: list[ClassShard]
) -> list[CrossDomainCopy]:
    """Returns the near-duplicates between the classes `trained` of `source` and `evaluated` of `target`.

    The matches of each class of `trained` are cached in the target's runs directory.
    """
    benchmark = target.benchmark
    key = compute_fingerprint(PREPROCESSING_VERSION, [shard.sha256 for shard in evaluated])
    cache_path = benchmark.workspace.get_runs_directory(benchmark.name) / "cross-domain" / f"{key}.json"
    matches: dict[str, Any] = {}  # by checksum: rows of (position in the class, position in `evaluated`, similarity)
    with suppress(AuxbenchError, KeyError):
        matches = read_json(cache_path)["matches"]
    if pending := [shard for shard in trained if shard.sha256 not in matches]:
        evaluated_thumbnails = Thumbnails.concatenate([_load_class_thumbnails(target, shard) for shard in evaluated])
        index = DuplicateIndex.from_thumbnails(evaluated_thumbnails)
        with Progress("Comparing with the training images", len(pending), "classes") as progress:
            for shard in pending:
                matches[shard.sha256] = _search_class(index, _load_class_thumbnails(source, shard))
                progress.advance()
        write_json(cache_path, {"matches": matches}, indent=None)
    evaluated_indices = np.concatenate([np.arange(0), *(shard.list_image_indices() for shard in evaluated)])
    return [
        CrossDomainCopy(int(shard.list_image_indices()[position]), int(evaluated_indices[match]), similarity)
        for shard in trained
        for position, match, similarity in matches[shard.sha256]
        if similarity >= max(source.benchmark.spec.min_copy_similarity, benchmark.spec.min_copy_similarity)
    ]


def _search_class(index: DuplicateIndex, thumbnails: Thumbnails) -> list[tuple[int, int, float]]:
    return [
        (start + match.query_index, match.image_index, match.similarity)
        for start in range(0, thumbnails.image_count, BATCH_SIZE)
        for match in index.find_matches(
            thumbnails.select_images(np.arange(start, min(start + BATCH_SIZE, thumbnails.image_count)))
        )
    ]


def _load_class_thumbnails(shards: Shards, shard: ClassShard) -> Thumbnails:
    """Prefers the saved thumbnails, whose uncropped view matches a copy that was stretched instead of cropped.

    Pool classes, remote shards and shards of release 0.2.0 have none, so their stored images are reduced.
    """
    directory = shards.benchmark.workspace.get_shards_directory(shards.benchmark.name)
    path = get_thumbnails_path(directory, shard.file.removesuffix(".tar"))
    if path.exists() and (metadata := read_json(path.with_suffix(".json")))["sha256"] == shard.sha256:
        positions = {name: position for position, name in enumerate(list_readable_sources(metadata))}
        stored_positions = np.array([positions[name] for name in metadata["source"]], dtype=np.int64)
        return read_thumbnails(path).select_images(stored_positions)
    return compute_stored_thumbnails(shards, shard.list_image_indices())
