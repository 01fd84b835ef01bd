"""`--setting semi`."""

from typing import Any, override

from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.protocols import EPISODIC_OPTIONS, Protocol, get_default_unlabelled_count


class SemiSupervised(Protocol):
    """Only the ways compete, and each episode has a separate unlabelled set."""

    accepted_options = EPISODIC_OPTIONS | {"unlabelled", "distractors"}

    @override
    def get_parameters(self, config: EvalConfig, shots: int) -> dict[str, Any]:
        unlabelled_count = config.unlabelled or get_default_unlabelled_count(shots)
        return super().get_parameters(config, shots) | {"unlabelled": unlabelled_count}


PROTOCOL = SemiSupervised
