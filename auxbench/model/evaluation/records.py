"""The typed form of a result record, as docs/formats.md describes it. This module does not import torch."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic

from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.protocols import load_protocol
from auxbench.runtime.registry import METHODS

BASE_CLASS_METRICS = ("acc_base_base", "acc_novel_novel", "acc_base_all", "acc_novel_all", "delta")

# Release 0.2.0 did not record `outside_knowledge`. These were its methods that read the pool, or never trained on it.
_LEGACY_POOL_METHODS = ("basic", "inc-prior", "masking", "ms-kmeans", "prior")
_LEGACY_BASE_ONLY_METHODS = ("meta-inc", "s2i")

type ExternalKind = Literal["features", "predictions", "model", "checkpoint"]
type OutsideKnowledge = Literal["auxiliary-images", "text-model", "pretrained-image-model", "unknown"]


class JsonModel(pydantic.BaseModel):
    """An immutable model that converts from and to a JSON object, preserving its keys, their order and their values.

    Unknown keys are kept, and an optional key that was missing stays missing.
    """

    model_config = pydantic.ConfigDict(strict=True, frozen=True, extra="allow", defer_build=True)

    _key_order: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Validates the JSON object `content`.

        Raises:
            ValueError: A key is missing or has the wrong type. The message is one line that names the key.
        """
        try:
            return cls.model_validate(dict(content))
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            key_path = ".".join(map(str, first_error["loc"]))
            reason = "is missing" if first_error["type"] == "missing" else f"is invalid ({first_error['msg']})"
            raise ValueError(f"key {key_path!r} {reason}") from error

    def to_json(self) -> dict[str, Any]:
        """Returns a new JSON object. Keys that `model_copy` added follow the original keys."""
        return self.model_dump(exclude_unset=True)

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _save_key_order(cls, content: Any, validate: pydantic.ModelWrapValidatorHandler[Self]) -> Self:
        model = validate(content)
        if isinstance(content, dict):
            model._key_order = tuple(content)
        return model

    @pydantic.model_serializer(mode="wrap")
    def _restore_key_order(self, serialize: pydantic.SerializerFunctionWrapHandler) -> Any:
        content = serialize(self)
        return {key: content[key] for key in self._key_order if key in content} | content


class Gain(JsonModel):
    """A paired difference in accuracy, in percentage points, and the half-width of its 95% confidence interval."""

    gain: float
    gain_ci95: float


class SessionMetrics(JsonModel):
    """The accuracies after one session, in percent. Session 0 has no novel classes."""

    session: int
    classes: int
    images: int
    accuracy: float
    ci95: float
    base: float
    novel: float | None
    harmonic_mean: float | None


class BenchmarkParameters(JsonModel):
    """The configuration of `build-levels` and `shard`. Only the keys that reports read are declared."""

    dataset: str
    release: str | None
    max_prune: int | float | None
    prune_ancestors: bool
    prune_by: str
    size: int
    per_class: int
    keep_copies: bool
    no_aux: bool = False


class TrainingFlags(JsonModel):
    """The flags of `train`. The last four are present only if the method has a checkpoint."""

    seed: int
    level: int
    backbone: str
    preset: str
    no_aux: bool
    pseudo_classes: int | Literal["all"]
    pseudo_shots: int
    steps: int | None
    shots: int | None = None
    no_helper: bool = False
    no_fake_unlabelled: bool = False
    method_steps: int | None = None


class Fingerprints(JsonModel):
    """Fingerprints of an evaluation's inputs. `relatives` is set only for methods fitted on validation data."""

    benchmark: str
    neighbours: str
    episodes: str
    unlabelled: str
    pseudo_shots: str
    relatives: str | None
    embedding: str
    checkpoint: str | None
    code: str


class SeedStatistics(JsonModel):
    """The means and standard deviations of an experiment's accuracy and gain across training seeds."""

    experiment: str
    seeds: list[int]
    accuracy: float
    accuracy_sd: float
    gain: float
    gain_sd: float


