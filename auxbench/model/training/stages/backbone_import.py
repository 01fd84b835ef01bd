"""The `backbone-import` stage, which replaces the `backbone` stage when `--backbone` is pretrained."""

from pathlib import Path
from typing import Any, override

from auxbench.model.runs.checkpoints import TrainedModel
from auxbench.model.runs.importing import import_backbone
from auxbench.model.runs.input_size import warn_if_upscaled
from auxbench.model.training.stages import Stage
from auxbench.runtime.progress import log
from auxbench.storage.files import compute_fingerprint, read_json, write_json


class BackboneImportStage(Stage):
    """Copies a pretrained backbone into the run store. Until it runs, its model is the last one with that name."""

    title = "The pretrained backbone"
    is_backbone_shared = True

    @property
    def _pointer_path(self) -> Path:
        return self.context.runs.directory / f"imported-{compute_fingerprint(*self.get_identity(None).values())}.json"

    @override
    def get_identity(self, previous: TrainedModel | None) -> dict[str, Any]:
        identity = {"backbone": self.context.preset.backbone_name}
        return identity | {"patch_tokens": True} if self.context.config.patch_tokens else identity

    @override
    def locate_model(self, previous: TrainedModel | None) -> TrainedModel:
        name = read_json(self._pointer_path)["embedding"] if self._pointer_path.exists() else "none"
        return self.context.runs.get_model(name)

    @override
    def train_model(self, previous: TrainedModel | None, model: TrainedModel) -> None:
        context, name = self.context, self.context.preset.backbone_name
        checkpoint = import_backbone(name, context.runs.directory, "embedding", context.config.patch_tokens)
        warn_if_upscaled(checkpoint.metadata, context.data.shards)
        write_json(self._pointer_path, self.get_identity(previous) | {"embedding": checkpoint.name})

    @override
    def run(self, previous: TrainedModel | None) -> TrainedModel:
        """Always imports, since the weights behind a name can change."""
        log.warning(
            "%s may have been trained on the test classes, so its results are marked and reported separately",
            self.context.preset.backbone_name,
        )
        with self.context.runs.acquire_lock("import"):
            self.train_model(previous, self.locate_model(previous))
            return self.locate_model(previous)


STAGE = BackboneImportStage
