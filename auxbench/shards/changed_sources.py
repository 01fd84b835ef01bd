"""Detects source files that have changed since their shards were written, from file metadata alone."""

import hashlib
from contextlib import suppress
from zipfile import BadZipFile

import numpy as np

from auxbench.config.benchmark import ShardConfig
from auxbench.errors import AuxbenchError
from auxbench.shards.jobs import POOL_SPLIT, DuplicateCheck, ShardJob, get_thumbnails_path, make_shard_stem
from auxbench.shards.plan import ShardPlanner
from auxbench.shards.read import Shards
from auxbench.sources.unused import suppress_unused_entry_log


@suppress_unused_entry_log()
def has_changed_sources(shards: Shards) -> bool:
    """Returns whether source files of a class in `shards` have changed, or were added, since it was sharded.

    It reads no image and no tar. A source or class that was deleted or is unreachable counts as unchanged, because the
    shards do not need it. So does a class without local metadata, as on a machine that only reads uploaded shards.
    """
    planner = ShardPlanner(shards.benchmark, ShardConfig(**shards.metadata["settings"]))
    if not planner.directory.exists():
        return False
    with suppress(AuxbenchError, OSError):
        extra_jobs = (job for jobs in planner.make_extra_split_jobs().values() for job in jobs)
        if any(map(_has_changed, [*planner.make_available_target_jobs(), *extra_jobs])):
            return True
    with suppress(AuxbenchError, OSError, KeyError, ValueError, BadZipFile):
        check = None if shards.checks_version > 1 else _load_version_1_check(shards, planner)
        stored_names = set(shards.metadata["splits"].get(POOL_SPLIT, {}).get("classes", ()))
        return any(_has_changed(job) for job in planner.make_pool_jobs(check) if job.name in stored_names)
    return False


def _has_changed(job: ShardJob) -> bool:
    with suppress(AuxbenchError, OSError, KeyError):
        metadata = job.read_metadata()
        if "sources" in metadata:
            is_same = metadata["sources"] == job.compute_sources_fingerprint()
        else:
            is_same = metadata["stamp"] == job.compute_fingerprint(version=1)
        return not is_same and any(source.has_image() for source in job.sources)
    return False


def _load_version_1_check(shards: Shards, planner: ShardPlanner) -> DuplicateCheck:
    """Returns the check that is part of a version 1 pool fingerprint: a digest of the held-out images' hashes."""
    digest, owners, image_count = hashlib.sha256(), [], 0
    for split, info in shards.metadata["splits"].items():
        for name, length in zip(info["classes"], info["shard_lengths"], strict=True):
            if split not in ("train", POOL_SPLIT):
                with np.load(get_thumbnails_path(planner.directory, make_shard_stem(split, name))) as arrays:
                    digest.update(arrays["signatures"].tobytes())
                    owners.append((arrays["owners"] + image_count).tobytes())
                image_count += length
    digest.update(b"".join(owners))
    return DuplicateCheck(digest.hexdigest(), planner.directory, shards.metadata["settings"]["keep_copies"])
