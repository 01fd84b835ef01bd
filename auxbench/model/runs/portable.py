"""`eval --checkpoint`: finds weights by path or ID, and checks their training data against a benchmark.

The metadata may be anyone's, so a name in it never loads code.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from auxbench.config.common import DEFAULT_PSEUDO_CLASSES, LEVELS, MAX_NEIGHBOURS
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import TrainConfig
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.model.method_spec import MethodSpec
from auxbench.model.runs.checkpoints import BackboneCheckpoint, Checkpoint, MethodCheckpoint, TrainedModel
from auxbench.model.runs.history import RunRecord
from auxbench.model.runs.selection import CheckpointSelection, iterate_method_shots, list_methods
from auxbench.model.runs.store import RunStore
from auxbench.model.runs.training_data import has_current_training_data
from auxbench.runtime.progress import log
from auxbench.runtime.registry import METHODS
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import read_json, wrap_read_errors

BASE_CLASSIFIER_METHOD = "meta-inc"  # the method of a base classifier whose metadata names none
MIN_ID_LENGTH = 4
_METADATA_HINT = (
    "--checkpoint expects the .safetensors and .json files that `auxbench train` wrote. Score other weights with "
    "api.evaluate_model or --features."
)
# The keys that evaluation reads from metadata, and their types.
_BACKBONE_KEYS = {"sha256": str, "backbone": str, "image_size": int}
_METHOD_KEYS = {"sha256": str, "helper_classes": int}
_OPTIONAL_KEYS = {
    "method": str,
    "classes": list,
    "base_classes": list,
    "options": dict,
    "settings": dict,
    "shots": int,
    "hub": dict,
}


def select_named_checkpoint(
    data: BenchmarkData, runs: RunStore, config: EvalConfig, target: BenchmarkData
) -> list[CheckpointSelection]:
    """Selects `config.checkpoint` for each level, shot count and method of an evaluation on `target`.

    Args:
        data: The benchmark that the training data is checked against.
        runs: Its runs, in which an ID is looked up.
        config: The evaluation. Its levels default to the one that the checkpoint was trained at.
        target: The benchmark that is evaluated.

    Raises:
        AuxbenchError: The files are missing or corrupt, or a method of `config` cannot run with them.
    """
    assert config.checkpoint
    named = _load_model(_find_checkpoint(config.checkpoint, runs), runs.backbone_files)
    selections = []
    for method, shots in iterate_method_shots(_list_methods(named, config, target), config):
        model = _attach_method(named, method, shots)
        for checkpoint in model.checkpoints:
            if not checkpoint.is_intact():
                raise AuxbenchError(f"{checkpoint.weights_path} does not match its checksum. Copy both files again.")
        stored_config = _read_train_config(model)
        is_local = model.backbone.directory.resolve() == runs.directory.resolve()
        can_verify = is_local if model.backbone.is_pretrained else "data" in model.backbone.metadata
        matches = _find_matching_configs(data, model, method, stored_config) if can_verify else []
        train_config = matches[0] if matches else stored_config or _infer_train_config(model)
        for level in sorted(set(config.level)) or [train_config.level]:
            # A higher level prunes everything that a lower one does.
            is_verified = any(match.level >= level for match in matches)
            level_config = next((match for match in matches if match.level == level), train_config)
            selections.append(CheckpointSelection(method, level, shots, level_config, model, is_verified))
    for level in sorted({selection.level for selection in selections if not selection.is_verified}):
        log.warning(
            "The recorded training data of %s is not what %s allows at level %s, or is not in these shards. Its "
            "results are marked as unknown, and not leak-free.",
            config.checkpoint,
            data.benchmark.name,
            level,
        )
    return selections


def _find_checkpoint(name: str, runs: RunStore) -> Checkpoint:
    path = Path(name).expanduser()
    if path.is_dir():
        names = format_truncated_list(sorted(file.name for file in path.glob("*.safetensors")))
        raise UsageError(
            f"--checkpoint {name} is a directory. Name one checkpoint file in it: {names or 'it has none'}."
        )
    has_checkpoint_suffix = path.suffix in (".safetensors", ".json")
    if path.is_file() and not has_checkpoint_suffix:
        raise UsageError(f"{path} is not a checkpoint of auxbench. {_METADATA_HINT}")
    if has_checkpoint_suffix or path.name != name:
        stem = path.stem if has_checkpoint_suffix else path.name
        if not (checkpoint := Checkpoint(path.parent, stem)).is_complete():
            missing = checkpoint.metadata_path if checkpoint.weights_path.exists() else checkpoint.weights_path
            raise UsageError(f"{missing} does not exist. {_METADATA_HINT}")
        return checkpoint
    stems = sorted(file.stem for file in runs.directory.glob("*.safetensors"))
    matches = [stem for stem in stems if stem.startswith(name) or stem.rpartition("-")[2].startswith(name)]
    if len(name) < MIN_ID_LENGTH or not matches:
        raise UsageError(
            f"--checkpoint {name} is neither a file nor the ID of a checkpoint in {runs.directory}, which has: "
            f"{format_truncated_list(stems) or 'none'}."
        )
    if len({stem.rpartition("-")[2] for stem in matches}) > 1:  # a base classifier shares its backbone's ID
        raise UsageError(f"--checkpoint {name} matches {format_truncated_list(matches)}. Pass one of those.")
    # A method that was trained end to end also shares its backbone's ID, and its checkpoint leads to both.
    method_stems = [stem for stem in matches if not stem.startswith(("embedding-", "classifier-"))]
    return Checkpoint(runs.directory, (method_stems or matches)[0])


def _is_backbone(checkpoint: Checkpoint) -> bool:
    """Returns whether `checkpoint` is a backbone's. Raises `AuxbenchError` if its metadata is malformed."""
    with wrap_read_errors(checkpoint.metadata_path, _METADATA_HINT):
        metadata = read_json(checkpoint.metadata_path, _METADATA_HINT)
        is_backbone = "helper_classes" not in metadata
        optional_keys = {key: kind for key, kind in _OPTIONAL_KEYS.items() if key in metadata}
        for key, kind in ((_BACKBONE_KEYS if is_backbone else _METHOD_KEYS) | optional_keys).items():
            if not isinstance(metadata.get(key), kind):
                raise TypeError(f"key {key!r} is missing or is not of type {kind.__name__}")
    return is_backbone


