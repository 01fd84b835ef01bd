"""The WordNet 3.0 noun graph, read from the packaged table. A synset is identified by its wnid, such as `n02084071`."""

from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

NOUN_TABLE_PATH = Path(__file__).parent / "data" / "nouns.parquet"
GLOSS_TABLE_PATH = NOUN_TABLE_PATH.with_name("glosses.parquet")  # the same rows as the noun table
IRREGULAR_PLURALS_PATH = NOUN_TABLE_PATH.with_name("irregular-plurals.txt")
PHYSICAL_ENTITY = "n00001930"


def _format_wnid(offset: int) -> str:
    return f"n{offset:08d}"


def _normalize_lemmas(lemmas: str) -> list[str]:
    return lemmas.lower().replace("-", "_").split()


class WordNet:
    """The noun synsets of WordNet 3.0, with their lemmas and hypernyms. `load_wordnet` returns a shared instance."""

    def __init__(self) -> None:
        table = pq.ParquetFile(NOUN_TABLE_PATH).read()
        self._wnids = [_format_wnid(offset) for offset in table["offset"].to_pylist()]
        self._row_indices = {wnid: index for index, wnid in enumerate(self._wnids)}
        self._lemmas: list[str] = table["lemmas"].to_pylist()
        self._parents = table["parents"].combine_chunks()
        self._sense_numbers = table["senses"].combine_chunks()
        self._ancestor_distances: dict[str, dict[str, int]] = {}

    def __contains__(self, wnid: str) -> bool:
        return wnid in self._row_indices

    def list_lemmas(self, wnid: str) -> list[str]:
        """Returns the lemmas of the synset `wnid`, as WordNet spells them."""
        return self._lemmas[self._row_indices[wnid]].split(" ")

    def get_name(self, wnid: str) -> str:
        """Returns the first lemma of the synset `wnid`, with spaces between words."""
        return self.list_lemmas(wnid)[0].replace("_", " ")

    def get_gloss(self, wnid: str) -> str:
        """Returns the definition of the synset `wnid`. Some are offensive, so do not display it."""
        return str(self._glosses[self._row_indices[wnid]].as_py())

    def list_parents(self, wnid: str) -> list[str]:
        """Returns the hypernyms of `wnid`, including instance hypernyms."""
        return [_format_wnid(offset) for offset in self._parents[self._row_indices[wnid]].as_py()]

    def get_ancestor_distances(self, wnid: str) -> dict[str, int]:
        """Returns the shortest path length from `wnid` to each ancestor, including `wnid` itself at distance 0."""
        if wnid not in self._ancestor_distances:
            distances = {wnid: 0}
            for parent in self.list_parents(wnid):
                for ancestor, parent_distance in self.get_ancestor_distances(parent).items():
                    distance = parent_distance + 1
                    distances[ancestor] = min(distance, distances.get(ancestor, distance))
            self._ancestor_distances[wnid] = distances
        return self._ancestor_distances[wnid]

    def list_senses(self, lemma: str) -> list[str]:
        """Returns the wnids of `lemma` (lower case, with `_` for a space or a hyphen), most frequent sense first."""

        def get_sense_number(wnid: str) -> int:
            row_index = self._row_indices[wnid]
            lemma_index = _normalize_lemmas(self._lemmas[row_index]).index(lemma)
            return int(self._sense_numbers[row_index][lemma_index].as_py())

        return sorted(self._senses_by_lemma.get(lemma, ()), key=get_sense_number)

    def list_vocabulary(self) -> Iterable[str]:
        """Returns all lemmas, in the form that `list_senses` accepts."""
        return self._senses_by_lemma.keys()

    @cached_property
    def irregular_plurals(self) -> dict[str, list[str]]:
        """The singular forms of each irregular plural."""
        lines = map(_normalize_lemmas, IRREGULAR_PLURALS_PATH.read_text("utf-8").splitlines())
        return {plural: singulars for plural, *singulars in lines}

    def filter_physical_senses(self, wnids: tuple[str, ...]) -> tuple[str, ...]:
        """Returns those `wnids` that are physical entities, which an image can show, or all of them if none is."""
        return tuple(wnid for wnid in wnids if PHYSICAL_ENTITY in self.get_ancestor_distances(wnid)) or wnids

    @cached_property
    def _glosses(self) -> pa.ChunkedArray:
        return pq.ParquetFile(GLOSS_TABLE_PATH).read()["gloss"]

    @cached_property
    def _senses_by_lemma(self) -> dict[str, list[str]]:
        senses: dict[str, list[str]] = {}
        for wnid, lemmas in zip(self._wnids, self._lemmas, strict=True):
            for lemma in dict.fromkeys(_normalize_lemmas(lemmas)):
                senses.setdefault(lemma, []).append(wnid)
        return senses


@cache
def load_wordnet() -> WordNet:
    """Returns the shared `WordNet` instance, and loads it on the first call."""
    return WordNet()
