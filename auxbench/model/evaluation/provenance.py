"""The keys of a result that say how it was obtained: its weights, training, outside knowledge and fingerprints."""

from typing import Any

from auxbench import __version__
from auxbench.audit.cross_domain import audit_cross_domain, list_trained_classes
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import METHOD_OVERRIDES
from auxbench.episodes.fingerprints import compute_image_fingerprints
from auxbench.model.evaluation.records import OutsideKnowledge
from auxbench.model.evaluation.subjects import BackboneFeatures, Subject
from auxbench.model.features.batches import EpisodeLoader
from auxbench.model.nn.device import Device
from auxbench.runtime.registry import INPUTS, METHODS, SIMILARITIES
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint

UNKNOWN_PRESET = "unknown"
_METHOD_TRAINING_OPTIONS = ("shots", "no_helper", "no_fake_unlabelled", "method_steps", "text_model", *METHOD_OVERRIDES)


def build_provenance(
    data: BenchmarkData, config: EvalConfig, device: Device, subject: Subject, loader: EpisodeLoader
) -> dict[str, Any]:
    """Returns the provenance of scoring `subject` on the episodes of `loader`, from `data`, by `config` on `device`."""
    selection, model, external = subject.selection, subject.selection.model, subject.external
    method_checkpoint = model.method if model else None
    provenance = {
        "device": device.torch.type,
        "precision": device.precision,
        "version": __version__,
        "benchmark": _get_benchmark_settings(data),
        "target_images": data.shards.target_image_count,
        "replayed": config.replay.name if config.replay else None,
        "similarity": data.neighbours.metadata["similarity"],
        "vector_fallbacks": len(data.neighbours.metadata["fallbacks"]),
        "embedding": _get_backbone_name(subject),
        "pretrained": not (model and selection.is_verified) or model.backbone.is_pretrained,
        "checkpoint": method_checkpoint.name if method_checkpoint else None,
        "trained_shots": selection.train_config.shots if method_checkpoint else None,
        "helper_classes": method_checkpoint.metadata["helper_classes"] if method_checkpoint else None,
        "training": _describe_training(subject),
        "fingerprints": _compute_fingerprints(data, subject, loader),
        "outside_knowledge": _list_outside_knowledge(data, subject),
    }
    optional_values = {
        "external": external.to_json() if external else None,
        "cross_domain": _audit_source(data, config, subject),
        "input_size": subject.origin.input_size if isinstance(subject.origin, BackboneFeatures) else None,
    }
    return provenance | {key: value for key, value in optional_values.items() if value is not None}


def describe_build(data: BenchmarkData) -> dict[str, Any]:
    """Returns a `BenchmarkBuild` of `data`, as JSON. It has no directories, which are private and do not transfer."""
    benchmark, neighbours = data.benchmark, data.neighbours
    return {
        "name": benchmark.name,
        "settings": _get_benchmark_settings(data),
        "similarity": neighbours.metadata["similarity"],
        "ways": neighbours.ways,
        "pool_sources": [source.rstrip("/").rpartition("/")[2] for source in benchmark.metadata["sources"]],
        "classes": [
            {"name": target.name, "split": target.split, "wnid": " ".join(target.wnids) if target.pinned else ""}
            for target in ([] if benchmark.is_standard else benchmark.classes)
        ],
    }


def _get_benchmark_settings(data: BenchmarkData) -> dict[str, Any]:
    return dict(data.benchmark.metadata["settings"] | data.shards.metadata["settings"])


def _get_backbone_name(subject: Subject) -> str:
    if model := subject.selection.model:
        return model.backbone.name
    assert subject.external
    if subject.predictions:  # one model's predictions differ between shot counts, but belong in one table row
        return f"embedding-{compute_fingerprint(subject.external.label, subject.selection.train_config.seed)}"
    return f"embedding-{subject.external.checksum}"