class ExternalWork(JsonModel):
    """Features, predictions, a module or a checkpoint that the user supplied, with the `checksum` of its content.

    `is_verified` is true for a checkpoint whose recorded training data is allowed by the benchmark at the level.
    """

    kind: ExternalKind
    label: str
    file: str | None
    checksum: str
    is_verified: bool = False


class CrossDomain(JsonModel):
    """The check for overlap with `source`, the benchmark that the weights were trained on. Only main keys are typed."""

    source: str
    status: Literal["clear", "overlap", "not checked"]
    summary: str


class TextModel(JsonModel):
    """The model that embedded the class names, and whether its embeddings are comparable with the image features."""

    name: str
    shares_image_space: bool = False


class BenchmarkBuild(JsonModel):
    """What `build-levels` and `shard` need to build the benchmark `name` again, apart from its sources.

    `pool_sources` has the last path component of each source of the pool. `classes` has the rows of a `--classes`
    table, and is empty for a standard data set.
    """

    name: str
    settings: BenchmarkParameters
    similarity: str
    ways: int
    pool_sources: list[str]
    classes: list[dict[str, str]]


def _infer_outside_knowledge(fields: dict[str, Any]) -> list[OutsideKnowledge]:
    """Returns the marks for the validated `fields` of a record that has none. A doubtful case gets the mark."""
    if not fields.keys() >= {"method", "training", "pretrained"}:  # validation reports the missing key
        return []
    method, training, is_pretrained = fields["method"], fields["training"], fields["pretrained"]
    has_trained_on_pool = not (is_pretrained or training.no_aux or method in _LEGACY_BASE_ONLY_METHODS)
    marks: list[OutsideKnowledge] = []
    if has_trained_on_pool or method in _LEGACY_POOL_METHODS or METHODS.is_external(method):
        marks.append("auxiliary-images")
    if is_pretrained:
        marks.append("unknown" if training.backbone.endswith((".safetensors", ".json")) else "pretrained-image-model")
    return marks