def _iterate_siblings(checkpoint: Checkpoint, are_backbones: bool) -> Iterator[Checkpoint]:
    """Yields the valid checkpoints of backbones, or else of methods, in the directory of `checkpoint`, latest first."""
    for path in sorted(checkpoint.directory.glob("*.safetensors"), key=lambda path: -path.lstat().st_mtime_ns):
        sibling = Checkpoint(path.parent, path.stem)
        with suppress(AuxbenchError):
            if _is_backbone(sibling) == are_backbones:
                yield sibling


def _is_pair(backbone: Checkpoint, method: Checkpoint) -> bool:
    if checksum := method.metadata.get("embedding_sha256"):
        return bool(checksum == backbone.checksum)
    return method.name.rpartition("-")[2] == backbone.name.rpartition("-")[2]


def _load_model(checkpoint: Checkpoint, backbone_files: tuple[str, ...]) -> TrainedModel:
    directory = checkpoint.directory
    if _is_backbone(checkpoint):
        return TrainedModel(BackboneCheckpoint(directory, checkpoint.name, backbone_files))
    for backbone in _iterate_siblings(checkpoint, are_backbones=True):
        if _is_pair(backbone, checkpoint):
            method = MethodCheckpoint(directory, checkpoint.name)
            return TrainedModel(BackboneCheckpoint(directory, backbone.name, backbone_files), method)
    raise AuxbenchError(
        f"{checkpoint.weights_path} has a method's weights, and the backbone that they were trained on is not in "
        f"{directory}. Copy its embedding-*.safetensors and .json files there too."
    )


def _get_method_label(model: TrainedModel) -> str | None:
    """Returns None for a plain base classifier, which the methods that add no weights to it share."""
    label = model.checkpoints[-1].metadata.get("method") or model.backbone.metadata.get("method")
    return METHODS.get_label(label) if label else None


def _can_share_base_classifier(method: MethodSpec) -> bool:
    return method.method_class.has_base_classifier and not method.method_class.method_stages


def _get_base_classifier_method(model: TrainedModel) -> str:
    """Returns the built-in method that the plain base classifier of `model` was trained for."""
    name = config.method_name if (config := _read_train_config(model)) else BASE_CLASSIFIER_METHOD
    is_usable = name in METHODS.list_names() and _can_share_base_classifier(MethodSpec.resolve(name))
    return name if is_usable else BASE_CLASSIFIER_METHOD