def _describe_training(subject: Subject) -> dict[str, Any]:
    model, external = subject.selection.model, subject.external
    # A backbone's record has the options of whichever method was last trained on it.
    excluded_options = ("dataset", "device", "method", *(() if model and model.method else _METHOD_TRAINING_OPTIONS))
    options = subject.selection.train_config.to_json()
    if external:
        options["backbone"] = external.label
    elif model:
        options["backbone"] = model.backbone.metadata["backbone"]
    if not model:
        options["preset"] = UNKNOWN_PRESET
    if objective := options.get("objective"):
        options["objective"] = METHODS.get_label(objective)
    return {name: value for name, value in options.items() if name not in excluded_options}


def _compute_fingerprints(data: BenchmarkData, subject: Subject, loader: EpisodeLoader) -> dict[str, str | None]:
    model, input_fingerprints = subject.selection.model, loader.compute_input_fingerprints()
    fingerprints = {
        "benchmark": data.benchmark.fingerprint,
        "neighbours": data.neighbours.fingerprint,
        **compute_image_fingerprints(data.shards, loader.episodes)._asdict(),
        "relatives": input_fingerprints.pop("related-classes", input_fingerprints.pop("class-kernels", None)),
        "embedding": subject.origin.checksum[:16] if subject.origin else "",
        "checkpoint": model.method.checksum[:16] if model and model.method else None,
        "code": subject.selection.method.code_checksum,
        **input_fingerprints,
    }
    if subject.predictions and subject.external:
        fingerprints["predictions"] = subject.external.checksum
    if subject.source:
        fingerprints["source_benchmark"] = subject.source.benchmark.fingerprint
    if model:
        code_keys = ("backbone_code", "objective_code")
        fingerprints |= {key: checksum for key in code_keys if (checksum := model.backbone.metadata.get(key))}
    return fingerprints


def _list_outside_knowledge(data: BenchmarkData, subject: Subject) -> list[OutsideKnowledge]:
    training_data = subject.source or data
    selection, model, method = subject.selection, subject.selection.model, subject.selection.method
    metadata = model.backbone.metadata if model else {}
    is_checkpoint_copy = bool(metadata.get("pretrained")) and not metadata.keys() & {"hub", "data"}
    pool_classes = set(metadata.get("classes", ())) - set(training_data.benchmark.list_class_names("train"))
    has_helper_classes = model and model.method and model.method.metadata["helper_classes"]
    has_text_input = any(INPUTS.load(name).uses_text_model for name in method.input_names)
    uses_pool = method.reads_pool or has_helper_classes or (pool_classes and selection.is_verified)
    # A benchmark's similarity selects the pool classes of training, and those of its episodes.
    rankings = [training_data.neighbours] if uses_pool else []
    rankings += [data.neighbours] if method.reads_pool else []
    has_text_ranking = any(SIMILARITIES.load(ranking.metadata["similarity"]).uses_text_model for ranking in rankings)
    conditions: dict[OutsideKnowledge, object] = {
        "auxiliary-images": uses_pool,
        "text-model": "text_encoder" in metadata or has_text_input or selection.reads_text or has_text_ranking,
        "pretrained-image-model": metadata.get("pretrained") and not is_checkpoint_copy,
        "unknown": is_checkpoint_copy or not selection.is_verified,
    }
    return [mark for mark, condition in conditions.items() if condition]


def _audit_source(data: BenchmarkData, config: EvalConfig, subject: Subject) -> dict[str, Any] | None:
    selection, model = subject.selection, subject.selection.model
    if not (subject.source and model):
        return None
    trained_classes = None
    if selection.is_verified:
        trained_classes = list_trained_classes(
            subject.source,
            selection.train_config,
            model.backbone.metadata,
            has_method_weights=model.method is not None,
            method_reads_pool=selection.method.reads_pool,
            has_helper_classes=bool(model.method and model.method.metadata["helper_classes"]),
        )
    return audit_cross_domain(subject.source, trained_classes, data, config.split, selection.level)
