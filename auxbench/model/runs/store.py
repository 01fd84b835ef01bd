"""`runs/<name>/`: checkpoints, their history and their feature cache."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from auxbench.model.features.extractor import FeatureExtractor, ResizingSource
from auxbench.model.features.store import FeatureStore
from auxbench.model.nn.device import Device
from auxbench.model.runs.checkpoints import BackboneCheckpoint, Checkpoint, MethodCheckpoint, TrainedModel
from auxbench.model.runs.history import RunHistory, RunRecord
from auxbench.numerics.rng import Integers
from auxbench.shards.read import Shards
from auxbench.storage.files import read_json, write_json
from auxbench.workspace import Workspace


@dataclass(frozen=True)
class RunStore:
    """The runs called `name` in `workspace`. It holds no data, so its backbones can embed any benchmark's shards.

    `backbone_files` are the user's files, named in this command, that its backbones may load their code from.
    """

    workspace: Workspace
    name: str
    backbone_files: tuple[str, ...] = ()

    @property
    def directory(self) -> Path:
        """The directory of the checkpoints."""
        return self.workspace.get_runs_directory(self.name)

    @property
    def _history_path(self) -> Path:
        return self.directory / "trained.json"

    def get_model(self, backbone_name: str, method_name: str | None = None) -> TrainedModel:
        """Returns the checkpoints called `backbone_name` and `method_name`, whether or not they exist."""
        method = MethodCheckpoint(self.directory, method_name) if method_name else None
        return TrainedModel(BackboneCheckpoint(self.directory, backbone_name, self.backbone_files), method)

    def acquire_lock(self, name: str) -> AbstractContextManager[None]:
        """Returns the lock that a command holds while it writes the checkpoint or resource `name`."""
        return self.workspace.acquire_lock(self.name, name)

    def read_history(self) -> RunHistory:
        """Returns the history, which is empty before the first training."""
        entries = read_json(self._history_path)["entries"] if self._history_path.exists() else []
        return RunHistory(list(map(RunRecord.from_json, entries)))

    def append_record(self, record: RunRecord) -> None:
        """Makes `record` the latest entry of the history, and removes any earlier entry that equals it."""
        record = RunRecord.from_json(record.to_json())
        with self.workspace.acquire_lock("journal", self.name):
            records = [earlier for earlier in self.read_history().records if earlier != record] + [record]
            write_json(self._history_path, {"entries": [entry.to_json() for entry in records]})

    def reuse_checkpoints(self, checkpoints: Sequence[Checkpoint]) -> bool:
        """Copies `checkpoints` from another store of the workspace that has them all, and returns whether one does.

        A checkpoint's name is a fingerprint of its recipe and data, so it does not depend on the benchmark's name.
        """
        for directory in sorted(self.directory.parent.glob("*/")):
            sources = [replace(checkpoint, directory=directory) for checkpoint in checkpoints]
            if all(source.is_intact() for source in sources):
                for checkpoint in checkpoints:  # an interrupted copy must not pair weights from two trainings
                    checkpoint.metadata_path.unlink(missing_ok=True)
                for checkpoint, source in zip(checkpoints, sources, strict=True):
                    checkpoint.copy_from(source)
                return True
        return False

    def open_features(
        self,
        backbone: BackboneCheckpoint,
        shards: Shards,
        image_indices: Integers,
        device: Device,
        input_size: int | None = None,
    ) -> FeatureStore:
        """Returns the features of `image_indices` in `shards`, embedding uncached ones with `backbone` on `device`.

        With `input_size`, the images are first resized to that side.
        """
        extractor = FeatureExtractor(ResizingSource(backbone, input_size) if input_size else backbone, shards, device)
        with self.workspace.acquire_lock("features", self.name):
            return FeatureStore(extractor, image_indices, self.directory / "features")
