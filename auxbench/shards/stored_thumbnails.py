"""Stores the thumbnails of every readable image of a target class, including images that its shard excludes."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from auxbench.shards.jobs import ShardJob
from auxbench.shards.near_duplicates.thumbnails import Thumbnails
from auxbench.storage.files import compute_fingerprint, wrap_read_errors, write_atomically


def save_thumbnails(job: ShardJob, thumbnails: Thumbnails) -> str:
    """Writes the `thumbnails` of `job`, and returns their SHA-256 digest."""
    with write_atomically(job.thumbnails_path) as partial_path, partial_path.open("wb") as stream:
        np.savez(stream, **vars(thumbnails))
    arrays = (thumbnails.pixels, thumbnails.image_indices.astype("<i8"), thumbnails.digests.astype("<u8"))
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def load_thumbnails(jobs: Iterable[ShardJob]) -> Thumbnails:
    """Loads the thumbnails of the complete `jobs`. Images are numbered consecutively across the jobs, from 0."""
    return Thumbnails.concatenate([read_thumbnails(job.thumbnails_path) for job in jobs])


def read_thumbnails(path: Path) -> Thumbnails:
    """Reads the thumbnails of one class from `path`."""
    with wrap_read_errors(path, "Delete it and run `auxbench shard`.", BadZipFile), np.load(path) as arrays:
        return Thumbnails(arrays["pixels"], arrays["image_indices"], arrays["digests"])


def compute_thumbnails_fingerprint(jobs: Iterable[ShardJob]) -> str:
    """Returns a fingerprint of `load_thumbnails(jobs)`, from the jobs' metadata alone."""
    return compute_fingerprint([job.read_metadata()["thumbnails"] for job in jobs])
