"""Training stages, which a method lists by file name. Each file exports one subclass of `Stage` as `STAGE`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, override

from torch import nn

from auxbench.config.common import is_backbone_file
from auxbench.config.training import TrainConfig
from auxbench.model.features.store import FeatureSource
from auxbench.model.method_spec import MethodSpec
from auxbench.model.methods import Method
from auxbench.model.nn.backbones import Backbone
from auxbench.model.nn.device import Device, wrap_out_of_memory
from auxbench.model.nn.networks import create_backbone, hash_loaded_weights
from auxbench.model.runs.checkpoints import MethodCheckpoint, TrainedModel
from auxbench.model.runs.store import RunStore
from auxbench.model.runs.text_encoders import describe_text_encoder
from auxbench.model.training.events import TrainingCallback, observe_stage
from auxbench.model.training.recipes import Preset, Recipe
from auxbench.numerics.rng import Integers
from auxbench.runtime.plugins import compute_plugin_checksum
from auxbench.runtime.progress import log
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint, sanitize_file_stem

PROBE_CHANNELS = 64  # for instantiating a method only to inspect its layers


def describe_loaded_weights(option: str, name: str, create_network: Callable[[], nn.Module]) -> dict[str, Any]:
    """Returns the entries of an identity for the weights that the user's code `name`, the value of `option`, loads."""
    if not (checksum := hash_loaded_weights(create_network)):
        return {}
    log.warning(
        "The initial weights of %s do not depend on --seed, so its results are marked as pretrained. If it loads no "
        "weights, remove its own call to torch.manual_seed",
        name,
    )
    return {"pretrained": True, f"{option}_weights": checksum}


@dataclass(frozen=True)
class StageContext:
    """What the stages of one `train` command share."""

    data: BenchmarkData
    runs: RunStore
    config: TrainConfig
    method: MethodSpec
    preset: Preset
    device: Device
    callbacks: list[TrainingCallback] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        """Omits the callbacks, which only rank 0 calls and which need not be picklable."""
        return vars(self) | {"callbacks": []}

    @cached_property
    def backbone_identity(self) -> dict[str, Any]:
        """What determines the backbone's architecture, under the keys that `BackboneCheckpoint.load` reads."""
        name, image_size = self.preset.backbone_name, self.data.shards.image_size
        if not is_backbone_file(name):
            return {"backbone": name, "image_size": image_size}
        identity = {
            "backbone": Path(name).name,
            "image_size": image_size,
            "backbone_code": compute_plugin_checksum(name),
        }
        return identity | describe_loaded_weights("backbone", name, lambda: self.create_backbone(1.0))

    @property
    def option_identity(self) -> dict[str, Any]:
        """The options that `--option` changes, under the key that `MethodCheckpoint.options` reads; else empty."""
        options = self.method.get_changed_options(self.config.options)
        return {"options": options} if options else {}

    def get_final_option_identity(self, stage_name: str) -> dict[str, Any]:
        """Returns `option_identity` if `stage_name` is the method's last stage, whose checkpoint `eval` reads."""
        return self.option_identity if self.method.stage_names[-1] == stage_name else {}

    def create_method(self, channels: int, base_class_count: int = 0) -> Method:
        """Returns the untrained method, with the values of `--option`, as `MethodSpec.create_method` does."""
        return self.method.create_method(channels, base_class_count, self.config.options)

    def create_backbone(self, width: float) -> Backbone:
        """Returns an untrained backbone of the preset's architecture, with its channel counts scaled by `width`."""
        return create_backbone(self.preset.backbone_name, self.data.shards.image_size, width)


