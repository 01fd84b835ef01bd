"""Times the paper's backbone recipe on a GPU: `train` against two plain loops, on the same shards and network.

    python -m benchmarks.gpu WORKSPACE [STEPS] [--timeout SECONDS] [--streamed]

WORKSPACE needs shards, and is not modified. Rates exclude the first tenth of the steps, and `start-up s` is the extra
time that those took. Each loop runs in a separate process, so that a failure loses only its own row.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import mean

import torch

from auxbench.config.common import BASELINE_METHOD
from auxbench.config.training import TrainConfig
from auxbench.model.features import loading
from auxbench.model.nn.device import MIN_STEPS_TO_COMPILE
from auxbench.model.training.recipes import Preset
from auxbench.model.training.trainer import train
from auxbench.report.tables import format_table
from auxbench.workspace import Workspace
from benchmarks.harness import create_linked_workspace, measure_function
from benchmarks.plain import BATCH_SIZE, StepTimer, open_backbone_images, run_plain_loop

DEVICE = "cuda"
PLAIN_STEP_COUNT = 1000
SAMPLING_INTERVAL_SECONDS = 0.2
FLOAT32_LOOP, OPTIMIZED_LOOP, AUXBENCH_LOOP = "plain float32", "plain bfloat16, channels-last, compiled", "auxbench"
STREAMED_LOOP = "auxbench, streamed"


@contextmanager
def sample_utilization(timer: StepTimer):
    """Yields a list that collects the GPU's utilization, in percent, while `timer` is measuring."""
    samples: list[int] = []
    stopped = threading.Event()

    def collect_samples():
        with suppress(ModuleNotFoundError):  # torch needs the optional nvidia-ml-py for this
            while not stopped.wait(SAMPLING_INTERVAL_SECONDS):
                if timer.is_measuring:
                    samples.append(torch.cuda.utilization())

    threading.Thread(target=collect_samples, daemon=True).start()
    try:
        yield samples
    finally:
        stopped.set()


def time_loop(loop_name, workspace, dataset, step_count):
    """Runs `step_count` steps of `loop_name` on `dataset`. Returns the seconds per step, and the table's metrics."""
    images = open_backbone_images(workspace, dataset)
    if loop_name == STREAMED_LOOP:
        loading.MAX_GPU_CACHE_FRACTION = 0
    if loop_name in (AUXBENCH_LOOP, STREAMED_LOOP):
        config = TrainConfig(dataset=dataset, method=BASELINE_METHOD, steps=step_count, device=DEVICE)
        run_loop = partial(train, Workspace(workspace), config)
    else:
        run_loop = partial(run_plain_loop, images, step_count, DEVICE, is_optimized=loop_name == OPTIMIZED_LOOP)
    torch.cuda.synchronize()  # creates the CUDA context before the timer starts
    timer = StepTimer(step_count)
    with sample_utilization(timer) as utilization_samples, timer.record_steps():
        run_loop()
    return timer.seconds_per_step, {
        "images/s": round(BATCH_SIZE / timer.seconds_per_step),
        "GPU busy": f"{mean(utilization_samples):.0f}%" if utilization_samples else "unknown",
        "start-up s": round(timer.startup_seconds),
        "peak GPU MB": torch.cuda.max_memory_allocated() >> 20,
    }


def compare_loops(workspace, step_counts, timeout=None):
    """Prints the comparison of the loops in `step_counts`, and returns the names of those that failed."""
    images = open_backbone_images(workspace)
    benchmark, image_size = images.shards.benchmark, images.shards.image_size
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {images.image_count:,} images, {image_size} px")
    rows = {}
    for loop_name, loop_step_count in step_counts.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            arguments = (create_linked_workspace(workspace, temporary_directory), benchmark.name, loop_step_count)
            try:
                metrics = measure_function(time_loop, loop_name, *arguments, timeout=timeout).output
            except subprocess.SubprocessError as error:
                print(f"Failed: {loop_name}. {error}", file=sys.stderr)
                continue
        rows[loop_name] = {"loop": loop_name, "steps": loop_step_count, **metrics}
        print(*rows[loop_name].values(), sep=" | ", file=sys.stderr)
    if rows:
        print(format_table(list(rows.values())))
    if auxbench_row := rows.get(AUXBENCH_LOOP):
        for loop_name, row in rows.items():
            if loop_name != AUXBENCH_LOOP:
                print(f"Speedup over {loop_name}: {auxbench_row['images/s'] / row['images/s']:.2f}")
        recipe = Preset(TrainConfig(), benchmark.dataset, image_size).build_backbone_recipe(images.image_count)
        seconds = recipe.schedule.steps * BATCH_SIZE / auxbench_row["images/s"] + auxbench_row["start-up s"]
        print(f"At that rate, the recipe's {recipe.schedule.steps:,} steps take {seconds / 60:.1f} minutes")
    return [loop_name for loop_name in step_counts if loop_name not in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("steps", type=int, nargs="?", default=MIN_STEPS_TO_COMPILE, help="of auxbench's loop")
    parser.add_argument("--timeout", type=float, help="for each loop, in seconds")
    parser.add_argument("--streamed", action="store_true", help="time only auxbench, without its image cache")
    arguments = parser.parse_args()
    step_counts = {FLOAT32_LOOP: PLAIN_STEP_COUNT, AUXBENCH_LOOP: arguments.steps, OPTIMIZED_LOOP: PLAIN_STEP_COUNT}
    if arguments.streamed:
        step_counts = {STREAMED_LOOP: arguments.steps}
    if arguments.steps < 10:
        parser.error(f"steps must be at least 10, not {arguments.steps}")
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device")
    elif failed_loops := compare_loops(arguments.workspace.resolve(), step_counts, arguments.timeout):
        sys.exit(f"Failed loops: {'; '.join(failed_loops)}")


if __name__ == "__main__":
    main()
