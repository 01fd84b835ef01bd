"""`--setting transductive`."""

from auxbench.episodes.protocols.inductive import Inductive


class Transductive(Inductive):
    """Only the ways compete, and the queries are the unlabelled set."""

    is_transductive = True


PROTOCOL = Transductive