class Stage(ABC):
    """One resumable step of training. Its constructor checks the data, so that errors precede any training.

    In every method, `previous` is the model that the stage before it produced, or None for the first stage.

    Attributes:
        title: Names the stage in messages.
        memory_hint: The remedy for running out of memory in `train_model`.
        is_backbone_shared: Whether the backbone that it produces serves every method without a base classifier.
    """

    title: str
    memory_hint = "Use a smaller --backbone."
    is_backbone_shared: ClassVar[bool] = False

    def __init__(self, context: StageContext) -> None:
        self.context = context

    @abstractmethod
    def get_identity(self, previous: TrainedModel | None) -> dict[str, Any]:
        """Returns, as JSON, everything that determines the result of training on `previous`."""

    @abstractmethod
    def locate_model(self, previous: TrainedModel | None) -> TrainedModel:
        """Returns the model that training on `previous` produces, whether or not its files exist."""

    @abstractmethod
    def train_model(self, previous: TrainedModel | None, model: TrainedModel) -> None:
        """Trains on `previous`, and saves the new checkpoints of `model`."""

    def compute_fingerprint(self, previous: TrainedModel | None) -> str:
        """Returns the fingerprint of `get_identity(previous)`, which names the new checkpoints."""
        return compute_fingerprint(self.get_identity(previous))

    def is_complete(self, previous: TrainedModel | None) -> bool:
        """Returns whether the result of training on `previous` exists."""
        return self.locate_model(previous).is_complete()

    def run(self, previous: TrainedModel | None) -> TrainedModel:
        """Returns the result of training on `previous`, and trains only if no benchmark of the workspace has it."""
        model, runs = self.locate_model(previous), self.context.runs
        new_checkpoints = model.list_new_checkpoints(previous)
        with runs.acquire_lock(new_checkpoints[0].name):
            if model.is_complete() or runs.reuse_checkpoints(new_checkpoints):
                log.info("%s is already trained", self.title)
            else:
                name = type(self).__module__.rpartition(".")[2].replace("_", "-")
                with (
                    observe_stage(name, new_checkpoints[0].name, self.context.callbacks),
                    wrap_out_of_memory(self.memory_hint),
                ):
                    self.train_model(previous, model)
        return model


class MethodStage(Stage):
    """A stage that sets a method's weights from the frozen features of the previous stage's backbone.

    Attributes:
        training_data: The kind of data that it trains on: a file in `model/runs/training_data/`.
        recipe: Its hyperparameters.
        data_fingerprint: The fingerprint that `training_data` computes.
        helper_class_count: The number of helper classes among the training classes.
    """

    training_data: ClassVar[str]
    recipe: Recipe
    data_fingerprint: str
    helper_class_count = 0

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.title = context.method.label

    @abstractmethod
    def list_indices(self) -> Integers:
        """Returns the index of every image whose features `train_method` reads."""

    @abstractmethod
    def train_method(self, method: Method, features: FeatureSource, checkpoint: MethodCheckpoint) -> dict[str, Any]:
        """Sets the weights of `method` from `features`, and returns further metadata for `checkpoint`."""

    @override
    def get_identity(self, previous: TrainedModel | None) -> dict[str, Any]:
        assert previous
        config = self.context.config
        return {
            "method": self.context.method.label,
            "embedding_sha256": previous.backbone.checksum,
            "recipe": self.recipe.to_json(),
            "seed": config.seed,
            "data": self.data_fingerprint,
            "code": self.context.method.external_code_checksum,
            **self.context.option_identity,
            **describe_text_encoder(self.context.method, config.text_model, previous, config.kernel),
        }

    @override
    def locate_model(self, previous: TrainedModel | None) -> TrainedModel:
        assert previous
        name = f"{sanitize_file_stem(self.context.method.label)}-{self.compute_fingerprint(previous)}"
        return self.context.runs.get_model(previous.backbone.name, name)

    @override
    def train_model(self, previous: TrainedModel | None, model: TrainedModel) -> None:
        assert previous
        assert model.method
        context, config, device = self.context, self.context.config, self.context.device
        log.info("Training %s at level %s, %s-shot, on %s", self.title, config.level, config.shots, device)
        with context.runs.open_features(model.backbone, context.data.shards, self.list_indices(), device) as features:
            with device.seed_generators(context.method.label, config.seed):
                method = context.create_method(features.channels, len(previous.base_classes))
            if previous.method:
                previous.method.restore_weights(method, device, strict=False)
            outcome = self.train_method(method, features, model.method)
        run_info = {
            "training_data": self.training_data,
            "preset": config.preset,
            "shots": config.shots,
            "helper_classes": self.helper_class_count,
            "channels": features.channels,
            "device": str(device),
            "base_classes": previous.base_classes,
        }
        model.method.save(method, self.get_identity(previous) | run_info | outcome)
