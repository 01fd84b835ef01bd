"""Worker processes that outlive a command, because starting them takes longer than sharding the test images.

Only commands that run in the pytest process use them. Commands in a subprocess start and terminate their own workers.
"""

import gc
import os
import uuid
from concurrent.futures import Executor, wait
from functools import cache
from pathlib import Path

import loky

WORKER_COUNT = 2
_current_command_id = None


class SharedExecutor(Executor):
    """Replaces `loky.ProcessPoolExecutor`. Each instance is one command's view of the shared workers."""

    def __init__(self, worker_count, **options):
        self._executor = loky.get_reusable_executor(WORKER_COUNT, timeout=None, **options)
        self._command_state = (uuid.uuid4(), Path.cwd(), os.environ | options["env"])
        self._futures = []

    def submit(self, function, task):
        self._futures.append(self._executor.submit(_run_task, *self._command_state, function, task))
        return self._futures[-1]

    def shutdown(self, kill_workers):
        """Waits for the remaining tasks, so that none writes after the command has returned."""
        wait(self._futures)


def _run_task(command_id, working_directory, environment, function, task):
    """Calls `function`, with the working directory, environment and empty caches of a newly started worker."""
    global _current_command_id
    if command_id != _current_command_id:
        _current_command_id = command_id
        os.chdir(working_directory)
        os.environ.clear()
        os.environ.update(environment)
        os.fsync = skip_fsync
        _clear_function_caches()
    return function(task)


def _clear_function_caches():
    cached_function_type = type(cache(print))
    for instance in gc.get_objects():
        if type(instance) is cached_function_type and instance.__module__.startswith("auxbench."):
            instance.cache_clear()


def skip_fsync(file_descriptor):
    """Replaces `os.fsync`, which has an observable effect only after a power failure."""