def _list_methods(model: TrainedModel, config: EvalConfig, target: BenchmarkData) -> list[MethodSpec]:
    if config.method:
        return list_methods(target, config)
    if not model.method:
        return [method for method in list_methods(target, config) if not method.has_checkpoint]
    if METHODS.is_external(label := _get_method_label(model) or _get_base_classifier_method(model)):
        raise UsageError(
            f"{model.method.weights_path} has the weights of the custom method {label}, and a checkpoint never runs "
            "code. Name that file or module with --method."
        )
    return list_methods(target, replace(config, method=(label,)))


def _attach_method(named: TrainedModel, method: MethodSpec, shots: int) -> TrainedModel:
    """Returns the backbone of `named` with the weights of `method`: those of `named`, or else the latest beside it."""
    backbone = named.backbone
    if not method.has_checkpoint:
        return TrainedModel(backbone)
    siblings = (item for item in _iterate_siblings(backbone, are_backbones=False) if _is_pair(backbone, item))
    candidates = [TrainedModel(backbone, MethodCheckpoint(item.directory, item.name)) for item in siblings]
    candidates.sort(key=lambda model: model.checkpoints[-1].metadata.get("shots") != shots)
    for model in [named, *candidates] if named.method else candidates:
        metadata = model.checkpoints[-1].metadata
        if (label := _get_method_label(model)) == method.label or (
            label is None and _can_share_base_classifier(method)
        ):
            if metadata.get("code") not in (None, method.external_code_checksum):
                raise UsageError(
                    f"{model.checkpoints[-1].weights_path} was trained with another version of {method.name}. Pass "
                    "that version to --method."
                )
            return model
    raise AuxbenchError(
        f"{method.name} has weights of its own, and {backbone.directory} has none for {backbone.name}. "
        f"Pass their file to --checkpoint, or train them with `auxbench train --backbone {backbone.weights_path}`."
    )


def _read_train_config(model: TrainedModel) -> TrainConfig | None:
    """Returns the options that `model` was trained with, if its metadata or a history beside it has them."""
    checkpoint, names = model.checkpoints[-1], (model.backbone.name, model.method_checkpoint_name)
    if settings := checkpoint.metadata.get("settings"):
        with wrap_read_errors(checkpoint.metadata_path, _METADATA_HINT):
            return RunRecord.from_json({"settings": settings, "embedding": names[0], "method": names[1]}).config
    with suppress(AuxbenchError, KeyError, TypeError):
        for entry in reversed(read_json(checkpoint.directory / "trained.json")["entries"]):
            if (entry["embedding"], entry["method"]) == names:
                return RunRecord.from_json(entry).config
    return None


def _infer_train_config(model: TrainedModel) -> TrainConfig:
    """Returns the options that the metadata of release 0.2.0 states."""
    metadata: dict[str, Any] = model.backbone.metadata | model.checkpoints[-1].metadata
    with wrap_read_errors(model.checkpoints[-1].metadata_path, _METADATA_HINT):
        return TrainConfig(**{name: metadata[name] for name in ("seed", "preset", "shots") if name in metadata})


def _find_matching_configs(
    data: BenchmarkData, model: TrainedModel, method: MethodSpec, stored_config: TrainConfig | None
) -> list[TrainConfig]:
    """Returns, for each level that has one, options that select from `data` exactly what `model` was trained on."""
    if stored_config:
        variants = [stored_config]
    else:
        inferred = _infer_train_config(model)
        counts = dict.fromkeys([DEFAULT_PSEUDO_CLASSES, "all", *range(1, MAX_NEIGHBOURS + 1)])
        has_no_helpers = model.method is not None and not model.method.metadata["helper_classes"]
        variants = [
            replace(inferred, no_aux=no_aux, pseudo_classes=count, no_helper=no_helper)  # type: ignore[arg-type]
            for no_aux, count, no_helper in product((True, False), counts, {False, has_no_helpers})
            if not no_aux or count == DEFAULT_PSEUDO_CLASSES
        ]
    matches = []
    for level in sorted(LEVELS, key=lambda level: level != variants[0].level):
        configs = (replace(variant, level=level) for variant in variants)
        if match := next((config for config in configs if _matches_data(data, model, method, config)), None):
            matches.append(match)
    return matches


def _matches_data(data: BenchmarkData, model: TrainedModel, method: MethodSpec, config: TrainConfig) -> bool:
    try:
        return has_current_training_data(model.backbone.metadata, data, config) and (
            model.method is None or has_current_training_data(model.method.metadata, data, config, method)
        )
    except AuxbenchError, KeyError, TypeError:  # these shards lack its classes, or its metadata is incomplete
        return False
