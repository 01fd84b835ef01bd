"""Trains a backbone under an objective on labelled images, with data parallelism across ranks."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from auxbench.errors import AuxbenchError, UsageError
from auxbench.model.features.loading import iterate_cached_batches
from auxbench.model.nn.device import Device
from auxbench.model.nn.distributed import create_gradient_group, get_distributed_context, run_on_all_ranks
from auxbench.model.nn.layers import check_no_lazy_parameters
from auxbench.model.nn.networks import ExternalBackbone
from auxbench.model.nn.transforms import augment_pixels, downscale_images
from auxbench.model.runs.training_data.backbone_images import BackboneImages
from auxbench.model.training.loop import MetricHistory, TrainingLoop
from auxbench.model.training.losses import check_loss
from auxbench.model.training.objectives import ImageBatch, Objective
from auxbench.model.training.recipes import BackboneRecipe
from auxbench.runtime.plugins import wrap_plugin_errors
from auxbench.runtime.registry import OBJECTIVES


class BackboneWithObjective(nn.Module):
    """Computes the loss of `objective` on the features of `backbone`, with the augmentation of `recipe`."""

    def __init__(self, backbone: nn.Module, objective: Objective, recipe: BackboneRecipe) -> None:
        super().__init__()
        self.backbone, self.objective, self.recipe = backbone, objective, recipe
        recipe.regularization.configure_layers(backbone)

    def forward(self, pixels: Tensor, labels: Tensor, is_downscaled: bool) -> Tensor:
        """Maps `pixels`, [image, height, width, RGB], and `labels` to the scalar loss."""

        def augment_images() -> Tensor:
            images = augment_pixels(pixels, self.recipe.augmentation)
            return downscale_images(images) if is_downscaled else images

        batch = ImageBatch(augment_images(), labels, self.backbone, augment_images, self.recipe.label_smoothing)
        loss: Tensor = self.objective(batch)
        return loss

    @override
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also reads a resume file of release 0.2.0, in which the head was not part of an objective."""
        state = {f"objective.{key}" if key.startswith("head.") else key: value for key, value in state_dict.items()}
        return super().load_state_dict(state, strict, assign)


class ExternalObjective(Objective):
    """Runs the objective in the user's file or module `name`, and checks its loss."""

    def __init__(self, name: str, channels: int, class_count: int) -> None:
        super().__init__(channels, class_count)
        self._arguments, objective_class = (name, channels, class_count), load_objective_class(name)
        with wrap_plugin_errors(objective_class):
            self.objective = objective_class(channels, class_count)
        check_no_lazy_parameters(self.objective)

    @override
    def forward(self, batch: ImageBatch) -> Tensor:
        with wrap_plugin_errors(type(self.objective)):
            loss = self.objective(batch)
        return check_loss(loss, type(self.objective).__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the name and the weights, since another rank has not loaded the user's file yet."""
        return ExternalObjective, self._arguments, self.state_dict()

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)


def load_objective_class(name: str) -> type[Objective]:
    """Loads the objective called `name`. This runs external code, so `name` must never come from a stored file."""
    loaded = OBJECTIVES.load(name)
    if not (inspect.isclass(loaded) and issubclass(loaded, Objective)):
        raise UsageError(
            f"--objective {name} must be a subclass of auxbench.model.training.objectives.Objective, not {loaded!r}."
        )
    return loaded


def create_objective(name: str, channels: int, class_count: int) -> Objective:
    """Instantiates the objective `name` for features of `channels` channels and `class_count` classes."""
    if OBJECTIVES.is_external(name):
        return ExternalObjective(name, channels, class_count)
    return load_objective_class(name)(channels, class_count)


def train_backbone(
    network: BackboneWithObjective, images: BackboneImages, seed: int, resume_path: Path, device: Device
) -> MetricHistory:
    """Trains `network` in place on `images` by its recipe and `seed`, on `device`, resuming from `resume_path`.

    The ranks divide each batch, so the steps and the epochs are those of a single process.
    """
    return run_on_all_ranks(_train_on_rank, network, images, seed, resume_path, device)


def _train_on_rank(
    network: BackboneWithObjective, images: BackboneImages, seed: int, resume_path: Path, device: Device
) -> MetricHistory:
    context, recipe = get_distributed_context(), network.recipe
    world_size = context.world_size
    if world_size > max(1, recipe.batch_size // 2):
        raise AuxbenchError(
            f"The batch size, {recipe.batch_size}, is too small for {world_size} processes. Lower --nproc-per-node."
        )
    loop = TrainingLoop(network, recipe.schedule, resume_path, device)
    model: nn.Module = network
    has_external_code = any(isinstance(child, ExternalBackbone | ExternalObjective) for child in network.children())
    if world_size > 1:
        group = create_gradient_group(device.torch)
        model = DistributedDataParallel(network, process_group=group, find_unused_parameters=has_external_code)
    is_compilable = world_size == 1 and not has_external_code and network.objective.is_compilable

    def compute_loss(pixels: Tensor, labels: Tensor, is_downscaled: bool) -> Tensor:
        loss: Tensor = model(pixels, labels, is_downscaled)
        return loss * (len(labels) * world_size / recipe.batch_size)  # the ranks' batch sizes may differ by one

    def iterate_losses(steps: range) -> Iterator[Tensor]:
        index_batches = images.iterate_batches(recipe.batch_size, seed, steps, recipe.train_fraction)
        local_batches = (image_indices[context.rank :: world_size] for image_indices in index_batches)
        batches = iterate_cached_batches(images.shards, images.classes, local_batches, device)
        loss_function = device.compile_for_steps(len(steps), compute_loss) if is_compilable else compute_loss
        for step, (image_indices, pixels) in zip(steps, batches, strict=True):
            labels = device.to_device(torch.from_numpy(images.get_labels(image_indices)))
            recipe.regularization.set_step(network.backbone, step)
            yield loss_function(pixels, labels, step < recipe.downscaled_fraction * steps.stop)

    return loop.run("Training the backbone", iterate_losses, seed)
