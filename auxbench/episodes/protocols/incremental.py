"""`--setting incremental`."""

from auxbench.episodes.protocols import Protocol


class Incremental(Protocol):
    """The base classes compete with the ways, and there are no unlabelled images (Ren et al. 2019)."""

    scores_base_classes = True


PROTOCOL = Incremental
