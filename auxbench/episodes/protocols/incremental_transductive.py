"""`--setting incremental-transductive`."""

from auxbench.episodes.protocols.incremental import Incremental


class IncrementalTransductive(Incremental):
    """The base classes compete with the ways, and the queries are the unlabelled set (Zhao et al. 2021)."""

    is_transductive = True


PROTOCOL = IncrementalTransductive
