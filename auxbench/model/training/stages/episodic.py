"""The `episodic` stage."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from auxbench.errors import AuxbenchError
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.store import FeatureSource
from auxbench.model.inference import predict_episodes
from auxbench.model.methods import Method
from auxbench.model.runs.checkpoints import MethodCheckpoint
from auxbench.model.runs.training_data.training_episodes import TrainingEpisodes
from auxbench.model.training.loop import TrainingLoop
from auxbench.model.training.losses import compute_method_loss
from auxbench.model.training.memory import format_memory_hint
from auxbench.model.training.recipes import MethodRecipe
from auxbench.model.training.regularization import DEFAULT_REGULARIZATION
from auxbench.model.training.stages import PROBE_CHANNELS, MethodStage, StageContext
from auxbench.numerics.rng import Integers

SAMPLING_BATCH_SIZE = 4096  # episodes
STEPS_PER_LOADER = 64  # sampling and shuffling one step at a time costs a quarter of a small method's step


class EpisodicStage(MethodStage):
    """Trains a method's parameters by its loss on episodes, and keeps those that do best on validation."""

    training_data = "training-episodes"
    recipe: MethodRecipe

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.recipe = recipe = context.preset.build_episodic_recipe()
        if recipe.regularization != DEFAULT_REGULARIZATION:  # reports a missing layer before the backbone trains
            recipe.regularization.configure_layers(context.create_method(PROBE_CHANNELS))
        self.memory_hint = format_memory_hint(recipe, "episodic")
        self.episodes = TrainingEpisodes(
            context.data, context.config, context.method, recipe.queries, recipe.validation_episodes, recipe.ways
        )
        self.data_fingerprint, self.helper_class_count = self.episodes.fingerprint, self.episodes.helper_class_count

    @override
    def list_indices(self) -> Integers:
        is_used = np.zeros(self.context.data.shards.image_count, dtype=bool)
        is_used[self.episodes.validation_loader.list_indices()] = True
        episode_count = self.recipe.schedule.steps * self.recipe.batch_size
        for start in range(0, episode_count, SAMPLING_BATCH_SIZE):
            loader = self.episodes.sample_episodes(start, min(start + SAMPLING_BATCH_SIZE, episode_count))
            is_used[loader.list_indices()] = True
        return np.flatnonzero(is_used)

    @override
    def train_method(self, method: Method, features: FeatureSource, checkpoint: MethodCheckpoint) -> dict[str, Any]:
        name = self.context.method.name
        if not list(method.parameters()):
            raise AuxbenchError(f"{name} has no parameter to train. Add one, or remove `needs_training`.")

        self.recipe.regularization.configure_layers(method)

        def iterate_losses(steps: range) -> Iterator[Tensor]:
            for step, (loader, batch_range) in zip(steps, self._iterate_batch_ranges(steps), strict=True):
                self.recipe.regularization.set_step(method, step)
                labels = features.device.to_device(torch.from_numpy(loader.batch_labels[batch_range]))
                yield compute_method_loss(method, loader.load_batch(method, features, batch_range), labels)

        def compute_validation_accuracy() -> float:
            return float(predict_episodes(method, self.episodes.validation_loader, features).accuracies.mean())

        seed, device = self.context.config.seed, self.context.device
        loop = TrainingLoop(method, self.recipe.schedule, checkpoint.resume_path, device, "--method-learning-rate")
        return {"curve": loop.run(f"Training {name}", iterate_losses, seed, compute_validation_accuracy)}

    def _iterate_batch_ranges(self, steps: range) -> Iterator[tuple[EpisodeLoader, slice]]:
        """Yields each step's loader and its episodes there. Blocks are aligned, so a resumed run shuffles alike."""
        batch_size, total_count = self.recipe.batch_size, self.recipe.schedule.steps * self.recipe.batch_size
        for block, block_steps in groupby(steps, lambda step: step // STEPS_PER_LOADER):
            start = block * STEPS_PER_LOADER * batch_size
            loader = self.episodes.sample_episodes(start, min(start + STEPS_PER_LOADER * batch_size, total_count))
            for step in block_steps:
                yield loader, slice(step * batch_size - start, (step + 1) * batch_size - start)


STAGE = EpisodicStage