class ResultRecord(JsonModel):
    """The result of one method at one pruning level and shot count. The field names are the JSON keys."""

    # Evaluation parameters. `int | float` keeps an integer from being written back as a float.
    dataset: str
    method: str
    setting: str
    split: str
    level: int
    ways: int
    shots: int
    queries: int | None
    episodes: int
    seed: int
    unlabelled: int
    base_ratio: int | float | None
    distractors: int
    imbalance: int | float | None
    hard: bool
    options: dict[str, int | float]
    sampling: str = EvalConfig.sampling

    # Metrics, in percent, except for `empty_pool_share`, which is a fraction.
    accuracy: float
    ci95: float
    gain: float
    gain_ci95: float
    gain_by_part: dict[str, Gain]
    empty_pool_share: float | None
    baseline: Literal["chance"] | None = None  # None stands for the method's baseline on the same features

    # Only for protocols with base classes. `sessions` has neither the intervals nor `gain_by_group`.
    base_classes: int | None = None
    base_split: str | None = None
    acc_base_base: float | None = None
    acc_base_base_ci95: float | None = None
    acc_novel_novel: float | None = None
    acc_novel_novel_ci95: float | None = None
    acc_base_all: float | None = None
    acc_base_all_ci95: float | None = None
    acc_novel_all: float | None = None
    acc_novel_all_ci95: float | None = None
    delta: float | None = None
    delta_ci95: float | None = None
    gain_by_group: dict[str, Gain] = {}

    # Only for the `sessions` protocol.
    lists: dict[str, str] = {}
    sessions: list[SessionMetrics] = []
    mean_accuracy: float | None = None
    drop: float | None = None

    # Provenance.
    device: str
    precision: str
    version: str
    benchmark: BenchmarkParameters
    target_images: int
    replayed: str | None
    similarity: str
    vector_fallbacks: int
    embedding: str
    pretrained: bool
    checkpoint: str | None
    trained_shots: int | None
    helper_classes: int | None
    training: TrainingFlags
    fingerprints: Fingerprints
    outside_knowledge: list[OutsideKnowledge] = pydantic.Field(default_factory=_infer_outside_knowledge)
    text_model: TextModel | None = None
    external: ExternalWork | None = None
    cross_domain: CrossDomain | None = None
    input_size: int | None = None  # the side that images were resized to for the backbone, if they were
    tuning: dict[str, Any] | None = None
    file: str

    # Only in the files in `results/`. `confusions[label][prediction]` is a query count.
    builds: list[BenchmarkBuild] = []  # the evaluated benchmark, then that of `cross_domain`
    episode_accuracies: list[float] | None = None
    image_accuracies: list[float] | None = None
    confusions: dict[str, dict[str, int]] = {}

    # Added by `run`.
    variant: str | None = None
    swept: dict[str, Any] = {}
    across_seeds: SeedStatistics | None = None

    def build_eval_config(self) -> EvalConfig:
        """Returns the options of `eval` that decided the episodes, except the level and the shot count."""
        names = {"setting", "seed", "sampling", *load_protocol(self.setting).accepted_options} - {"replay"}
        if self.sampling != EvalConfig.sampling:  # the record has the mean sizes
            names -= {"ways", "queries"}
        if not self.has_sessions:
            names.add("episodes")
        return EvalConfig(**{name: value for name in names if (value := getattr(self, name)) is not None})

    @property
    def is_leak_free(self) -> bool:
        """Whether the training data is known, and has none of the test classes and images."""
        return not self.pretrained and (self.cross_domain is None or self.cross_domain.status == "clear")

    @property
    def trained_on(self) -> str | None:
        """The benchmark that the weights were trained on, if it is not the one that they were evaluated on."""
        return self.cross_domain.source if self.cross_domain else None

    @property
    def has_pool(self) -> bool:
        """Whether the benchmark was built with an auxiliary pool."""
        return not self.benchmark.no_aux

    @property
    def has_sessions(self) -> bool:
        """Whether this is a result of the multi-session protocol."""
        return bool(self.sessions)

    @property
    def has_base_classes(self) -> bool:
        """Whether the queries include base classes as well as novel classes."""
        return self.base_classes is not None

    @property
    def base_class_metrics(self) -> dict[str, float]:
        """The value of each of `BASE_CLASS_METRICS`. Empty for a protocol without base classes."""
        return {key: value for key in BASE_CLASS_METRICS if (value := getattr(self, key)) is not None}

    @property
    def seeded_lists(self) -> list[str]:
        """The keys of `lists` whose images were sampled with the seed instead of read from the published lists."""
        return [name for name, origin in self.lists.items() if origin != "published"]

    @property
    def is_trained_without_aux(self) -> bool:
        """Whether the backbone was trained with `--no-aux`."""
        return self.training.no_aux

    @property
    def method_version(self) -> str | None:
        """The checksum of a user's method file.

        None for a built-in method: its `fingerprints.code` changes at every release, but its results do not.
        """
        is_label = self.external is not None and self.external.kind == "predictions"
        return self.fingerprints.code if METHODS.is_external(self.method) and not is_label else None

    @property
    def result_id(self) -> str:
        """The fingerprint at the end of the file name, which `compare` accepts."""
        return self.file.removesuffix(".json").rpartition("-")[2]

    @property
    def backbone_id(self) -> str:
        """The fingerprint in the name of the backbone checkpoint."""
        return self.embedding.removeprefix("embedding-")

    @property
    def weights_shot_count(self) -> int | None:
        """The shot count that the method's weights were trained for.

        None if the method has no checkpoint, or was fitted on validation data and has weights for several shot counts.
        """
        return self.trained_shots if self.checkpoint and not self.fingerprints.relatives else None

    @property
    def sample_accuracies(self) -> list[float] | None:
        """The accuracy of each episode, or of each test image under `sessions`. None unless read from a file."""
        return self.episode_accuracies if self.image_accuracies is None else self.image_accuracies
