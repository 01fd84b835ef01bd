"""`train`: runs the stages of a method that are not complete yet.

The imports of torch are lazy, so that missing or stale data is reported at once.
"""

from contextlib import ExitStack
from dataclasses import replace

from auxbench.benchmark.episode_capacity import warn_small_test_split
from auxbench.config.common import is_backbone_file, is_external_network, is_pretrained
from auxbench.config.training import TrainConfig
from auxbench.errors import UsageError
from auxbench.model.training.events import TrainingCallback, open_tensorboard
from auxbench.runtime.registry import STAGES
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace
lazy from auxbench.model.method_spec import MethodSpec
lazy from auxbench.model.methods import Method
lazy from auxbench.model.nn.device import Device
lazy from auxbench.model.runs.checkpoints import Checkpoint, TrainedModel
lazy from auxbench.model.runs.history import RunRecord
lazy from auxbench.model.runs.store import RunStore
lazy from auxbench.model.runs.text_encoders import check_text_options
lazy from auxbench.model.training.override_usage import OverrideUsage, check_overrides, remove_unused_overrides
lazy from auxbench.model.training.recipes import Preset
lazy from auxbench.model.training.stages import Stage, StageContext


class Trainer:
    """Trains the method of `config` on `data` into `runs`. Its constructor checks the data of every stage."""

    def __init__(self, data: BenchmarkData, runs: RunStore, config: TrainConfig) -> None:
        config = config if data.benchmark.pool else replace(config, no_aux=True)
        self.method = method = MethodSpec.resolve(config.method_name)
        if method.reads_pool:
            data.check_pool(1)
        if config.no_aux and method.method_class.uses_pool:
            raise UsageError(f"--method {method.name} uses the pool. Remove either --no-aux or --method.")
        if not config.shots and method.has_checkpoint and not method.method_class.supports_zero_shots:
            raise UsageError(f"{method.name} needs support images, so --shots must be 1 or more.")
        if config.patch_tokens and not (config.backbone and is_pretrained(config.backbone)):
            raise UsageError(
                "--patch-tokens needs a Hugging Face model as --backbone. Other networks give maps already."
            )
        check_text_options(method, config)
        if config.backbone and is_backbone_file(config.backbone):
            runs = replace(runs, backbone_files=(config.backbone,))
        backbone_stages = method.method_class.backbone_stages
        preset = Preset(config, data.benchmark.dataset, data.shards.image_size, method.stage_names[0])
        self._context = StageContext(data, runs, config, method, preset, Device(config.device))
        if is_external_network(preset.backbone_name):
            self._context.create_backbone(1.0)  # reports an invalid network before any training
        self._runs, self.config = runs, config
        backbone = config.backbone if backbone_stages == Method.backbone_stages else preset.backbone_name
        recorded_config = replace(config, dataset=None, device=None, tensorboard=None, backbone=backbone)
        self._stages: list[Stage] = []
        self._recorded_configs: dict[Stage, TrainConfig] = {}
        for name in _list_stages(method, preset.backbone_name):
            self._stages.append(stage := STAGES.load(name)(self._context))
            options = () if stage.is_backbone_shared else config.option
            self._recorded_configs[stage] = remove_unused_overrides(recorded_config, preset, method, options)

    @property
    def override_usage(self) -> OverrideUsage:
        """Which overrides of the config the stages read."""
        applied = self._recorded_configs[self._stages[-1]]
        return OverrideUsage(self.method, self.config, applied, list(self._context.preset.applied_options))

    def run(self, callback: TrainingCallback | None = None) -> TrainedModel:
        """Runs each stage that is not complete, records it in the history, and returns the final model.

        `callback` receives the stages' metrics.
        """
        model = None
        with ExitStack() as stack:
            self._context.callbacks[:] = [callback] if callback else []
            if self.config.tensorboard:
                self._context.callbacks.append(stack.enter_context(open_tensorboard(self.config.tensorboard)))
            for stage in self._stages:
                previous, was_complete = model, stage.is_complete(model)
                model = stage.run(previous)
                if not was_complete:  # lets `eval --checkpoint` describe the weights without the history
                    for checkpoint in model.list_new_checkpoints(previous):
                        checkpoint.update_metadata({"settings": self._recorded_configs[stage].to_json()})
                self.record_runs()
        assert model
        return model

    def is_complete(self) -> bool:
        """Returns whether every stage is complete."""
        return len(self._list_completed_stages()) == len(self._stages)

    def list_run_records(self) -> list[RunRecord]:
        """Returns a record for each model that evaluation can use already: a shared backbone, or the final model."""
        return [
            RunRecord(self._recorded_configs[stage], model.backbone.name, model.method_checkpoint_name)
            for stage, model in self._list_completed_stages()
            if stage.is_backbone_shared or stage is self._stages[-1]
        ]

    def record_runs(self) -> None:
        """Makes its completed runs the latest in the history, so that `eval` selects them."""
        for record in self.list_run_records():
            self._runs.append_record(record)

    def _list_completed_stages(self) -> list[tuple[Stage, TrainedModel]]:
        completed, model = [], None
        for stage in self._stages:
            if not stage.is_complete(model):
                break
            completed.append((stage, model := stage.locate_model(model)))
        return completed


def _list_stages(method: MethodSpec, backbone_name: str) -> tuple[str, ...]:
    if not is_pretrained(backbone_name):
        return method.stage_names
    if method.method_class.backbone_stages != Method.backbone_stages:
        raise UsageError(
            f"{method.name} trains its own backbone, so --backbone must be a network to train, not {backbone_name}."
        )
    return ("backbone-import", *method.stage_names[1:])


def train(workspace: Workspace, config: TrainConfig, callback: TrainingCallback | None = None) -> list[Checkpoint]:
    """Trains what `config` requests in `workspace`, and returns the backbone's checkpoint and the method's, if any."""
    data = BenchmarkData.open(workspace, config.dataset)
    test_split = data.shards.metadata["splits"]["test"]  # not `require_split`, since training needs no test shard
    test_image_counts = dict(zip(test_split["classes"], test_split["shard_lengths"], strict=True))
    warn_small_test_split(len(test_image_counts), test_image_counts)
    trainer = Trainer(data, RunStore(workspace, data.benchmark.name), config)
    check_overrides([trainer.override_usage])
    return trainer.run(callback).checkpoints
