"""Classes as sets of WordNet synsets, and an index of a pool by subtree."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from auxbench.taxonomy.wordnet import load_wordnet


@dataclass(frozen=True)
class Concept:
    """A class and its WordNet synsets. The field names are hashed into the benchmark fingerprint.

    Attributes:
        name: The wnid for an ImageNet class, otherwise the normalized class name.
        wnids: The single synset of an ImageNet class, otherwise the senses of the class.
        pinned: Whether the user specified `wnids`. If so they, not `name`, define the meaning of the class.
    """

    name: str
    wnids: tuple[str, ...]
    pinned: bool

    @classmethod
    def from_synset(cls, wnid: str) -> Concept:
        """Returns the concept that consists of the synset `wnid`."""
        return cls(wnid, (wnid,), False)

    @property
    def is_synset(self) -> bool:
        """Whether the class is a single synset that is named by its wnid."""
        return self.wnids == (self.name,)

    @property
    def title(self) -> str:
        """The display name: `beagle (n02088364)` for a synset, otherwise `name`."""
        return f"{load_wordnet().get_name(self.name)} ({self.name})" if self.is_synset else self.name


class Subtrees:
    """Index from each synset to the classes of `pool`, a sequence of wnids, that are in its subtree."""

    def __init__(self, pool: Sequence[str]) -> None:
        self.pool = pool
        self._members: dict[str, list[int]] = defaultdict(list)
        self._distances: dict[str, list[int]] = defaultdict(list)
        for pool_index, wnid in enumerate(pool):
            for ancestor, distance in load_wordnet().get_ancestor_distances(wnid).items():
                self._members[ancestor].append(pool_index)
                self._distances[ancestor].append(distance)

    def list_members(self, wnid: str) -> list[int]:
        """Returns the pool indices of the synset `wnid` and its descendants."""
        return self._members.get(wnid, [])

    def list_member_distances(self, wnid: str) -> list[int]:
        """Returns the distance in edges from `wnid` to each of its members, in the order of `list_members`."""
        return self._distances.get(wnid, [])
