"""`--setting inductive`."""

from auxbench.episodes.protocols import EPISODIC_OPTIONS, Protocol


class Inductive(Protocol):
    """Only the ways compete, and there are no unlabelled images."""

    accepted_options = EPISODIC_OPTIONS | {"sampling", "replay"}


PROTOCOL = Inductive
