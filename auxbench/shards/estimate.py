"""`shard --dry-run`: estimates the remaining image count, disk space and time from a sample of images."""

import tarfile
import time
from itertools import islice
from typing import Any

import loky

from auxbench.shards.jobs import POOL_SPLIT, ShardJob
from auxbench.shards.write import ImagePreprocessor
from auxbench.sources.class_source import DeferredClassSource

SAMPLE_CLASS_COUNT = 8
SAMPLE_IMAGES_PER_CLASS = 64
# The overhead of an image is two tar headers, the label, padding, and its metadata and index entries.
OVERHEAD_BYTES_PER_IMAGE = 3.5 * tarfile.BLOCKSIZE + 100
OVERHEAD_SECONDS_PER_IMAGE = 1e-4
DEFAULT_BYTES_PER_PIXEL = {"png": 2.4, "jpg": 0.95}


def estimate_cost(
    job_groups: list[list[ShardJob]], pool_counts: dict[str, int], worker_count: int | None
) -> dict[str, Any]:
    """Estimates the cost of running shard jobs.

    Args:
        job_groups: Lists of pending jobs. Each list is sampled separately.
        pool_counts: The image count of each pool class, from the manifests.
        worker_count: Number of worker processes, or None for one per core.

    Returns:
        `classes`, `images`, `bytes`, `workers` and `seconds`. `seconds` is None if a group could not be sampled.
    """
    total_images, total_bytes, core_seconds, is_timed = 0, 0.0, 0.0, True
    for jobs in filter(None, job_groups):
        image_count = sum(_count_images(job, pool_counts) for job in jobs)
        bytes_per_image, seconds_per_image = _measure_image_cost(jobs)
        total_images += image_count
        total_bytes += image_count * (bytes_per_image + OVERHEAD_BYTES_PER_IMAGE)
        core_seconds += image_count * ((seconds_per_image or 0) + OVERHEAD_SECONDS_PER_IMAGE)
        is_timed = is_timed and seconds_per_image is not None
    worker_count = worker_count or loky.cpu_count()
    return {
        "classes": sum(map(len, job_groups)),
        "images": total_images,
        "bytes": round(total_bytes),
        "workers": worker_count,
        "seconds": round(core_seconds / worker_count, 1) if is_timed else None,
    }


def _count_images(job: ShardJob, pool_counts: dict[str, int]) -> int:
    if job.split == POOL_SPLIT:
        return min(pool_counts[job.name], job.max_image_count or pool_counts[job.name])
    source_count = sum(source.count_images() for source in job.sources)
    if job.subset and job.subset.ranks:
        subset_count = len(job.subset.ranks)
        return min(subset_count, source_count or subset_count)
    return source_count


def _measure_image_cost(jobs: list[ShardJob]) -> tuple[float, float | None]:
    """Returns the mean encoded size of an image in bytes, and the mean time to encode it in seconds.

    A pickle or a gzipped tar has no random access, so it is not sampled. With no sample, the time is None.
    """
    seekable_jobs = [job for job in jobs if not any(isinstance(source, DeferredClassSource) for source in job.sources)]
    stride = max(1, len(seekable_jobs) // SAMPLE_CLASS_COUNT)
    byte_counts, total_seconds = [], 0.0
    for job in seekable_jobs[::stride][:SAMPLE_CLASS_COUNT]:
        images = ImagePreprocessor(job).iterate_readable_images()
        next(images, None)  # not timed, because it also lists the class and loads the decoder
        start_time = time.perf_counter()
        byte_counts += [len(encoded_image) for _, encoded_image, _ in islice(images, SAMPLE_IMAGES_PER_CLASS)]
        total_seconds += time.perf_counter() - start_time
    if not byte_counts:
        return DEFAULT_BYTES_PER_PIXEL[jobs[0].extension] * jobs[0].image_size ** 2, None
    return sum(byte_counts) / len(byte_counts), total_seconds / len(byte_counts)
