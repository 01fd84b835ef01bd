"""Trains a backbone and a method together on episodes, with data parallelism across ranks."""

from collections.abc import Iterator
from itertools import tee
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.extractor import get_inference_batch_size
from auxbench.model.features.live import LiveFeatures
from auxbench.model.features.loading import iterate_cached_batches, split_into_batches, stream_batches
from auxbench.model.inference import predict_episodes
from auxbench.model.methods import Method
from auxbench.model.nn.backbones import Backbone
from auxbench.model.nn.device import Device
from auxbench.model.nn.distributed import create_gradient_group, get_distributed_context
from auxbench.model.nn.transforms import augment_pixels, normalize_pixels
from auxbench.model.runs.training_data.end_to_end_episodes import EndToEndEpisodes
from auxbench.model.training.end_to_end_recipe import EndToEndRecipe, FromScratchRecipe
from auxbench.model.training.loop import MetricHistory, TrainingLoop
from auxbench.model.training.losses import compute_method_loss
from auxbench.model.training.stages import StageContext
from auxbench.numerics.rng import Integers
from auxbench.shards.read import Shards


class EpisodicLearner(nn.Module):
    """A `backbone` and the `method` that classifies its feature maps, on `device`."""

    def __init__(self, backbone: Backbone, method: Method, device: Device) -> None:
        super().__init__()
        self.backbone, self.method, self._device = backbone, method, device

    def forward(self, loader: EpisodeLoader, image_indices: Integers, images: Tensor) -> Tensor:
        """Returns the method's loss on the episodes of `loader`. `images` are the network inputs of `image_indices`."""
        features = LiveFeatures(image_indices, self._embed_images(images), self.backbone, self._device, images)
        batch = loader.load_batch(self.method, features)
        labels = self._device.to_device(torch.from_numpy(loader.batch_labels))
        return compute_method_loss(self.method, batch, labels)

    def compute_accuracy(self, loader: EpisodeLoader, shards: Shards) -> float:
        """Returns the mean accuracy, in percent, on the episodes of `loader`, whose images are in `shards`."""
        device, image_indices = self._device, loader.list_indices()
        index_batches = split_into_batches(image_indices, get_inference_batch_size(shards.image_size, device))
        self.eval()
        with torch.no_grad(), device.autocast():
            batches = stream_batches(shards, index_batches, device)
            feature_maps = torch.cat([self._embed_images(normalize_pixels(pixels)).half() for _, pixels in batches])
        features = LiveFeatures(image_indices, feature_maps, self.backbone, device)
        return float(predict_episodes(self.method, loader, features).accuracies.mean())

    def _embed_images(self, images: Tensor) -> Tensor:
        feature_maps: Tensor = self.backbone(images)
        return feature_maps if self.method.uses_positions else feature_maps.mean(dim=(2, 3), keepdim=True)


def train_learner(
    learner: EpisodicLearner,
    context: StageContext,
    episodes: EndToEndEpisodes,
    recipe: EndToEndRecipe,
    resume_path: Path,
) -> MetricHistory:
    """Trains `learner` in place on `episodes` by `recipe`, resuming from `resume_path`, and keeps its best weights.

    The ranks divide the episodes of each step, so their number must divide `recipe.batch_size`.
    """
    shards, device, ranks = context.data.shards, context.device, get_distributed_context()
    rate_flag = "--learning-rate" if isinstance(recipe, FromScratchRecipe) else "--method-learning-rate"
    loop = TrainingLoop(learner, recipe.schedule, resume_path, device, rate_flag)
    model: nn.Module = learner
    if ranks.world_size > 1:
        group = create_gradient_group(device.torch)
        model = DistributedDataParallel(learner, process_group=group, find_unused_parameters=True)
    local_count = recipe.batch_size // ranks.world_size

    def sample_step(step: int) -> EpisodeLoader:
        start = step * recipe.batch_size + ranks.rank * local_count
        return episodes.sample_training_episodes(recipe.ways, recipe.queries, start, start + local_count)

    def iterate_losses(steps: range) -> Iterator[Tensor]:
        loaders, prefetched_loaders = tee(map(sample_step, steps))
        index_batches = (loader.list_indices() for loader in prefetched_loaders)
        batches = iterate_cached_batches(shards, episodes.training_classes, index_batches, device)
        for loader, (image_indices, pixels) in zip(loaders, batches, strict=True):
            yield model(loader, image_indices, augment_pixels(pixels, recipe.augmentation))

    validation_loader = episodes.sample_validation_episodes(recipe.validation_episodes)
    title, seed = f"Training {context.method.name}", context.config.seed
    return loop.run(title, iterate_losses, seed, lambda: learner.compute_accuracy(validation_loader, shards))
