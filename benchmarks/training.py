"""Batch loading and the backbone's training step on a CPU, against the plain loop."""

from functools import partial
from itertools import islice

from auxbench.config.common import BASELINE_METHOD
from auxbench.config.training import TrainConfig
from auxbench.model.features.loading import stream_batches
from auxbench.model.nn.device import Device
from auxbench.model.nn.transforms import augment_pixels
from auxbench.model.training.trainer import train
from auxbench.workspace import Workspace
from benchmarks.harness import (
    create_linked_workspace,
    format_row,
    measure_cli,
    measure_fastest,
    measure_function,
    time_call,
)
from benchmarks.plain import BATCH_SIZE, StepTimer, create_plain_loader, open_backbone_images, run_plain_loop

BATCH_COUNT, STEP_COUNT = 100, 30


def run_comparisons(workspace, temporary_directory):
    mini_workspace = temporary_directory / "mini"
    sources = ("--images", workspace / "data/mini", "--aux", workspace / "data/tiny-imagenet")
    measure_cli(mini_workspace, "build-levels", "--dataset", "mini", *sources)
    measure_cli(mini_workspace, "shard", "--similarity", "wordnet", "--per-class", 20)
    yield compare_loading(mini_workspace, "mini", "84 px JPEG")
    yield compare_loading(workspace, "cifar-fs", "32 px PNG")
    actual, reference = (
        measure_function(time_training_step, create_linked_workspace(workspace, temporary_directory), is_reference)
        for is_reference in (False, True)
    )
    precision = actual.output
    target, check = 2 if precision == "bfloat16" else 1.4, f"auxbench in {precision}"
    yield format_row(
        "A backbone step, ResNet-12", actual, "a plain float32 loop", reference, target=target, check=check
    )


def compare_loading(workspace, dataset, image_format):
    measure = partial(measure_function, time_loading, workspace, dataset, thread_count=1)
    actual, reference = (
        measure_fastest(partial(measure, is_reference), 2).divide_by(BATCH_COUNT) for is_reference in (False, True)
    )
    assert abs(actual.output - reference.output) < 0.1
    task = f"A batch of {BATCH_SIZE}, {image_format}, one core"
    check = f"pixel sd {actual.output:.2f} / {reference.output:.2f}"
    return format_row(task, actual, "webdataset, torchvision", reference, target=4, check=check)


def time_loading(workspace, dataset, is_reference):
    """Returns the seconds to load and augment `BATCH_COUNT` batches, and the standard deviation of their pixels."""
    images = open_backbone_images(workspace, dataset)
    if is_reference:
        batches = iter(create_plain_loader(images))
    else:
        index_batches = images.iterate_batches(BATCH_SIZE, 0, range(3 * BATCH_COUNT))
        batches = (
            (augment_pixels(pixels), images.get_labels(image_indices))
            for image_indices, pixels in stream_batches(images.shards, index_batches, Device("cpu"))
        )
    pixel_std = sum(float(inputs.std()) for inputs, _ in islice(batches, BATCH_COUNT)) / BATCH_COUNT  # the warm-up
    seconds, _ = time_call(sum, (1 for _ in islice(batches, BATCH_COUNT)))
    return seconds, pixel_std


def time_training_step(workspace, is_reference):
    """Returns the seconds per step of the paper's backbone recipe, and auxbench's precision on this CPU."""
    timer = StepTimer(STEP_COUNT)
    with timer.record_steps():
        if is_reference:
            run_plain_loop(open_backbone_images(workspace, "cifar-fs"), STEP_COUNT, "cpu")
        else:
            config = TrainConfig(dataset="cifar-fs", method=BASELINE_METHOD, steps=STEP_COUNT, device="cpu")
            train(Workspace(workspace), config)
    return timer.seconds_per_step, Device("cpu").precision
