"""The `end-to-end` stage."""

from dataclasses import replace
from pathlib import Path
from typing import Any, override

from torch import distributed

from auxbench.model.nn.distributed import has_worker_ranks, run_on_all_ranks
from auxbench.model.nn.hub import detach_text_tower
from auxbench.model.runs.checkpoints import TrainedModel
from auxbench.model.runs.text_encoders import describe_text_encoder
from auxbench.model.runs.training_data import end_to_end_images
from auxbench.model.runs.training_data.end_to_end_episodes import EndToEndEpisodes
from auxbench.model.training.end_to_end import EpisodicLearner, train_learner
from auxbench.model.training.end_to_end_recipe import EndToEndRecipe, FromScratchRecipe
from auxbench.model.training.loop import MetricHistory
from auxbench.model.training.memory import format_memory_hint, get_batch_size_option
from auxbench.model.training.stages import Stage, StageContext
from auxbench.runtime.progress import log
from auxbench.storage.files import sanitize_file_stem


class EndToEndStage(Stage):
    """Trains a backbone and a method together on episodes. The resulting backbone belongs to that method alone.

    As the first stage, it starts from random weights, by the preset's table `end_to_end`. Otherwise it trains a copy
    of the previous stage's backbone, by the table `fine_tuning`.
    """

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.title = context.method.label
        is_first = context.method.stage_names[0] == "end-to-end"
        recipe_class, self._table = (FromScratchRecipe, "end_to_end") if is_first else (EndToEndRecipe, "fine_tuning")
        self._recipe: EndToEndRecipe = context.preset.build_recipe(recipe_class, self._table, trains_backbone=is_first)
        schedule = self._recipe.schedule
        if context.method.is_external and schedule.muon_learning_rate and not schedule.head_learning_rate:
            # Muon needs batch norm after each filter, which a user's method may lack. A head rate exempts the method.
            self._recipe = replace(self._recipe, schedule=replace(schedule, head_learning_rate=schedule.learning_rate))
        self.memory_hint = format_memory_hint(self._recipe, self._table)
        self._episodes = EndToEndEpisodes(context.data, context.config, context.method)
        # Sampling raises an error if a class has too few images.
        self._episodes.sample_training_episodes(self._recipe.ways, self._recipe.queries, 0, 1)
        self._episodes.sample_validation_episodes(1)

    @override
    def get_identity(self, previous: TrainedModel | None) -> dict[str, Any]:
        context = self.context
        return {
            "method": context.method.label,
            "code": context.method.external_code_checksum,
            **context.backbone_identity,
            **context.option_identity,
            **describe_text_encoder(context.method, context.config.text_model, previous),
            "initial_sha256": [checkpoint.checksum for checkpoint in previous.checkpoints] if previous else [],
            "recipe": self._recipe.to_json(),
            "seed": context.config.seed,
            "data": self._episodes.fingerprint,
        }

    @override
    def locate_model(self, previous: TrainedModel | None) -> TrainedModel:
        fingerprint, stem = self.compute_fingerprint(previous), sanitize_file_stem(self.context.method.label)
        return self.context.runs.get_model(f"embedding-{fingerprint}", f"{stem}-{fingerprint}")

    @override
    def train_model(self, previous: TrainedModel | None, model: TrainedModel) -> None:
        assert model.method
        context, config, batch_size = self.context, self.context.config, self._recipe.batch_size
        log.info(f"Training {self.title} with {context.preset.backbone_name}, {config.shots}-shot, on {context.device}")
        if has_worker_ranks() and batch_size % (world_size := distributed.get_world_size()):
            option = get_batch_size_option(self._table)
            log.warning(f"Only one process trains, as {option} ({batch_size}) is not a multiple of {world_size}")
            learner, history = self._train_on_rank(previous, model.backbone.resume_path)
        else:
            learner, history = run_on_all_ranks(self._train_on_rank, previous, model.backbone.resume_path)
        run_info = {"preset": config.preset, "device": str(context.device), "curve": history}
        model.backbone.save(learner.backbone, self._describe_backbone(previous) | run_info)
        method_info = {
            "training_data": "end-to-end-episodes",
            "embedding_sha256": model.backbone.checksum,
            "shots": config.shots,
            "helper_classes": self._episodes.helper_class_count,
            "channels": learner.backbone.channels,
            "base_classes": [],
        }
        model.method.save(learner.method, self.get_identity(previous) | run_info | method_info)

    def _train_on_rank(self, previous: TrainedModel | None, resume_path: Path) -> tuple[EpisodicLearner, MetricHistory]:
        context, device = self.context, self.context.device
        with device.seed_generators(context.method.label, context.config.seed):
            if isinstance(self._recipe, FromScratchRecipe):
                backbone = context.create_backbone(self._recipe.width)
            else:
                assert previous
                backbone = previous.backbone.load(device)
            method = context.create_method(backbone.channels)
        if previous and previous.method:
            previous.method.restore_weights(method, device, strict=False)
        learner = EpisodicLearner(backbone.requires_grad_(), method, device)
        return learner, train_learner(learner, context, self._episodes, self._recipe, resume_path)

    def _describe_backbone(self, previous: TrainedModel | None) -> dict[str, Any]:
        """Returns the backbone's metadata. A fine-tuned one keeps the architecture and data of the one it came from."""
        class_names = [shard.name for shard in self._episodes.training_classes]
        if previous:
            metadata = {key: value for key, value in previous.backbone.metadata.items() if key != "sha256"}
            text_encoder = describe_text_encoder(self.context.method, self.context.config.text_model, previous)
            all_names = list(dict.fromkeys([*metadata.get("classes", ()), *class_names]))
            changes = {"fine_tuned_from": previous.backbone.name, "classes": all_names}
            return detach_text_tower(metadata) | text_encoder | changes
        data, config = self.context.data, self.context.config
        return self.get_identity(None) | {
            "training_data": "end-to-end-images",
            "data": end_to_end_images.compute_data_fingerprint(data, config, None, {}),
            "images": sum(shard.image_count for shard in self._episodes.training_classes),
            "classes": class_names,
        }


STAGE = EndToEndStage
