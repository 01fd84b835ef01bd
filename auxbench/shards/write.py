"""Writes one class's shard and then its metadata. Runs in a worker process."""

import tarfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from auxbench.shards.colour import list_other_flattenings
from auxbench.shards.images import stretch_image
from auxbench.shards.jobs import POOL_SPLIT, ShardJob, list_readable_sources, make_sample_key
from auxbench.shards.near_duplicates.index import BATCH_SIZE, DuplicateIndex
from auxbench.shards.near_duplicates.thumbnails import ReducedImage, Thumbnails, reduce_views
from auxbench.shards.source_images import iterate_source_images
from auxbench.shards.stored_thumbnails import save_thumbnails
from auxbench.shards.tar_format import encode_member, encode_trailer
from auxbench.storage.files import compute_sha256, get_stat_signature, write_atomically, write_json


class WriteTask(NamedTuple):
    """A `job`, and the `fingerprint` and `sources_fingerprint` that it had before any archive was extracted."""

    job: ShardJob
    fingerprint: str
    sources_fingerprint: str


def write_shard(task: WriteTask) -> None:
    """Writes the tar, thumbnails and metadata of the job in `task`."""
    job = task.job
    if job.is_complete(task.fingerprint):  # Dask repeats a task if its worker died before reporting the result
        return
    preprocessor = ImagePreprocessor(job)
    metadata: dict[str, Any] = {"stamp": task.fingerprint, "most_images": job.max_image_count}
    metadata |= _write_tar(job, preprocessor.iterate_images())
    metadata |= {
        "skipped": preprocessor.skipped_files,
        "copies": preprocessor.duplicates,
        "sources": task.sources_fingerprint,
    }
    if job.split != POOL_SPLIT:
        metadata["thumbnails"] = save_thumbnails(job, Thumbnails.concatenate(preprocessor.thumbnails))
    write_json(job.metadata_path, metadata, indent=None)
    for source in job.sources:
        source.release_files()


def remove_images(job: ShardJob, excluded_sources: Collection[str]) -> None:
    """Rewrites the complete shard of the target class `job` without the images named `excluded_sources`.

    The metadata lists each under `copies`, with its position among the class's readable images.
    """
    metadata = job.read_metadata()

    def iterate_kept_images() -> Iterator[tuple[str, bytes]]:
        with job.path.open("rb") as stream:
            for source, offset, length in zip(metadata["source"], metadata["offset"], metadata["length"], strict=True):
                if source not in excluded_sources:
                    stream.seek(offset)
                    yield source, stream.read(length)

    sources = enumerate(list_readable_sources(metadata))
    copies = [(source, position) for position, source in sources if source in excluded_sources]
    write_json(job.metadata_path, metadata | _write_tar(job, iterate_kept_images()) | {"copies": copies}, indent=None)


def _write_tar(job: ShardJob, images: Iterable[tuple[str, bytes]]) -> dict[str, Any]:
    """Deletes the metadata of `job`, writes `images` to its tar, and returns the metadata that describes the tar."""
    columns: dict[str, list[Any]] = {"source": [], "offset": [], "length": [], "crc32": []}
    stem, label, extension = job.stem, str(job.label).encode(), job.extension
    job.metadata_path.unlink(missing_ok=True)
    offset = 0
    with write_atomically(job.path) as partial_path, partial_path.open("wb") as stream:
        for index, (source_name, encoded_image) in enumerate(images):
            key = make_sample_key(stem, index)
            offset += stream.write(encode_member(f"{key}.cls", label))
            columns["offset"].append(offset + tarfile.BLOCKSIZE)  # after the image's header
            offset += stream.write(encode_member(f"{key}.{extension}", encoded_image))
            columns["source"].append(source_name)
            columns["length"].append(len(encoded_image))
            columns["crc32"].append(zlib.crc32(encoded_image))
        stream.write(encode_trailer(offset))
    return {"revision": get_stat_signature(job.path), "sha256": compute_sha256(job.path), **columns}


class ImagePreprocessor:
    """Reads, resizes and filters the images of `job`. Its attributes are filled in during iteration.

    Attributes:
        skipped_files: The source name and reason of each skipped file.
        duplicates: The source name of each near-duplicate in a pool class, its original's index among the readable
            held-out images, and their similarity.
        thumbnails: The thumbnails of each batch of a target class.
    """

    def __init__(self, job: ShardJob) -> None:
        self._job = job
        self.skipped_files: list[tuple[str, str]] = []
        self.duplicates: list[tuple[str, int, float]] = []
        self.thumbnails: list[Thumbnails] = []

    def iterate_images(self) -> Iterator[tuple[str, bytes]]:
        """Yields the source name and encoded bytes of each image to store, up to the job's `max_image_count`."""
        images, check = self.iterate_readable_images(), self._job.duplicate_check
        image_count, max_image_count = 0, self._job.max_image_count or float("inf")
        while batch := list(islice(images, int(min(BATCH_SIZE, max_image_count - image_count)))):
            thumbnails = Thumbnails.from_views([views for _, _, views in batch])
            matches = {}
            if check:  # the last match of a query is its best
                found = DuplicateIndex.load(check.index_directory).find_matches(thumbnails)
                matches = {match.query_index: (match.image_index, match.similarity) for match in found}
            else:
                self.thumbnails.append(thumbnails)
            for index, (source_name, encoded_image, _) in enumerate(batch):
                if index in matches:
                    self.duplicates.append((source_name, *matches[index]))
                if index not in matches or (check and check.keep_duplicates):
                    image_count += 1
                    yield source_name, encoded_image

    def iterate_readable_images(self) -> Iterator[tuple[str, bytes, ReducedImage]]:
        """Yields the source name, encoded bytes and reduced views of every readable image, even a near-duplicate."""
        for source_name, image in iterate_source_images(self._job, self.skipped_files):
            flattened = list_other_flattenings(image.transparent) if image.transparent else []
            encoded_image = (stretch_image(image, self._job.image_size) if self._job.stretch else image).encoded
            yield source_name, encoded_image, reduce_views(image.views, image.uncropped, flattened)
