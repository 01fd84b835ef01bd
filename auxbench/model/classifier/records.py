"""What a model stores about each labelled image besides its features, and the search for copies among such records.

Records come from a small-scale decode that needs no backbone, so that all checks of the input precede the embedding.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from auxbench.model.classifier.images import ImageItem, ImagesByClass
from auxbench.runtime.progress import Progress
from auxbench.shards.images import UnusableImageError, decode_image, prepare_image
from auxbench.shards.near_duplicates.index import BATCH_SIZE, DuplicateIndex
from auxbench.shards.near_duplicates.thumbnails import THUMBNAIL_SIZE, ReducedImage, Thumbnails, reduce_views
from auxbench.shards.source_images import load_content
from auxbench.shards.target_duplicates import MIN_SAME_ROLE_SIMILARITY

DECODE_SIZE = 128  # stored digests depend on it, because a JPEG is decoded at a scale that gives at least this size
THUMBNAIL_BYTES = THUMBNAIL_SIZE**2
UNKNOWN_PATH = "(an image of the earlier model)"


@dataclass(frozen=True)
class ImageRecord:
    """A labelled image. A model of 0.2.0 stored only the `label` and the `digest`.

    Attributes:
        label: The name of its class.
        digest: A 56-bit hash of its pixels.
        path: The path from which it was read, for messages.
        thumbnails: Greyscale thumbnails for the near-duplicate search. The default matches nothing.
        is_edited: Whether `--add` or `--rename` set the label, which the original source may therefore contradict.
        former_labels: The labels that such edits replaced.
    """

    label: str
    digest: int
    path: str = UNKNOWN_PATH
    thumbnails: tuple[bytes, ...] = (bytes(THUMBNAIL_BYTES),)
    is_edited: bool = False
    former_labels: tuple[str, ...] = ()

    def relabel(self, label: str) -> Self:
        """Return a copy that an edit has given `label`."""
        former_labels = tuple(name for name in (*self.former_labels, self.label) if name != label)
        return replace(self, label=label, is_edited=True, former_labels=former_labels)


@dataclass
class InspectedImages:
    """The `records` of the readable images, one of the `images` with each digest, and the `unreadable_files`."""

    records: list[ImageRecord] = field(default_factory=list)
    images: dict[int, ImageItem] = field(default_factory=dict)
    unreadable_files: list[dict[str, str]] = field(default_factory=list)


def inspect_images(images_by_class: ImagesByClass, crop_size: int | None = None) -> InspectedImages:
    """Decode `images_by_class` at a small scale, and compute their records.

    Args:
        images_by_class: The images of each class.
        crop_size: For a model of 0.2.0, the side of the central square that its digests cover. Otherwise None, and a
            digest covers the whole image.
    """
    inspected = InspectedImages()
    with Progress("Checking", sum(map(len, images_by_class.values())), "images") as progress:
        for label, images in images_by_class.items():
            for path, content in images:
                try:
                    prepared = prepare_image(load_content(content, ignore_suffix=True), crop_size or DECODE_SIZE)
                except UnusableImageError as error:
                    inspected.unreadable_files.append({"path": path, "reason": str(error)})
                else:
                    if crop_size:
                        data = decode_image(prepared.encoded).tobytes()
                    else:
                        data = str(prepared.uncropped.size).encode() + prepared.uncropped.tobytes()
                    digest = int.from_bytes(hashlib.sha256(data).digest()[:7])
                    thumbnails = tuple(reduce_views(prepared.views, prepared.uncropped).views)
                    inspected.records.append(ImageRecord(label, digest, path, thumbnails))
                    inspected.images.setdefault(digest, (path, content))
                progress.advance()
    return inspected


def find_near_duplicate_pairs(records: Sequence[ImageRecord]) -> list[tuple[int, int]]:
    """Return the sorted index pairs of `records` that show the same picture, possibly resized, mirrored or cropped."""
    if not records:
        return []
    thumbnails = _build_thumbnails(records)
    matches = DuplicateIndex.from_thumbnails(thumbnails).find_internal_matches(0, len(thumbnails.pixels))
    pairs = (match[:2] for match in matches if match.similarity >= MIN_SAME_ROLE_SIMILARITY)
    return sorted({(min(pair), max(pair)) for pair in pairs})


def find_known_images(known_records: Sequence[ImageRecord], records: Sequence[ImageRecord]) -> set[int]:
    """Return the indices of the `records` that are identical to, or near-duplicates of, any of `known_records`."""
    if not known_records:
        return set()
    index = DuplicateIndex.from_thumbnails(_build_thumbnails(known_records))
    return {
        start + match.query_index
        for start in range(0, len(records), BATCH_SIZE)
        for match in index.find_matches(_build_thumbnails(records[start : start + BATCH_SIZE]))
        if match.similarity >= MIN_SAME_ROLE_SIMILARITY
    }


def assign_groups(records: Sequence[ImageRecord], pairs: Sequence[tuple[int, int]]) -> list[int]:
    """Return, for each of `records`, the lowest index in its class that a chain of near-duplicate `pairs` reaches."""
    parents = list(range(len(records)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second in pairs:
        if records[first].label == records[second].label:
            low, high = sorted((find_root(first), find_root(second)))
            parents[high] = low
    return list(map(find_root, range(len(records))))


def _build_thumbnails(records: Sequence[ImageRecord]) -> Thumbnails:
    return Thumbnails.from_views([ReducedImage(list(record.thumbnails), record.digest) for record in records])
