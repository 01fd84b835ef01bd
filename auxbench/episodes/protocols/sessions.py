"""`--setting sessions`."""

from typing import override

from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.class_sets import build_held_out_class_set
from auxbench.episodes.protocols import EpisodeSample, Protocol
from auxbench.episodes.sampler import EpisodeShape
from auxbench.episodes.sessions import check_has_sessions, sample_sessions
from auxbench.errors import UsageError
from auxbench.shards.benchmark_data import BenchmarkData


class MultiSession(Protocol):
    """Novel classes are added session by session, and every class seen so far is scored (Tao et al. 2020)."""

    accepted_options = frozenset()
    scores_base_classes = True

    @override
    def check_dataset(self, dataset: str) -> None:
        check_has_sessions(dataset)

    @override
    def sample_episodes(
        self, data: BenchmarkData, config: EvalConfig, level: int, shape: EpisodeShape
    ) -> EpisodeSample:
        if not shape.shots:
            raise UsageError(
                "--setting sessions builds each novel class from its support images. Raise --shots above 0."
            )
        class_set = build_held_out_class_set(data, config.split, level)
        sessions = sample_sessions(data.shards, class_set, shape.shots, config.seed)
        return EpisodeSample(class_set, sessions.full_episode, sessions)


PROTOCOL = MultiSession
