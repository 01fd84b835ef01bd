"""The `meta-training` stage (Zhao et al. 2021)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from auxbench.config.common import DEFAULT_WAYS
from auxbench.episodes.class_sets import build_class_set_without_pool
from auxbench.episodes.protocol_sampler import ProtocolSampler, SamplingConfig, count_available_base_images
from auxbench.episodes.sampler import EpisodeClassSet, Episodes, EpisodeShape
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.features.extractor import PIXELS_PER_BATCH
from auxbench.model.features.inputs import InputContext
from auxbench.model.features.loading import iterate_cached_batches, stream_batches
from auxbench.model.features.store import InMemoryFeatures
from auxbench.model.inference import predict_episodes
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import global_average_pool
from auxbench.model.methods.meta_inc import MetaInc
from auxbench.model.nn.transforms import augment_pixels, normalize_pixels
from auxbench.model.runs.checkpoints import TrainedModel
from auxbench.model.runs.text_encoders import describe_text_encoder
from auxbench.model.runs.training_data.base_images import compute_data_fingerprint
from auxbench.model.runs.training_data.training_episodes import select_ways
from auxbench.model.training.loop import TrainingLoop
from auxbench.model.training.losses import compute_method_loss
from auxbench.model.training.memory import format_memory_hint
from auxbench.model.training.stages import PROBE_CHANNELS, Stage, StageContext
from auxbench.model.training.stages.pretraining import PretrainingStage
from auxbench.runtime.registry import INPUTS

SETTINGS_WITHOUT_UNLABELLED = frozenset({"inductive", "incremental", "sessions"})


class MetaTrainingStage(Stage):
    """Trains the backbone and a `MetaInc` on incremental episodes, after running `pretraining` if needed.

    A subclass with its own parameters or loss is trained itself. Others share the checkpoint of `meta-inc` or `s2i`.
    """

    title = "The incremental model"

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._pretraining = PretrainingStage(context)
        base_split = self._pretraining.base_split
        self._options = context.method.get_changed_options(context.config.options)
        probe = self._create_method(context.method, PROBE_CHANNELS)
        uses_unlabelled = probe.meta_trains_with_unlabelled and not context.config.no_fake_unlabelled
        has_extra_parameters = bool(dict(probe.named_parameters()).keys() - {"base", "scale"})
        self._is_trained_itself = has_extra_parameters or type(probe).compute_loss is not MetaInc.compute_loss
        if self._is_trained_itself:
            _check_inputs(context.method)
            uses_unlabelled |= SETTINGS_WITHOUT_UNLABELLED.isdisjoint(probe.settings)
        self._recipe = context.preset.build_meta_recipe(uses_unlabelled)
        shared_method = MethodSpec.resolve("s2i" if uses_unlabelled else "meta-inc")
        self._trained_method = context.method if self._is_trained_itself else shared_method
        self.memory_hint = format_memory_hint(self._recipe, "meta_training")
        self._training_sampler = self._build_sampler(
            build_class_set_without_pool("train", base_split.novel_training or base_split.train),
            SamplingConfig(base=base_split.train, has_proxy_novel_classes=not base_split.novel_training),
            self._recipe.ways,
        )
        if len(validation_classes := context.data.require_split("val")) > 1:
            class_set, has_proxies = build_class_set_without_pool("val", validation_classes), False
        else:
            class_set = replace(build_class_set_without_pool("val", base_split.val), support_classes=base_split.train)
            has_proxies = True
        sampling = SamplingConfig(base=base_split.val, has_proxy_novel_classes=has_proxies)
        self._validation_sampler = self._build_sampler(class_set, sampling)

    @override
    def get_identity(self, previous: TrainedModel | None) -> dict[str, Any]:
        context, recipe = self.context, self._recipe.to_json()
        data_fingerprint = compute_data_fingerprint(context.data, context.config, context.method, recipe)
        identity = self._pretraining.get_identity(previous) | {"meta_recipe": recipe, "data": data_fingerprint}
        if self._is_trained_itself:
            identity |= {"method": context.method.label, "code": context.method.external_code_checksum}
            identity |= describe_text_encoder(context.method, context.config.text_model, None)
        if options := self._trained_method.get_changed_options(self._options):
            identity["options"] = options
        return identity | context.get_final_option_identity("meta-training")

    @override
    def locate_model(self, previous: TrainedModel | None) -> TrainedModel:
        return self._pretraining.get_model(self.compute_fingerprint(previous))

    @override
    def train_model(self, previous: TrainedModel | None, model: TrainedModel) -> None:
        device, pretrained = self.context.device, self._pretraining.run(previous)
        assert pretrained.method
        backbone = pretrained.backbone.load(device)
        method = self._create_method(self._trained_method, backbone.channels)
        pretrained.method.restore_weights(method, device, strict=False)
        validation_episodes = self._validation_sampler.sample_episodes(0, self._recipe.validation_episodes)
        validation_loader = self._build_loader(self._validation_sampler, validation_episodes)
        network, resume_path = nn.ModuleList([backbone, method]), model.backbone.resume_path
        loop = TrainingLoop(network, self._recipe.schedule, resume_path, device, "--method-learning-rate")
        history = loop.run(
            "Meta-training",
            lambda steps: self._iterate_losses(backbone, method, steps),
            self.context.config.seed,
            lambda: self._compute_accuracy(backbone, method, validation_loader),
        )
        metadata = self.get_identity(previous) | {"training_data": "base-images"}
        self._pretraining.save_model(model, backbone, method, metadata, history)

    def _create_method(self, spec: MethodSpec, channels: int) -> MetaInc:
        with self.context.device.seed_generators(spec.label, self.context.config.seed):
            method = spec.create_method(channels, len(self._pretraining.base_split.train), self._options)
        assert isinstance(method, MetaInc)
        return method

    def _build_sampler(
        self, class_set: EpisodeClassSet, sampling: SamplingConfig, recipe_ways: int = DEFAULT_WAYS
    ) -> ProtocolSampler:
        """Samples the recipe's episodes, or smaller ones if there are too few classes or images."""
        recipe, class_count = self._recipe, len(class_set.classes)
        max_ways = class_count // 2 if sampling.has_proxy_novel_classes else class_count
        ways = select_ways(recipe_ways, min(DEFAULT_WAYS, max_ways), max_ways)
        if ways < 2:
            name = self.context.data.benchmark.name
            raise AuxbenchError(f"Meta-training needs four training classes. Rebuild {name} with more.")
        min_image_count = min(shard.image_count for shard in class_set.classes)
        queries = max(1, min(recipe.queries, min_image_count - (0 if class_set.support_classes else recipe.shots)))
        unlabelled = max(0, min(recipe.unlabelled, min_image_count - recipe.shots - queries))
        base_image_count = count_available_base_images(sampling, ways)
        base_queries = min(ways * queries, base_image_count)
        sampling = replace(
            sampling,
            transductive=recipe.uses_unlabelled and not unlabelled,
            unlabelled=ways * unlabelled,
            base_queries=base_queries,
            base_unlabelled=min(ways * unlabelled, base_image_count - base_queries),
        )
        shape = EpisodeShape(ways, recipe.shots, queries, 1, 0)
        return ProtocolSampler(class_set, shape, self.context.config.seed, sampling)

    def _build_loader(self, sampler: ProtocolSampler, episodes: Episodes) -> EpisodeLoader:
        data, config = self.context.data, self.context.config
        inputs = InputContext(data, sampler.class_set, config.level, self._trained_method, text_model=config.text_model)
        return EpisodeLoader(inputs, episodes)

    def _iterate_losses(self, backbone: nn.Module, method: MetaInc, steps: range) -> Iterator[Tensor]:
        def sample_episode(step: int) -> EpisodeLoader:
            return self._build_loader(self._training_sampler, self._training_sampler.sample_episodes(step, step + 1))

        device, base_split = self.context.device, self._pretraining.base_split
        classes = base_split.train + base_split.novel_training
        index_batches = (sample_episode(step).list_indices() for step in steps)
        batches = iterate_cached_batches(self.context.data.shards, classes, index_batches, device)
        for step, (image_indices, pixels) in zip(steps, batches, strict=True):
            loader, method.options = sample_episode(step), method.defaults | method.meta_training_options
            vectors = global_average_pool(backbone(augment_pixels(pixels, self._recipe.augmentation)))
            batch = loader.load_batch(method, InMemoryFeatures(image_indices, vectors, backbone, device))
            labels = device.to_device(torch.from_numpy(loader.batch_labels))
            yield compute_method_loss(method, batch, labels)

    def _compute_accuracy(self, backbone: nn.Module, method: MetaInc, loader: EpisodeLoader) -> float:
        shards, device, image_indices = self.context.data.shards, self.context.device, loader.list_indices()
        batch_count = -(-len(image_indices) * shards.image_size**2 // PIXELS_PER_BATCH[device.torch.type])
        batches = stream_batches(shards, np.array_split(image_indices, batch_count), device)
        backbone.eval()
        with torch.no_grad(), device.autocast():
            vectors = torch.cat([global_average_pool(backbone(normalize_pixels(pixels))) for _, pixels in batches])
        method.options = method.defaults | method.meta_validation_options
        features = InMemoryFeatures(image_indices, vectors, backbone, device)
        return float(predict_episodes(method, loader, features).accuracies.mean())


def _check_inputs(method: MethodSpec) -> None:
    if pool_inputs := [name for name in method.input_names if INPUTS.load(name).reads_pool]:
        raise UsageError(
            f"Meta-training uses no pool, so it cannot train the parameters of {method.name} with the input "
            f"{format_truncated_list(pool_inputs)}. Remove the input, or make the parameters buffers and set them in "
            "`fit`."
        )


STAGE = MetaTrainingStage
