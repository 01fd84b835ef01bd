"""Lists the near-duplicates among a benchmark's own images, for the audit."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from auxbench.numerics.rng import Integers
from auxbench.runtime.parallel import WorkerPool
from auxbench.shards.index import DUPLICATES_FILE
from auxbench.shards.jobs import PREPROCESSING_VERSION
from auxbench.shards.near_duplicates.index import BATCH_SIZE
from auxbench.shards.near_duplicates.thumbnails import Thumbnails, reduce_views
from auxbench.shards.read import Shards
from auxbench.shards.target_duplicates import SPLIT_PRIORITY, TargetImage, list_pairs, search_targets


def list_duplicates(shards: Shards) -> list[dict[str, Any]]:
    """Returns the rows of `copies.parquet` in `shards`.

    Shards of an earlier version list only the pool's near-duplicates, so their stored target images are searched now.
    """
    rows: list[dict[str, Any]] = shards.open_table(DUPLICATES_FILE).read().to_pylist()
    return rows if shards.checks_version >= PREPROCESSING_VERSION else rows + _search_stored_images(shards)


def compute_stored_thumbnails(shards: Shards, image_indices: Integers) -> Thumbnails:
    """Returns the thumbnails of the images at `image_indices`, as `shards` store them."""
    starts = range(0, len(image_indices), BATCH_SIZE)
    batches = (shards.read_images(image_indices[start : start + BATCH_SIZE]) for start in starts)
    return Thumbnails.concatenate(
        [Thumbnails.from_views([reduce_views([Image.fromarray(pixels)]) for pixels in batch]) for batch in batches]
    )


def _search_stored_images(shards: Shards) -> list[dict[str, Any]]:
    split_infos = shards.metadata["splits"]
    splits_by_index = {
        index: split
        for split in SPLIT_PRIORITY
        if split in split_infos
        for shard in shards.require_classes(split, split_infos[split]["classes"])
        for index in shard.list_image_indices().tolist()
    }
    names = shards.read_source_names(np.array(list(splits_by_index)))
    images = [TargetImage(split, *names[index]) for index, split in splits_by_index.items()]
    thumbnails = compute_stored_thumbnails(shards, np.array(list(splits_by_index)))
    with tempfile.TemporaryDirectory() as directory, WorkerPool() as worker_pool:
        pairs = list_pairs(images, search_targets(thumbnails, images, Path(directory), worker_pool))
    return [
        pair.image._asdict()
        | {f"original_{field}": value for field, value in pair.original._asdict().items()}
        | {"similarity": pair.similarity, "kept": True}
        for pair in pairs
    ]
