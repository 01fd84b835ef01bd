"""`eval` and the masking module's training, against the paper's approach of re-embedding every episode's images."""

import shutil

import numpy as np
import torch
from torch.nn import functional

from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import TrainConfig
from auxbench.episodes.sampler import NO_INDEX
from auxbench.model.evaluation.evaluator import Evaluator
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import EpisodeBatch
from auxbench.model.nn.device import Device
from auxbench.model.nn.transforms import normalize_pixels
from auxbench.model.runs.store import RunStore
from auxbench.model.training.recipes import Preset
from auxbench.model.training.stages import StageContext
from auxbench.model.training.stages.episodic import EpisodicStage
from auxbench.runtime.registry import BACKBONES
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace
from benchmarks.harness import Measurement, create_linked_workspace, format_row, measure_function, time_call

MASKING_STEP_COUNT = 10
EXTRACTION_IMAGE_COUNT, EXTRACTION_BATCH_SIZE = 1024, 128
REFERENCE_NAME = "re-embedding"


def run_comparisons(workspace, temporary_directory):
    linked_workspace = create_linked_workspace(workspace, temporary_directory)
    shutil.copytree(workspace / "runs", linked_workspace / "runs", ignore=shutil.ignore_patterns("features"))
    reference, cold, warm = (
        measure_function(time_evaluation, linked_workspace, is_reference) for is_reference in (True, False, False)
    )
    assert abs(cold.output - reference.output) < 0.1
    assert cold.output == warm.output
    check = f"accuracy {cold.output:.2f} / {reference.output:.2f}"
    yield format_row("`eval`, 800 episodes, empty cache", cold, REFERENCE_NAME, reference, target=4, check=check)
    yield format_row("`eval`, features cached", warm, REFERENCE_NAME, reference, target=50, check=check)
    actual = measure_function(time_masking_step, workspace)
    reference = Measurement(actual.output, actual.peak_mb)
    row = format_row("A masking step, ResNet-12", actual, REFERENCE_NAME, reference, target=4)
    yield row | {"peak MB": ""}  # both ran in one process


def open_cifar_fs(workspace) -> tuple[BenchmarkData, RunStore]:
    """Returns the data and the checkpoints of `cifar-fs` in `workspace`."""
    return BenchmarkData.open(Workspace(workspace), "cifar-fs"), RunStore(Workspace(workspace), "cifar-fs")


def embed_images(backbone, shards, image_indices, device):
    """Returns the feature maps, [image, channel, height, width], of `image_indices`, decoded from `shards`."""
    with torch.no_grad(), device.autocast():
        return backbone(normalize_pixels(torch.from_numpy(shards.read_images(image_indices))))


def embed_episodes(backbone, shards, episodes, device) -> EpisodeBatch:
    """Builds a batch by running `backbone` on every image of `episodes`, with no cache."""

    def compute_maps(image_indices):
        feature_maps = embed_images(backbone, shards, image_indices.clip(0).ravel(), device).float()
        return feature_maps.view(*image_indices.shape, *feature_maps.shape[1:])

    pseudo_shot_mask = torch.from_numpy(episodes.pseudo != NO_INDEX)
    pseudo_shots = compute_maps(episodes.pseudo) * pseudo_shot_mask[..., None, None, None]
    return EpisodeBatch(compute_maps(episodes.support), compute_maps(episodes.queries), pseudo_shots, pseudo_shot_mask)


def time_evaluation(workspace, is_reference):
    """Returns the seconds to evaluate `basic` at level 0 and 1 shot, and its accuracy."""

    def compute_accuracy():
        data, runs = open_cifar_fs(workspace)
        evaluator = Evaluator(data, runs, EvalConfig(method=("basic",), level=(0,), shots=(1,), device="cpu"))
        if not is_reference:
            return evaluator.run()[0].to_json()["accuracy"]
        [job], device = evaluator.jobs, Device("cpu")
        backbone, episodes = job.selection.model.backbone.load(device), job.loader.episodes
        method = job.selection.load_method(backbone.channels, device)
        logits = [
            method(embed_episodes(backbone, data.shards, episodes[index : index + 1], device))
            for index in range(len(episodes))
        ]
        return 100 * np.mean(np.concatenate(logits).argmax(axis=-1) == episodes.labels)

    return time_call(compute_accuracy)


def time_masking_step(workspace):
    """Returns the seconds per step of the paper's masking recipe, for auxbench and for the reference.

    The whole recipe is too long to run. auxbench's time includes one step's part of embedding each image once.
    """
    (data, runs), device, config = open_cifar_fs(workspace), Device("cpu"), TrainConfig()
    method_spec, preset = MethodSpec.resolve("masking"), Preset(config, data.benchmark.dataset, data.shards.image_size)
    stage = EpisodicStage(StageContext(data, runs, config, method_spec, preset, device))
    backbone = BACKBONES.load("resnet12")(data.shards.image_size, 1.0).eval()
    method = method_spec.create_method(backbone.channels)
    device.move_module(backbone)
    device.move_module(method)
    optimizer = torch.optim.SGD(method.parameters(), 0.05, 0.9)
    episodes = stage.episodes.sample_episodes(0, stage.recipe.batch_size).episodes
    cached_batch = embed_episodes(backbone, data.shards, episodes, device)
    labels = torch.tensor(episodes.labels).flatten()

    def run_steps(load_batch):
        for _ in range(MASKING_STEP_COUNT):
            with device.autocast():
                logits = method(load_batch())
            optimizer.zero_grad()
            functional.cross_entropy(logits.flatten(0, 1), labels).backward()
            optimizer.step()

    def extract_features(image_indices):
        for batch_indices in image_indices.reshape(-1, EXTRACTION_BATCH_SIZE):
            embed_images(backbone, data.shards, batch_indices, device)

    image_indices = stage.list_indices()
    sample_seconds, _ = time_call(extract_features, image_indices[:EXTRACTION_IMAGE_COUNT])
    extraction_seconds = sample_seconds * len(image_indices) / EXTRACTION_IMAGE_COUNT
    reference_seconds, _ = time_call(run_steps, lambda: embed_episodes(backbone, data.shards, episodes, device))
    cached_seconds, _ = time_call(run_steps, lambda: cached_batch)
    seconds_per_step = cached_seconds / MASKING_STEP_COUNT + extraction_seconds / stage.recipe.schedule.steps
    return seconds_per_step, reference_seconds / MASKING_STEP_COUNT
