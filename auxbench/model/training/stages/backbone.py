"""The `backbone` stage."""

from dataclasses import replace
from typing import Any, override

from auxbench.config.training import DEFAULT_OBJECTIVE
from auxbench.model.runs.checkpoints import TrainedModel
from auxbench.model.runs.training_data.backbone_images import BackboneImages
from auxbench.model.training.classification import (
    BackboneWithObjective,
    create_objective,
    load_objective_class,
    train_backbone,
)
from auxbench.model.training.memory import format_memory_hint
from auxbench.model.training.stages import Stage, StageContext, describe_loaded_weights
from auxbench.runtime.plugins import compute_plugin_checksum
from auxbench.runtime.progress import log
from auxbench.runtime.registry import OBJECTIVES


class BackboneStage(Stage):
    """Trains a backbone under `--objective` on the training classes and their pseudo classes."""

    title = "The backbone"
    is_backbone_shared = True

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self._images = BackboneImages.from_config(context.data, context.config)
        recipe = context.preset.build_backbone_recipe(self._images.image_count)
        self._recipe = replace(recipe, train_fraction=self._images.adjust_train_fraction(recipe.train_fraction))
        self._objective_identity = self._describe_objective(name) if (name := context.config.objective) else {}
        self.memory_hint = format_memory_hint(self._recipe, "backbone")

    def _describe_objective(self, name: str) -> dict[str, Any]:
        identity = {"objective": OBJECTIVES.get_label(name)}
        if not OBJECTIVES.is_external(name):
            return identity
        load_objective_class(name)  # runs the file now, so that a seed that it sets does not hide the seeds below
        channels, class_count = self.context.create_backbone(self._recipe.width).channels, len(self._images.classes)
        weights = describe_loaded_weights("objective", name, lambda: create_objective(name, channels, class_count))
        return identity | {"objective_code": compute_plugin_checksum(name)} | weights

    @override
    def get_identity(self, previous: TrainedModel | None) -> dict[str, Any]:
        return {
            **self.context.backbone_identity,
            **self._objective_identity,
            "recipe": self._recipe.to_json(),
            "seed": self.context.config.seed,
            "data": self._images.fingerprint,
        }

    @override
    def locate_model(self, previous: TrainedModel | None) -> TrainedModel:
        return self.context.runs.get_model(f"embedding-{self.compute_fingerprint(previous)}")

    @override
    def train_model(self, previous: TrainedModel | None, model: TrainedModel) -> None:
        context, images, seed, device = self.context, self._images, self.context.config.seed, self.context.device
        log.info(
            f"Training {context.preset.backbone_name} on {images.image_count:,} images of {len(images.classes):,} "
            f"classes, on {device}"
        )
        with device.seed_generators("embedding", seed):
            backbone = context.create_backbone(self._recipe.width)
            name = context.config.objective or DEFAULT_OBJECTIVE
            objective = create_objective(name, backbone.channels, len(images.classes))
        network = BackboneWithObjective(backbone, objective, self._recipe)
        history = train_backbone(network, images, seed, model.backbone.resume_path, device)
        run_info = {
            "training_data": "backbone-images",
            "preset": context.config.preset,
            "images": images.image_count,
            "classes": [shard.name for shard in images.classes],
            "device": str(device),
            "curve": history,
        }
        model.backbone.save(backbone, self.get_identity(previous) | run_info)


STAGE = BackboneStage
