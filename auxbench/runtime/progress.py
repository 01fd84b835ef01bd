"""Logging and progress reporting on stderr: a progress bar on a terminal, and periodic log lines otherwise."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger("auxbench")

LOG_INTERVAL_SECONDS = 20


class Progress:
    """Context manager that reports the progress of a task.

    Args:
        task: The label of the task.
        total: Number of units in the task.
        unit: The plural name of a unit, such as `classes`.
        done: Number of units already complete, if the task is resumed. The attribute `done` is the current count.
    """

    def __init__(self, task: str, total: int, unit: str, done: int = 0) -> None:
        self._task, self._total, self._unit = task, total, unit
        self.done = self._initial_count = done
        self._start_time = self._last_log_time = time.monotonic()
        self._note = ""
        show_bar = sys.stderr.isatty() and log.isEnabledFor(logging.INFO) and done < total
        self._bar = tqdm(desc=task, total=total, initial=done, unit=f" {unit}", unit_scale=True) if show_bar else None

    def advance(self, amount: int = 1, note: str = "") -> None:
        """Adds `amount` completed units. A non-empty `note` replaces the text shown after the count."""
        amount = min(amount, self._total - self.done)
        is_first_update = self.done == self._initial_count
        self.done += amount
        self._note = note or self._note
        if self._bar is not None:
            self._bar.set_postfix_str(self._note, refresh=False)
            self._bar.update(amount)
            return
        now = time.monotonic()
        if self.done < self._total and now - self._last_log_time > LOG_INTERVAL_SECONDS and not is_first_update:
            self._last_log_time = now
            remaining_seconds = (now - self._start_time) * (self._total - self.done) / (self.done - self._initial_count)
            self._log_progress(f"{tqdm.format_interval(remaining_seconds)} left")

    def _log_progress(self, timing: str) -> None:
        parts = [f"{self.done:,}/{self._total:,} {self._unit}", timing, self._note]
        log.info("%s: %s", self._task, ", ".join(filter(None, parts)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self.done > self._initial_count:
            self._log_progress(f"took {tqdm.format_interval(time.monotonic() - self._start_time)}")
