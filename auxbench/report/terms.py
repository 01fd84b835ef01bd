"""Short phrases that describe a result: its training, its options and its outside knowledge."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from auxbench.config.common import is_pretrained
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import METHOD_OVERRIDES, TrainConfig
from auxbench.report.names import KNOWLEDGE_NAMES
from auxbench.report.tables import JsonObject
lazy from auxbench.model.evaluation.records import ResultRecord

NO_LEVEL = "-"
METHOD_ONLY_FLAGS = ("no_helper", "no_fake_unlabelled", "method_steps", "pseudo_shots", "text_model", *METHOD_OVERRIDES)
POOL_FLAGS = ("no_aux", "no_helper", "pseudo_classes", "pseudo_shots")

_PRETRAINED_WARNING = "Pretrained backbone: it may have seen the test classes, so these results are not leak-free."
_UNKNOWN_WARNING = "Unknown training data: it may include the test classes, so these results are not leak-free."
# These come first in a training config, or have their own column.
_SEPARATELY_LISTED_FLAGS = ("preset", "backbone", "level", "shots")


def has_only_predictions(record: ResultRecord) -> bool:
    """Returns whether `record` scores labels from a file, so that it has no backbone."""
    return record.external is not None and record.external.kind == "predictions"


def has_variable_episodes(record: ResultRecord) -> bool:
    """Returns whether `ways` and `shots` of `record` are means over episodes of different sizes."""
    return record.sampling != EvalConfig.sampling


def has_other_shot_weights(record: ResultRecord) -> bool:
    """Returns whether the method's weights were trained for another shot count, which can lower the accuracy."""
    return record.weights_shot_count not in (None, record.shots)


def can_share_row(first: ResultRecord, second: ResultRecord) -> bool:
    """Returns whether two results of one configuration and training seed, at two shot counts, are of one model.

    A method may train its own backbone for each shot count, or for the options that were tuned for it.
    """
    trained_shot_counts = {first.weights_shot_count, second.weights_shot_count} - {None}
    return first.embedding == second.embedding or len(trained_shot_counts) == 2 or _is_retrained(first)


def get_level(record: ResultRecord) -> int | None:
    """Returns the pruning level of `record`, or None if it used no auxiliary images."""
    return record.level if "auxiliary-images" in record.outside_knowledge else None


def format_level(record: ResultRecord) -> int | str:
    """Returns the pruning level of `record` for a table, or `NO_LEVEL` if neither it nor its benchmark has a pool."""
    return record.level if record.has_pool or get_level(record) is not None else NO_LEVEL


def drop_empty_levels(rows: Sequence[JsonObject]) -> list[JsonObject]:
    """Returns `rows` without their `level` column if it is `NO_LEVEL` throughout."""
    is_empty = all(row["level"] == NO_LEVEL for row in rows)
    return [{heading: cell for heading, cell in row.items() if not (is_empty and heading == "level")} for row in rows]


def get_preset(record: ResultRecord) -> str | None:
    """Returns the training preset of `record`, or None if auxbench trained none of its weights."""
    # A user's network that starts from its own weights is `pretrained` too, but the preset then fine-tunes it.
    is_frozen = record.pretrained and bool(record.external or is_pretrained(record.training.backbone))
    is_trained_elsewhere = record.training.preset == "unknown" or (is_frozen and not record.checkpoint)
    return None if is_trained_elsewhere else record.training.preset


def get_backbone_name(record: ResultRecord) -> str | None:
    """Returns the backbone of `record`, or the label of external features. None if it has only predictions."""
    return None if has_only_predictions(record) else record.training.backbone


def get_search_space(record: ResultRecord) -> dict[str, object]:
    """Returns the candidate values of each option of `record` that `tune` selected."""
    options = (record.tuning or {}).get("options")
    return options if isinstance(options, dict) else {}


def format_shots(record: ResultRecord) -> str:
    """Formats the shot count of `record` as a heading."""
    return "variable-shot" if has_variable_episodes(record) else f"{record.shots}-shot"


def format_knowledge(knowledge: Iterable[str]) -> str:
    """Formats `knowledge`, the `outside_knowledge` of a result."""
    return " + ".join(KNOWLEDGE_NAMES[kind] for kind in knowledge) or "none"


def has_mixed_knowledge(records: Iterable[ResultRecord]) -> bool:
    """Returns whether `records` differ in their outside knowledge, so that each needs its own mark."""
    return len({tuple(record.outside_knowledge) for record in records}) > 1


def list_knowledge_notes(records: Sequence[ResultRecord]) -> list[str]:
    """Returns a sentence on the outside knowledge that `records` share, or none if it differs."""
    return (
        []
        if has_mixed_knowledge(records)
        else [f"Outside knowledge: {format_knowledge(records[0].outside_knowledge)}."]
    )


def list_leak_warnings(records: Iterable[ResultRecord]) -> list[str]:
    """Returns the distinct warnings about the training data of `records`, and the outcomes of cross-domain checks."""
    warnings = []
    for record in records:
        if record.pretrained:
            warnings.append(_UNKNOWN_WARNING if "unknown" in record.outside_knowledge else _PRETRAINED_WARNING)
        if record.cross_domain:
            warnings.append(record.cross_domain.summary)
    return list(dict.fromkeys(warnings))


