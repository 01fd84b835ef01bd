"""A search index over thumbnails. Locality-sensitive hashing puts similar hashes in the same buckets."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from auxbench.numerics.rng import Integers, Keys, derive_keys, make_key
from auxbench.shards.near_duplicates.alignment import measure_similarities
from auxbench.shards.near_duplicates.hashes import (
    HASH_DIMENSION,
    HASH_NORM,
    INDEXED_WINDOWS,
    ORIENTATION_MARGIN,
    QUERY_WINDOWS,
    Hashes,
    Window,
    compute_hashes,
    list_orientations,
    orient_hashes,
    orient_thumbnails,
)
from auxbench.shards.near_duplicates.thumbnails import GreyPixels, Thumbnails

MIN_SIMILARITY = 0.85
MIN_HASH_COSINE = 0.87
MAX_HAMMING_DISTANCE = 15  # of 64 bits
TABLE_COUNT = 16
MIN_BUCKET_BITS, MAX_BUCKET_BITS = 10, 22
# These two bound the search time if thousands of images are alike.
MAX_CANDIDATES_PER_BUCKET = 64  # for each LARGE_ENTRY_COUNT entries, because buckets fill unevenly
MAX_CANDIDATE_IMAGES = 3  # aligned for each query image and partition
LARGE_ENTRY_COUNT = 1 << 20
BATCH_SIZE = 128


class Match(NamedTuple):
    """The image `query_index` is a near-duplicate of the indexed image `image_index`, with `similarity` up to 1."""

    query_index: int
    image_index: int
    similarity: float


@dataclass(frozen=True)
class DuplicateIndex:
    """A search index with one entry for each of `INDEXED_WINDOWS` in each thumbnail.

    Attributes:
        pixels: The thumbnails, [thumbnail, height, width].
        image_indices: The image of each thumbnail, [thumbnail].
        partitions: The partition of each image, [image]. Each partition gets its own quota of candidates.
        hashes: The canonical hashes, [entry, HASH_DIMENSION].
        orientations: The orientation that made each hash canonical, [entry].
        sketches: The signs of 64 random projections of each hash, [entry].
        bucket_members: The entries in each bucket, concatenated, [TABLE_COUNT * entry].
        bucket_offsets: The start of each bucket in `bucket_members`, [bucket + 1].
        digests: The pixel digest of each image, [image].
        digest_order: The image indices, stably sorted by digest, [image].
    """

    pixels: GreyPixels
    image_indices: Integers
    partitions: NDArray[np.uint8]
    hashes: Hashes
    orientations: NDArray[np.uint8]
    sketches: NDArray[np.uint64]
    bucket_members: NDArray[np.uint32]
    bucket_offsets: NDArray[np.uint32]
    digests: Keys
    digest_order: Integers

    @classmethod
    def from_thumbnails(cls, thumbnails: Thumbnails, partitions: NDArray[np.uint8] | None = None) -> DuplicateIndex:
        """Indexes `thumbnails`. `partitions` gives the partition of each image, and defaults to a single one."""
        window_count = len(INDEXED_WINDOWS)
        entry_count = window_count * len(thumbnails.pixels)
        bucket_count = 1 << min(max(entry_count.bit_length(), MIN_BUCKET_BITS), MAX_BUCKET_BITS)
        hashes, orientations = np.empty((entry_count, HASH_DIMENSION), np.int8), np.empty(entry_count, np.uint8)
        sketches, tables = np.empty(entry_count, np.uint64), np.empty((TABLE_COUNT, entry_count), np.uint32)
        for start in range(0, len(thumbnails.pixels), BATCH_SIZE):
            batch = compute_hashes(thumbnails.pixels[start : start + BATCH_SIZE], INDEXED_WINDOWS)
            batch = batch.reshape(-1, HASH_DIMENSION)
            entries = slice(start * window_count, start * window_count + len(batch))
            orientations[entries] = batch_orientations = list_orientations(batch).argmax(axis=1)
            hashes[entries] = orient_hashes(batch, batch_orientations)
            sketches[entries], tables.T[entries] = _project_hashes(hashes[entries], bucket_count)
        bucket_offsets = np.zeros(TABLE_COUNT * bucket_count + 1, np.uint32)
        for table, sizes in zip(tables, bucket_offsets[1:].reshape(TABLE_COUNT, -1), strict=True):
            sizes[:] = np.bincount(table, minlength=bucket_count)
            table[:] = np.sort(table.astype(np.int64) << 32 | np.arange(entry_count))  # a fast stable argsort
        return cls(
            thumbnails.pixels,
            thumbnails.image_indices,
            np.zeros(thumbnails.image_count, np.uint8) if partitions is None else partitions,
            hashes,
            orientations,
            sketches,
            tables.ravel(),
            bucket_offsets.cumsum(dtype=np.uint32),
            thumbnails.digests,
            np.argsort(thumbnails.digests, kind="stable"),
        )

    def save(self, directory: Path) -> None:
        """Writes one `.npy` file per attribute to `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        for name, array in vars(self).items():
            np.save(directory / f"{name}.npy", array)

    @staticmethod
    @lru_cache(maxsize=1)
    def load(directory: Path) -> DuplicateIndex:
        """Memory-maps the index saved in `directory`, so that all workers share one copy."""
        arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in directory.glob("*.npy")}
        return DuplicateIndex(**arrays)

    def find_matches(self, queries: Thumbnails) -> list[Match]:
        """Returns the near-duplicates of `queries` among the indexed images, in ascending order of similarity."""
        matches = self._search(queries.pixels, queries.image_indices, QUERY_WINDOWS, is_indexed=False)
        matches += [
            Match(query_index, int(identical[0]), 1.0)
            for query_index, identical in self._iterate_identical_images(queries.digests)
        ]
        return _select_best_matches(matches)

    def find_internal_matches(self, start: int, stop: int) -> list[Match]:
        """Returns the near-duplicates of the indexed thumbnails from `start` to `stop` among the other images."""
        # Both images of a pair become queries, so whole windows find a crop in either direction.
        stop = min(stop, len(self.pixels))
        batches = (slice(first, min(first + BATCH_SIZE, stop)) for first in range(start, stop, BATCH_SIZE))
        matches = [
            match
            for batch in batches
            for match in self._search(self.pixels[batch], self.image_indices[batch], QUERY_WINDOWS[:1], is_indexed=True)
        ]
        query_indices = np.unique(self.image_indices[start:stop])
        for position, identical in self._iterate_identical_images(self.digests[query_indices], min_count=2):
            query_index = int(query_indices[position])
            # Only the first and the preceding image, because the number of all pairs is quadratic.
            if len(earlier := identical[: identical.searchsorted(query_index)]):
                matches += [Match(query_index, int(image_index), 1.0) for image_index in earlier[[0, -1]]]
        return _select_best_matches(matches)

    def _iterate_identical_images(self, digests: Keys, min_count: int = 1) -> Iterator[tuple[int, Integers]]:
        """Yields the index of each of `digests` that at least `min_count` images have, and their ascending indices.

        This finds exact copies that have too little detail to align. A uniform image matches nothing.
        """
        starts = self.digests.searchsorted(digests, "left", self.digest_order)
        stops = self.digests.searchsorted(digests, "right", self.digest_order)
        for index in np.flatnonzero((stops - starts >= min_count) & (digests != 0)).tolist():
            yield index, self.digest_order[starts[index] : stops[index]]

    def _search(
        self, pixels: GreyPixels, query_indices: Integers, windows: tuple[Window, ...], is_indexed: bool
    ) -> list[Match]:
        hashes = compute_hashes(pixels, windows).reshape(-1, HASH_DIMENSION)
        is_probed = list_orientations(hashes, ORIENTATION_MARGIN) & hashes.any(axis=1, keepdims=True)
        hash_indices, orientations = np.nonzero(is_probed)
        probes, entries, dot_products = self._find_similar_hashes(orient_hashes(hashes[hash_indices], orientations))
        query_thumbnails, thumbnails = hash_indices[probes] // len(windows), entries // len(INDEXED_WINDOWS)
        queries, images = query_indices[query_thumbnails], self.image_indices[thumbnails]
        pairs = np.argsort(-dot_products, kind="stable")
        quotas = queries << 9 | self.partitions[images]
        if is_indexed:
            pairs = pairs[queries[pairs] != images[pairs]]
            quotas |= (images < queries) << 8  # later copies of a query must not crowd out its earlier original
        pairs = pairs[_rank_within_groups(query_thumbnails[pairs] << 32 | thumbnails[pairs]) == 0]
        image_pairs = queries[pairs] << 32 | images[pairs]
        is_first = _rank_within_groups(image_pairs) == 0
        is_within_quota = _rank_within_groups(quotas[pairs[is_first]]) < MAX_CANDIDATE_IMAGES
        pairs = pairs[np.isin(image_pairs, image_pairs[is_first][is_within_quota])]
        if not len(pairs):
            return []
        similarities = measure_similarities(
            orient_thumbnails(pixels[query_thumbnails[pairs]], orientations[probes[pairs]]),
            orient_thumbnails(self.pixels[thumbnails[pairs]], self.orientations[entries[pairs]].astype(np.int64)),
        )
        matches = map(
            Match, queries[pairs].tolist(), images[pairs].tolist(), similarities.round(3).tolist(), strict=True
        )
        return [match for match in matches if match.similarity >= MIN_SIMILARITY]

    def _find_similar_hashes(self, hashes: Hashes) -> tuple[Integers, Integers, Integers]:
        """Returns the index in `hashes`, the entry and the dot product of each pair that reaches `MIN_HASH_COSINE`."""
        bucket_count = len(self.bucket_offsets) // TABLE_COUNT
        sketches, buckets = _project_hashes(hashes, bucket_count)
        flat_buckets = (buckets + bucket_count * np.arange(TABLE_COUNT)).ravel()
        starts = self.bucket_offsets.take(flat_buckets).astype(np.int64)
        max_size = MAX_CANDIDATES_PER_BUCKET * max(1, len(self.hashes) // LARGE_ENTRY_COUNT)
        sizes = np.minimum(self.bucket_offsets.take(flat_buckets + 1) - starts, max_size)
        # One (probe, entry) pair for each member of each bucket that a hash falls in.
        probes = np.repeat(np.arange(len(hashes)), sizes.reshape(-1, TABLE_COUNT).sum(axis=1))
        entries = self.bucket_members.take(np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(len(probes)))
        is_near = np.bitwise_count(sketches.take(probes) ^ self.sketches.take(entries)) <= MAX_HAMMING_DISTANCE
        probes, near_entries = probes[is_near], entries[is_near].astype(np.int64)
        dot_products = np.einsum(
            "pd,pd->p", hashes.take(probes, axis=0), self.hashes.take(near_entries, axis=0), dtype=np.int16
        )
        is_similar = dot_products >= MIN_HASH_COSINE * HASH_NORM**2
        return probes[is_similar], near_entries[is_similar], dot_products[is_similar]


def _select_best_matches(matches: list[Match]) -> list[Match]:
    """Returns the best of `matches` for each pair of images, in ascending order of similarity."""
    best_matches = {match[:2]: match for match in sorted(matches)}
    return sorted(best_matches.values(), key=lambda match: (match.similarity, -match.image_index))


def _project_hashes(hashes: Hashes, bucket_count: int) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
    """Returns the sketch of each of `hashes`, [hash], and its bucket in each table, [hash, TABLE_COUNT]."""
    sign_bytes = np.packbits(hashes.astype(np.float32) @ _build_hyperplanes() > 0, axis=1, bitorder="little")
    words = sign_bytes.view("<u2").astype(np.uint32)
    # Each table has 16 hyperplanes of its own. A large index needs more bits, and takes them from the next table.
    return sign_bytes.view("<u8")[:, 0], (words | np.roll(words, -1, axis=1) << 16) & np.uint32(bucket_count - 1)


@cache
def _build_hyperplanes() -> NDArray[np.float32]:
    """Returns random normal vectors of -1 and 1, [HASH_DIMENSION, bit]."""
    keys = derive_keys(make_key("planes"), np.arange(HASH_DIMENSION * 16 * TABLE_COUNT))
    return (keys & np.uint64(2)).astype(np.float32).reshape(HASH_DIMENSION, -1) - 1


def _rank_within_groups(keys: Integers) -> Integers:
    """Returns, for each of `keys`, the number of equal keys before it."""
    order = np.argsort(keys, kind="stable")
    sorted_keys, ranks = keys[order], np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return ranks
