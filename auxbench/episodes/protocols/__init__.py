"""Evaluation protocols, the values of `--setting`. Each file exports one subclass of `Protocol` as `PROTOCOL`."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.base_split import split_base_images
from auxbench.episodes.class_sets import build_held_out_class_set
from auxbench.episodes.protocol_sampler import ProtocolSampler, SamplingConfig, compute_sibling_mask
from auxbench.episodes.sampler import EpisodeClassSet, Episodes, EpisodeShape
from auxbench.episodes.sessions import Sessions
from auxbench.episodes.variable_sampler import VariableSampler
from auxbench.errors import UsageError
from auxbench.runtime.registry import PROTOCOLS
from auxbench.shards.benchmark_data import BenchmarkData

EPISODIC_OPTIONS = frozenset({"imbalance", "hard", "ways", "queries", "split"})


@dataclass(frozen=True)
class EpisodeSample:
    """Sampled episodes, the classes that their indices refer to, and their division into sessions, if any."""

    class_set: EpisodeClassSet
    episodes: Episodes
    sessions: Sessions | None = None


class Protocol:
    """Decides which images a method sees in an episode, and which classes compete. The defaults are inductive.

    Attributes:
        name: The value of `--setting`.
        method_setting: The entry of `Method.settings` that a method needs for it. None stands for `name`.
        accepted_options: The fields of `EvalConfig` that apply to it, among those that only some protocols accept.
        is_transductive: Whether the queries are also the unlabelled set.
        scores_base_classes: Whether the training classes compete with the ways and contribute queries.
    """

    method_setting: ClassVar[str | None] = None
    accepted_options: ClassVar[frozenset[str]] = EPISODIC_OPTIONS
    is_transductive: ClassVar[bool] = False
    scores_base_classes: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name

    def check_options(self, config: EvalConfig) -> None:
        """Raises `UsageError` if `config` sets an option that only other protocols accept."""
        protocols = list(map(load_protocol, PROTOCOLS.list_names()))
        for option in sorted({option for other in protocols for option in other.accepted_options}):
            if option not in self.accepted_options and getattr(config, option) != getattr(EvalConfig, option):
                accepting = " or ".join(other.name for other in protocols if option in other.accepted_options)
                raise UsageError(f"--{option.replace('_', '-')} requires --setting {accepting}, not {self.name}.")

    def check_dataset(self, dataset: str) -> None:
        """Raises `UsageError` if the protocol is not defined on `dataset`."""

    def get_parameters(self, config: EvalConfig, shots: int) -> dict[str, Any]:
        """Returns the sampling options of `config` for `shots`, with defaults filled in, as results record them."""
        return {
            "unlabelled": 0,
            "base_ratio": None,
            "distractors": config.distractors,
            "imbalance": config.imbalance,
            "hard": config.hard,
        }

    def build_sampling_config(self, config: EvalConfig, shape: EpisodeShape) -> SamplingConfig:
        """Returns what `config` adds to an inductive episode of `shape`, apart from the choice of classes."""
        return SamplingConfig(
            transductive=self.is_transductive,
            unlabelled=shape.ways * self.get_parameters(config, shape.shots)["unlabelled"],
            distractors=config.distractors,
            imbalance=config.imbalance,
            base_queries=shape.ways * shape.queries if self.scores_base_classes else 0,
        )

    def sample_episodes(
        self, data: BenchmarkData, config: EvalConfig, level: int, shape: EpisodeShape
    ) -> EpisodeSample:
        """Samples the evaluation episodes of `shape` that `config` requests from `data`, with the pool of `level`."""
        class_set = build_held_out_class_set(data, config.split, level)
        if config.has_variable_episodes:
            variable_sampler = VariableSampler(class_set, shape, config.seed, self.is_transductive)
            return EpisodeSample(class_set, variable_sampler.sample_episodes(0, config.episodes))
        sampling = self.build_sampling_config(config, shape)
        if config.hard:
            targets = [target for target in data.benchmark.classes if target.split == config.split]
            sampling = replace(sampling, sibling_mask=compute_sibling_mask(targets, shape.ways))
        if self.scores_base_classes:
            base_split = split_base_images(data.shards)
            sampling = replace(sampling, base=base_split.test if config.split == "test" else base_split.val)
        sampler = ProtocolSampler(class_set, shape, config.seed, sampling)
        return EpisodeSample(class_set, sampler.sample_episodes(0, config.episodes))


def load_protocol(name: str) -> Protocol:
    """Returns the protocol that `--setting` calls `name`."""
    protocol: Protocol = PROTOCOLS.load(name)(name)
    return protocol


def get_default_unlabelled_count(shots: int) -> int:
    """Returns the default number of unlabelled images per way for `shots` (Zhao et al. 2021)."""
    return 30 if shots == 1 else 50
