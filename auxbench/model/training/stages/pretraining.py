"""The `pretraining` stage, which `meta-training` starts from."""

from typing import Any, override

from torch import Tensor, nn

from auxbench.episodes.base_split import split_base_images
from auxbench.model.methods.meta_inc import MetaInc
from auxbench.model.runs.checkpoints import TrainedModel
from auxbench.model.runs.training_data.backbone_images import BackboneImages
from auxbench.model.training.classification import BackboneWithObjective, train_backbone
from auxbench.model.training.loop import MetricHistory
from auxbench.model.training.memory import format_memory_hint
from auxbench.model.training.objectives import ImageBatch, Objective
from auxbench.model.training.stages import Stage, StageContext
from auxbench.runtime.progress import log


class _BaseClassifierLoss(Objective):
    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__(channels, class_count)
        self.head = MetaInc(channels, class_count)

    @override
    def forward(self, batch: ImageBatch) -> Tensor:
        return batch.compute_cross_entropy(self.head.compute_base_logits(batch.embed(batch.images)), batch.labels)


class PretrainingStage(Stage):
    """Trains a backbone with a cosine head on the base training images. It uses no pool, so all levels share it."""

    title = "The base classifier"

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.base_split = split_base_images(context.data.shards)
        self._images = BackboneImages(context.data.shards, self.base_split.train, [])
        self._recipe = context.preset.build_pretraining_recipe(self._images.image_count)
        self.memory_hint = format_memory_hint(self._recipe, "pretraining")

    @override
    def get_identity(self, previous: TrainedModel | None) -> dict[str, Any]:
        return {
            **self.context.backbone_identity,
            "recipe": self._recipe.to_json(),
            "head": "cosine",
            "seed": self.context.config.seed,
            "data": self._images.fingerprint,
            **self.context.get_final_option_identity("pretraining"),
        }

    @override
    def locate_model(self, previous: TrainedModel | None) -> TrainedModel:
        return self.get_model(self.compute_fingerprint(previous))

    @override
    def train_model(self, previous: TrainedModel | None, model: TrainedModel) -> None:
        context, images, seed, device = self.context, self._images, self.context.config.seed, self.context.device
        log.info(f"Pre-training {context.preset.backbone_name} on {images.image_count:,} base images, on {device}")
        with device.seed_generators("embedding", seed):
            backbone = context.create_backbone(self._recipe.width)
            objective = _BaseClassifierLoss(backbone.channels, len(images.classes))
        network = BackboneWithObjective(backbone, objective, self._recipe)
        history = train_backbone(network, images, seed, model.backbone.resume_path, device)
        metadata = self.get_identity(previous) | {"training_data": "base-training-images"}
        self.save_model(model, backbone, objective.head, metadata, history)

    def get_model(self, fingerprint: str) -> TrainedModel:
        """Returns the checkpoints of the backbone and the base classifier that have `fingerprint`."""
        return self.context.runs.get_model(f"embedding-{fingerprint}", f"classifier-{fingerprint}")

    def save_model(
        self, model: TrainedModel, backbone: nn.Module, head: MetaInc, metadata: dict[str, Any], history: MetricHistory
    ) -> None:
        """Saves `backbone`, with `metadata` and `history`, and its base classifier `head` as `model`."""
        assert model.method
        class_names = [shard.name for shard in self.base_split.train]
        run_info = {
            "preset": self.context.config.preset,
            "device": str(self.context.device),
            "base_split": self.base_split.origin,
        }
        head_info = {"base_classes": class_names, "helper_classes": 0, "code": metadata.get("code")}
        head_info |= {key: metadata[key] for key in ("options", "text_encoder") if key in metadata}
        model.method.save(head, run_info | head_info)
        backbone_info = {"images": self._images.image_count, "classes": class_names, "curve": history}
        model.backbone.save(backbone, metadata | run_info | backbone_info)


STAGE = PretrainingStage
