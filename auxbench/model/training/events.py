"""Reports the metrics of the running stage to callbacks, such as the TensorBoard writer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

lazy from torch.utils.tensorboard import SummaryWriter

from auxbench.storage.files import wrap_write_errors


@dataclass(frozen=True)
class TrainingEvent:
    """The state of a training stage at one of its `log_count` points.

    Attributes:
        stage: The stage's name, such as `backbone` or `episodic`.
        checkpoint: The name of the checkpoint that the stage is training.
        step: The number of completed steps.
        step_count: The total number of steps of the stage.
        metrics: `loss`, the mean since the previous event; `learning_rate`; and, if the stage validates,
            `validation`, an accuracy in percent.
    """

    stage: str
    checkpoint: str
    step: int
    step_count: int
    metrics: Mapping[str, float]


type TrainingCallback = Callable[[TrainingEvent], object]

# Worker ranks never enter `observe_stage`, so only rank 0 reports.
_observed_stage: ContextVar[tuple[str, str, Sequence[TrainingCallback]]] = ContextVar("stage", default=("", "", ()))


@contextmanager
def observe_stage(stage: str, checkpoint: str, callbacks: Sequence[TrainingCallback]) -> Iterator[None]:
    """Passes the metrics that are reported in the block to `callbacks`, as events of `stage` and `checkpoint`."""
    with _observed_stage.set((stage, checkpoint, callbacks)):
        yield


def report_metrics(step: int, step_count: int, metrics: Mapping[str, float]) -> None:
    """Calls the callbacks of the observed stage with `metrics`, which were measured after `step` of `step_count`."""
    stage, checkpoint, callbacks = _observed_stage.get()
    for callback in callbacks:
        callback(TrainingEvent(stage, checkpoint, step, step_count, metrics))


@contextmanager
def open_tensorboard(directory: Path) -> Iterator[TrainingCallback]:
    """Yields a callback that writes each checkpoint's events as a TensorBoard run in a subdirectory of `directory`."""
    writers: dict[str, SummaryWriter] = {}

    def write_event(event: TrainingEvent) -> None:
        if event.checkpoint not in writers:  # purging hides the steps that a killed run logged after its last save
            writers[event.checkpoint] = SummaryWriter(str(directory / event.checkpoint), purge_step=event.step)
        for name, value in event.metrics.items():
            writers[event.checkpoint].add_scalar(f"{event.stage}/{name}", value, event.step)
        writers[event.checkpoint].flush()

    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    try:
        yield write_event
    finally:
        for writer in writers.values():
            writer.close()
