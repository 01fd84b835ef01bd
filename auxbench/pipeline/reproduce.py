"""`reproduce`: runs the steps behind a result file again, and compares the two results.

The file may be anyone's, so it never selects code to run or a local path to read: the command must name those again.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from auxbench.config.common import BASELINE_METHOD, is_pretrained
from auxbench.config.evaluation import EvalConfig
from auxbench.config.options import get_option_fields
from auxbench.config.parsing import parse_config
from auxbench.config.recipe import is_recipe_file
from auxbench.config.reproduction import ReproduceConfig
from auxbench.config.training import TrainConfig
from auxbench.errors import AuxbenchError, UsageError
from auxbench.model.evaluation.records import ResultRecord
from auxbench.numerics.intervals import compute_mean_and_ci95
from auxbench.pipeline.rebuild import list_builds, open_or_build
from auxbench.report.pairing import read_paired_result
from auxbench.runtime.progress import log
from auxbench.runtime.registry import METHODS
from auxbench.storage.files import wrap_read_errors
from auxbench.workspace import Workspace
lazy from auxbench.model.evaluation.evaluator import Evaluator
lazy from auxbench.model.method_spec import MethodSpec
lazy from auxbench.model.nn.device import Device
lazy from auxbench.model.runs.store import RunStore
lazy from auxbench.model.training.trainer import Trainer

IDENTICAL, CONSISTENT, DIFFERENT = "identical", "consistent", "different"
_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_RESULT_HINT = "`reproduce` expects a file that `auxbench eval` wrote to results/."
_ENVIRONMENT_KEYS = ("version", "device", "precision")


def reproduce_result(workspace: Workspace, config: ReproduceConfig) -> dict[str, Any]:
    """Builds, trains and evaluates in `workspace` whatever the result of `config` needs, and returns the comparison.

    Raises:
        UsageError: The result used a file or code that `config` does not name.
        AuxbenchError: The file is not a result, or the workspace has another benchmark of the same name.
    """
    recorded = read_paired_result(config.result)
    with wrap_read_errors(config.result, _RESULT_HINT):
        eval_config = _build_eval_config(recorded, config)
        train_config = _build_train_config(recorded, config, eval_config)
    Device(config.device)
    builds, sources = list_builds(recorded), [(config.images, config.aux), (config.source_images, config.source_aux)]
    store_all = recorded.training.pseudo_classes == "all" or bool(recorded.replayed)
    data, *source_data = open_or_build(workspace, config, list(zip(builds, sources, strict=False)), store_all)
    training_data = source_data[0] if source_data else data
    runs = RunStore(workspace, training_data.benchmark.name, eval_config.backbone)
    records, has_trained = None, False
    if train_config:
        trainer = Trainer(training_data, runs, train_config)
        if has_trained := not trainer.is_complete():
            trainer.run()
        else:
            log.info("The workspace has these checkpoints already. To train them again, use an empty --workspace.")
        records = trainer.list_run_records()
    evaluator = Evaluator(data, replace(runs, name=data.benchmark.name), eval_config, records)
    if eval_config.predictions:  # the file may have several methods
        evaluator.jobs = [job for job in evaluator.jobs if job.subject.method_label == recorded.method]
    if not evaluator.jobs:
        raise AuxbenchError(f"These files give no result for {recorded.method}. Pass the ones that the result used.")
    evaluator.jobs[0].set_tuning(recorded.tuning)
    path = evaluator.jobs[0].path
    is_new = not path.exists()  # an existing file may be the one under test
    [reproduced] = evaluator.run(write_files=is_new, tuning=recorded.tuning)
    comparison = _compare_results(recorded, read_paired_result(path) if is_new else reproduced)
    return comparison | {"trained": has_trained, "written": str(path) if is_new else None}


def _require_named[T](value: T | None, name: str, recorded_value: object) -> T:
    if value is None:
        raise UsageError(
            f"The result used {str(recorded_value)[:200]!r}, and a result file never loads code or local files itself. "
            f"Name it again with --{name.replace('_', '-')}."
        )
    return value


def _select_model_name(value: str | None, name: str, recorded_name: str) -> str:
    """Returns `value`, or else `recorded_name` if that is a hub model's and not a local path."""
    is_hub_name = _HUB_NAME_PATTERN.fullmatch(recorded_name) and not Path(recorded_name).exists()
    is_file = recorded_name.endswith((".safetensors", ".json", ".py"))
    return (
        recorded_name if value is None and is_hub_name and not is_file else _require_named(value, name, recorded_name)
    )