def format_leak_status(record: ResultRecord) -> str:
    """Says in a few words whether `record` is leak-free, and otherwise why not."""
    if record.is_leak_free:
        return "leak-free"
    if record.cross_domain and not record.pretrained:
        return f"{record.cross_domain.status}: not leak-free"
    return f"{'unknown training data' if 'unknown' in record.outside_knowledge else 'pretrained'}: not leak-free"


def list_flag_terms(record: ResultRecord, excluded_flags: Sequence[str] = ()) -> list[str]:
    """Returns the non-default training flags of `record`, except the preset, the backbone and `excluded_flags`."""
    terms = []
    if (record.trained_on or record.external) and get_level(record) not in (None, record.training.level):
        terms.append(f"trained at level {record.training.level}")
    for flag, value in record.training.to_json().items():
        if flag in (*_SEPARATELY_LISTED_FLAGS, *excluded_flags) or value in (getattr(TrainConfig, flag, None), []):
            continue
        label = flag.replace("_", " ")
        if flag == "recipe":
            terms += re.split(r", (?=[\w.]+=)", str(value))
        elif isinstance(value, list):
            # Under `tune --retrain`, each seed is trained with its own selected values.
            tuned_names = set(map(_normalize_name, get_search_space(record)))
            items = (item for item in map(str, value) if _normalize_name(item.partition("=")[0]) not in tuned_names)
            terms += [f"training {label} {item}" for item in items]
        else:
            terms.append(label if value is True else f"{'training ways' if flag == 'ways' else label} {value}")
    return terms


def list_training_terms(record: ResultRecord, excluded_flags: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the preset, the backbone and the non-default training flags of `record`, except `excluded_flags`."""
    terms = [get_preset(record), get_backbone_name(record), _format_external_kind(record)]
    return (*filter(None, terms), *list_flag_terms(record, excluded_flags))


def list_origin_terms(record: ResultRecord) -> list[str]:
    """Returns the benchmark that the weights of `record` were trained on, if it is not its own."""
    return [f"trained on {record.trained_on}"] if record.trained_on else []


def find_varied_options(records: Iterable[ResultRecord]) -> set[tuple[str, str]]:
    """Returns (method, option name) for each option that has several values in `records`, or is tuned in only some."""
    distinct_options = {
        (record.method, name, None if name in get_search_space(record) else value)
        for record in records
        for name, value in record.options.items()
    }
    value_counts = Counter((method, name) for method, name, _ in distinct_options)
    return {option for option, value_count in value_counts.items() if value_count > 1}


def list_option_terms(record: ResultRecord, varied_options: set[tuple[str, str]]) -> list[str]:
    """Returns the values of those options of `record` that are in `varied_options`, and the names of the tuned ones."""
    search_space = get_search_space(record)
    terms = [
        f"{name} {value:.12g}"
        for name, value in record.options.items()
        if (record.method, name) in varied_options and name not in search_space
    ]
    return terms if record.tuning is None else [*terms, f"tuned {' and '.join(search_space)}".strip()]


def list_detail_terms(record: ResultRecord) -> tuple[str, ...]:
    """Returns the other parameters of `record`, which a table needs only to tell two rows apart."""
    terms = [f"{name} in {values}" for name, values in get_search_space(record).items()]
    if episode_count := (record.tuning or {}).get("episodes"):
        terms.append(f"{episode_count} validation episodes")
    if _is_retrained(record):
        terms.append("retrained")
    if record.text_model:
        terms.append(f"text model {record.text_model.name}")
    if kind := _format_external_kind(record):
        terms.append(kind)
    if record.external and record.external.kind == "checkpoint" and not get_preset(record):
        terms.append(f"{record.training.preset} preset")
    return (*terms, *list_version_terms(record))


def list_version_terms(record: ResultRecord) -> list[str]:
    """Returns the checksums of the user's method, backbone and objective files that `record` used."""
    fingerprints = record.fingerprints.to_json()
    checksums = {
        "version": None if has_only_predictions(record) else record.method_version,
        "backbone version": fingerprints.get("backbone_code"),
        "objective version": fingerprints.get("objective_code"),
    }
    return [f"{label} {str(checksum)[:6]}" for label, checksum in checksums.items() if checksum]


def format_checkpoints(record: ResultRecord) -> str:
    """Describes the weights of `record`: their preset or origin, their ID, and the main training flags."""
    training = record.training
    origin = get_backbone_name(record) if record.pretrained or record.external else training.preset
    kind = record.external.kind if record.external else "embedding"
    terms = [*([origin] if origin else []), f"{kind} {record.backbone_id[:6]}", *list_origin_terms(record)]
    if training.seed:
        terms.append(f"seed {training.seed}")
    if record.is_trained_without_aux and record.has_pool and not record.external:
        terms.append("no aux")
    if record.weights_shot_count:
        terms.append(f"{record.weights_shot_count}-shot")
        if training.no_helper:
            terms.append("no helpers")
        if training.no_fake_unlabelled:
            terms.append("no fake unlabelled")
    if record.tuning is not None:
        values = [f"{name} {value:.12g}" for name, value in record.options.items() if name in get_search_space(record)]
        terms.append(f"tuned {' and '.join(values)}".strip())
    return ", ".join(terms)


def _is_retrained(record: ResultRecord) -> bool:
    return bool(record.tuning and record.tuning.get("retrained"))


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _format_external_kind(record: ResultRecord) -> str | None:
    return f"external {record.external.kind}" if record.external else None
