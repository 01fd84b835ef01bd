"""`--setting incremental-semi`."""

from dataclasses import replace
from typing import Any, override

from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.protocol_sampler import SamplingConfig
from auxbench.episodes.protocols.semi import SemiSupervised
from auxbench.episodes.sampler import EpisodeShape


class IncrementalSemiSupervised(SemiSupervised):
    """The base classes compete with the ways, and a separate unlabelled set has images of both (Zhao et al. 2021)."""

    accepted_options = SemiSupervised.accepted_options | {"base_ratio"}
    scores_base_classes = True

    @override
    def get_parameters(self, config: EvalConfig, shots: int) -> dict[str, Any]:
        base_ratio = 1.0 if config.base_ratio is None else config.base_ratio
        return super().get_parameters(config, shots) | {"base_ratio": base_ratio}

    @override
    def build_sampling_config(self, config: EvalConfig, shape: EpisodeShape) -> SamplingConfig:
        sampling = super().build_sampling_config(config, shape)
        total_count = 2 * sampling.unlabelled  # the size of the set does not depend on base_ratio
        novel_count = round(total_count / (1 + self.get_parameters(config, shape.shots)["base_ratio"]))
        return replace(sampling, unlabelled=novel_count, base_unlabelled=total_count - novel_count)


PROTOCOL = IncrementalSemiSupervised