def _is_text_tower(record: ResultRecord) -> bool:
    """Returns whether the text model of `record` is part of its backbone."""
    assert record.text_model
    return record.text_model.shares_image_space or record.text_model.name == record.training.backbone


def _build_eval_config(record: ResultRecord, config: ReproduceConfig) -> EvalConfig:
    external, kind = record.external, record.external.kind if record.external else None
    options: dict[str, Any] = {"level": record.level, "device": config.device, "trained_on": record.trained_on}
    options |= {name: getattr(config, name) for name in ("checkpoint", "features", "predictions", "replay")}
    if record.sampling == EvalConfig.sampling:
        options["shots"] = record.shots
    if record.replayed:
        _require_named(config.replay, "replay", record.replayed)
    if kind == "model":
        raise UsageError(
            "The result is from api.evaluate_model, and a result file has no module. Call that function again, and "
            "pass both results to `auxbench compare`."
        )
    if external:
        _require_named(getattr(config, external.kind), external.kind, external.file)
        options["label"] = external.label
        if kind != "checkpoint":
            options["training_seed"] = record.training.seed
    if kind == "predictions" and record.fingerprints.embedding:
        _require_named(config.features, "features", "features for its baseline")
    if kind != "predictions":
        is_custom = METHODS.is_external(record.method)
        options["method"] = _require_named(config.method, "method", record.method) if is_custom else record.method
        options["option"] = [f"{name}={value!r}" for name, value in record.options.items()]
    if config.backbone and get_option_fields(EvalConfig)["backbone"].option.runs_code(config.backbone):
        options["backbone"] = config.backbone
    if record.text_model and not (record.checkpoint or _is_text_tower(record)):
        options["text_model"] = _select_model_name(config.text_model, "text_model", record.text_model.name)
    episode_config, fields = record.build_eval_config(), get_option_fields(EvalConfig)
    return parse_config(EvalConfig, {name: getattr(episode_config, name) for name in fields} | options)


def _build_train_config(record: ResultRecord, config: ReproduceConfig, eval_config: EvalConfig) -> TrainConfig | None:
    """Returns None if the evaluation needs no training."""
    method = MethodSpec.resolve(eval_config.method[0]) if eval_config.method else None
    if not method or eval_config.checkpoint or eval_config.features:
        return None
    options, fields = record.training.to_json(), get_option_fields(TrainConfig)
    if unsupported := (options.keys() - fields.keys()) | (options.keys() & {"dataset", "method", "tensorboard"}):
        raise AuxbenchError(f"The result has the unknown training option {min(unsupported)!r}. Upgrade auxbench.")
    for name, value in options.items():
        if not isinstance(value, str):
            continue
        if fields[name].option.runs_code(value) or (name == "recipe" and is_recipe_file(value)):
            options[name] = _require_named(getattr(config, name, None), name, value)
        elif name == "text_model" or (name == "backbone" and is_pretrained(value)):
            options[name] = _select_model_name(getattr(config, name), name, value)
    options |= {"method": method.name if method.has_checkpoint else BASELINE_METHOD, "device": config.device}
    return parse_config(TrainConfig, options)


def _compare_results(recorded: ResultRecord, reproduced: ResultRecord) -> dict[str, Any]:
    records = {"recorded": recorded, "reproduced": reproduced}
    old, new = (record.fingerprints.to_json() for record in records.values())
    differences = {name: [old.get(name), new.get(name)] for name in old | new if old.get(name) != new.get(name)}
    old_samples, new_samples = (np.array(record.sample_accuracies) for record in records.values())
    difference, ci95, verdict = round(float(new_samples.mean() - old_samples.mean()), 4), None, DIFFERENT
    if "episodes" not in differences and old_samples.shape == new_samples.shape:
        ci95 = compute_mean_and_ci95(new_samples - old_samples)[1]
        if abs(difference) <= recorded.ci95:
            verdict = IDENTICAL if (old_samples == new_samples).all() else CONSISTENT
    summary_keys = ("file", "accuracy", "ci95", "gain", "gain_ci95", *_ENVIRONMENT_KEYS)
    return {
        "verdict": verdict,
        **{key: getattr(recorded, key) for key in ("dataset", "method", "level", "shots", "episodes")},
        **{name: {key: getattr(record, key) for key in summary_keys} for name, record in records.items()},
        "difference": difference,
        "difference_ci95": ci95,
        "changed_fingerprints": differences,
    }
