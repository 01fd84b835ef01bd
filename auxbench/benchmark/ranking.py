"""Ranks the pool for every class at every level, and selects the helper classes."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from auxbench.benchmark.candidates import CandidateFinder
from auxbench.benchmark.manifests import Benchmark, build_table
from auxbench.config.common import DEFAULT_PSEUDO_CLASSES, LEVELS, MAX_NEIGHBOURS
from auxbench.numerics.rng import Integers
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.similarity import Scores, Similarity

NEIGHBOUR_SCHEMA = pa.schema(
    {"name": pa.string(), "level": pa.int64(), "rank": pa.int64(), "wnid": pa.string(), "similarity": pa.float64()}
)
type NeighbourRow = tuple[str, int, int, str, float]


class PoolRanker:
    """Ranks the pool of `benchmark` by `similarity`, for episodes of up to `ways` classes."""

    def __init__(self, benchmark: Benchmark, similarity: Similarity, ways: int) -> None:
        self._benchmark = benchmark
        self._similarity = similarity
        self._ways = ways
        self._scores: dict[str, Scores] = {}
        self._rankings: dict[str, Integers] = {}  # pool indices by class name, nearest first
        self._score_concepts(list(benchmark.classes))

    def build_tables(self) -> tuple[pa.Table, pa.Table]:
        """Returns the neighbour tables of the target classes and of the helper classes, for all levels."""
        target_rows: list[NeighbourRow] = []
        helper_rows: list[NeighbourRow] = []
        for level in LEVELS:
            usable_mask = self._benchmark.compute_trainable_mask(level)
            helper_indices = self._select_helper_classes(level, usable_mask)
            usable_mask[helper_indices] = False
            helper_classes = [Concept.from_synset(self._benchmark.pool[index]) for index in helper_indices]
            self._score_concepts(helper_classes)
            for helper_class in helper_classes:
                helper_rows += self._iterate_rows(helper_class.name, level, usable_mask)
            for name in self._benchmark.list_class_names("train"):
                target_rows += self._iterate_rows(name, level, usable_mask)
            for split in ("val", "test"):
                if not (names := self._benchmark.list_class_names(split)):
                    continue
                excluded_mask = self._benchmark.compute_excluded_mask(level, split)
                candidate_finder = CandidateFinder(excluded_mask, self._ways, MAX_NEIGHBOURS)
                for name, class_excluded_mask in zip(names, excluded_mask, strict=True):
                    target_rows += self._iterate_rows(name, level, ~class_excluded_mask, candidate_finder)
        return build_table(target_rows, NEIGHBOUR_SCHEMA), build_table(helper_rows, NEIGHBOUR_SCHEMA)

    def _score_concepts(self, concepts: list[Concept]) -> None:
        if unscored := [concept for concept in concepts if concept.name not in self._scores]:
            # Rounding makes the order independent of floating-point differences between machines. The pool is sorted,
            # so the stable sort breaks ties by the lower wnid.
            for concept, scores in zip(unscored, self._similarity.score_pool(unscored).round(9), strict=True):
                self._scores[concept.name] = scores
                self._rankings[concept.name] = np.argsort(-scores, kind="stable")

    def _filter_ranking(self, name: str, usable_mask: NDArray[np.bool_]) -> Integers:
        ranking = self._rankings[name]
        usable_ranking: Integers = ranking[usable_mask[ranking]]
        return usable_ranking

    def _iterate_rows(
        self, name: str, level: int, usable_mask: NDArray[np.bool_], candidate_finder: CandidateFinder | None = None
    ) -> Iterator[NeighbourRow]:
        """Yields a row per candidate of the class `name`. Without `candidate_finder`, these are the nearest classes."""
        ranking = self._filter_ranking(name, usable_mask)
        if candidate_finder:
            ranks = candidate_finder.find_candidate_ranks(ranking).tolist()
        else:
            ranks = list(range(min(MAX_NEIGHBOURS, len(ranking))))
        for rank in ranks:
            pool_index = ranking[rank]
            yield name, level, rank + 1, self._benchmark.pool[pool_index], float(self._scores[name][pool_index])

    def _select_helper_classes(self, level: int, trainable_mask: NDArray[np.bool_]) -> Integers:
        """Returns the pool indices of the classes that are least similar to every training class.

        It selects as many as there are training classes, but at most 10% of the classes allowed at `level`, and never
        one of the default pseudo-shot classes of a training class.
        """
        train_names = self._benchmark.list_class_names("train")
        eligible_mask = trainable_mask.copy()
        for name in train_names:
            eligible_mask[self._filter_ranking(name, trainable_mask)[:DEFAULT_PSEUDO_CLASSES]] = False
        train_scores = np.array([self._scores[name] for name in train_names]).reshape(
            len(train_names), len(eligible_mask)
        )
        order = np.argsort(train_scores.max(axis=0, initial=-np.inf), kind="stable")
        helper_count = min(len(train_names), int(self._benchmark.read_allowed_mask(level).sum()) // 10)
        return np.sort(order[eligible_mask[order]][:helper_count])
