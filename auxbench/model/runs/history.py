"""The training history: what `train` was asked for, oldest first, and the checkpoints that it produced."""

from dataclasses import dataclass
from typing import Any, Self

from auxbench.config.recipe import is_recipe_file
from auxbench.config.training import TrainConfig
from auxbench.errors import AuxbenchError
from auxbench.runtime.registry import BACKBONES, METHODS


@dataclass(frozen=True)
class RunRecord:
    """The checkpoints trained under `config`. A record with no method checkpoint offers its backbone to any method."""

    config: TrainConfig
    backbone_checkpoint: str
    method_checkpoint: str | None = None

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Parses `content`, an entry of `trained.json`, with the same result in any working directory."""
        fields = dict(content["settings"])
        fields.pop("tensorboard", None)  # stored settings never select a file
        if (recipe := fields.get("recipe")) and is_recipe_file(str(recipe)):
            raise AuxbenchError(
                f"The stored settings of {content['embedding']} have the path {recipe!r} in place of a recipe's "
                "content. Restore the .json file that `auxbench train` wrote."
            )
        backbone = fields["backbone"]
        if backbone and backbone not in BACKBONES.list_names() and not set(backbone) & set("/.:"):
            fields["backbone"] = f"./{backbone}"  # a bare directory name is valid only where the directory exists
        return cls(TrainConfig(**fields), content["embedding"], content["method"])

    def to_json(self) -> dict[str, Any]:
        """Returns its entry of `trained.json`."""
        return {
            "settings": self.config.to_json(),
            "embedding": self.backbone_checkpoint,
            "method": self.method_checkpoint,
        }


@dataclass(frozen=True)
class RunHistory:
    """Queries over `records`, which are ordered oldest first."""

    records: list[RunRecord]

    def find_latest_backbone(self, level: int) -> RunRecord | None:
        """Returns the record of the backbone last trained at `level` that any method may use."""
        matches = [record for record in self.records if record.config.level == level and not record.method_checkpoint]
        return matches[-1] if matches else None

    def find_latest_method(self, label: str, level: int, shots: int | None) -> RunRecord | None:
        """Returns the latest record of the method `label` at `level`, preferring one trained for `shots`."""
        matches = [
            record
            for record in self.records
            if record.method_checkpoint
            and record.config.level == level
            and METHODS.get_label(record.config.method_name) == label
        ]
        matches = [record for record in matches if record.config.shots == shots] or matches
        return matches[-1] if matches else None

    def list_latest_records(self) -> list[RunRecord]:
        """Returns the latest record of each level's backbone, and of each method at each level and shot count."""
        latest = {}
        for record in self.records:
            method_key = (record.config.method_name, record.config.shots) if record.method_checkpoint else None
            latest[record.config.level, method_key] = record
        return list(latest.values())

    def has_shared_backbone(self, record: RunRecord) -> bool:
        """Returns whether other methods may use the backbone of `record`."""
        shared_backbones = {other.backbone_checkpoint for other in self.records if not other.method_checkpoint}
        return record.backbone_checkpoint in shared_backbones
