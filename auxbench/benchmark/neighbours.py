"""Reads a benchmark's saved rankings of the pool."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from pandas import DataFrame

from auxbench.benchmark.manifests import Benchmark, read_table
from auxbench.config.common import LEVELS
from auxbench.errors import AuxbenchError, make_unknown_name_error
from auxbench.sources.class_source import normalize_class_name
from auxbench.storage.files import read_json
from auxbench.taxonomy.wordnet import load_wordnet


class Neighbours:
    """The nearest pool classes of each target class and helper class of `benchmark`, at every level.

    Attributes:
        metadata: The contents of `neighbours.json`.
        fingerprint: The hash of the benchmark, the ranking options and the word vectors.
        ways: The maximum number of classes per episode that the rankings support.

    Raises:
        AuxbenchError: The rankings are missing, corrupt, or from a different build of the benchmark.
    """

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        self.metadata = read_ranking_metadata(benchmark)
        if self.metadata.get("benchmark") != benchmark.fingerprint:
            raise AuxbenchError(
                f"The pool of {benchmark.name} has not been ranked since its levels were built. "
                f"Run `{benchmark.format_command('shard')}`."
            )
        self.fingerprint: str = self.metadata["fingerprint"]
        self.ways: int = self.metadata["ways"]
        self._tables = {
            stem: read_table(
                benchmark.directory / f"{stem}.parquet", self.fingerprint, benchmark.format_command("neighbours")
            )
            for stem in ("neighbours", "helpers", "kin")
        }

    @cached_property
    def _target_neighbours(self) -> DataFrame:
        return self._to_dataframe("neighbours")

    def list_nearest(self, level: int, names: list[str]) -> dict[str, list[str]]:
        """Returns, for each target class in `names`, the wnids of its candidates at `level`, nearest first."""
        wnids_by_name = _group_wnids_by_name(self._target_neighbours, level)
        return {name: wnids_by_name.get(name, []) for name in names}

    def get_pool_similarities(self, level: int, names: list[str], wnids: list[str]) -> NDArray[np.float64]:
        """Returns the similarity of the target classes `names` to the pool classes `wnids`.

        The array has shape [target class, pool class], and is 0 where the pool class is not a candidate at `level`.
        """
        rows = self._target_neighbours[self._target_neighbours["level"] == level]
        matrix = rows[rows["name"].isin(names)].pivot(index="name", columns="wnid", values="similarity")
        return matrix.reindex(index=names, columns=wnids).fillna(0).to_numpy(np.float64)

    def get_train_class_similarities(self, level: int, split: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Returns the similarity of the classes of `split` to the training classes, and the excluded mask at `level`.

        Both have shape [class of the split, training class]. The mask is True where an episode that contains the class
        cannot use the training class.
        """
        rows_by_name = self._to_dataframe("kin").set_index("name")
        train_class_count = len(self.benchmark.list_class_names("train"))

        def build_matrix(column: str, row_split: str) -> NDArray[np.float64]:
            names = self.benchmark.list_class_names(row_split)
            values = np.array(rows_by_name.loc[names, column].tolist(), dtype=np.float64)
            return values.reshape(len(names), train_class_count)

        excluded_mask = build_matrix("pruned_from", split) <= level
        if split == "val":  # validation selects the model, so it must not use anything that a test class prunes
            excluded_mask |= (build_matrix("pruned_from", "test") <= level).any(axis=0)
        return build_matrix("similarity", split), excluded_mask

    def list_helper_classes(self, level: int) -> dict[str, list[str]]:
        """Returns, for each helper class at `level`, the wnids of its nearest pool classes, nearest first."""
        return _group_wnids_by_name(self._to_dataframe("helpers"), level)

    def list_candidate_classes(self) -> set[str]:
        """Returns the wnids of all pool classes that an episode can use at any level, including helper classes."""
        columns = (("neighbours", "wnid"), ("helpers", "wnid"), ("helpers", "name"))
        return {wnid for stem, column in columns for wnid in self._tables[stem][column].to_pylist()}

    def build_summary(self) -> dict[str, Any]:
        """Returns `metadata` with the counts of pool classes, candidate classes, and helper classes per level."""
        return self.metadata | {
            "pool_classes": len(self.benchmark.pool),
            "within_reach": len(self.list_candidate_classes()),
            "helpers": [len(self.list_helper_classes(level)) for level in LEVELS],
        }

    def list_class_neighbours(self, label: str) -> list[dict[Any, Any]]:
        """Returns the neighbour records of a target class at all levels, with a `title` for each pool class.

        Raises:
            UsageError: `label` is not the name, wnid or a lemma of a target class.
        """
        classes = self.benchmark.classes
        names_by_label = {
            normalize_class_name(lemma): target.name
            for target in classes
            if target.is_synset
            for lemma in load_wordnet().list_lemmas(target.name)
        }
        names_by_label |= {normalize_class_name(target.name): target.name for target in classes}
        if (name := names_by_label.get(normalize_class_name(label))) is None:
            raise make_unknown_name_error(f"class of {self.benchmark.name}", label, names_by_label)
        rows = self._target_neighbours[self._target_neighbours["name"] == name]
        return rows.assign(title=[load_wordnet().get_name(wnid) for wnid in rows["wnid"]]).to_dict("records")

    def _to_dataframe(self, stem: str) -> DataFrame:
        dataframe: DataFrame = self._tables[stem].to_pandas()
        return dataframe


def _group_wnids_by_name(dataframe: DataFrame, level: int) -> dict[str, list[str]]:
    rows = dataframe[dataframe["level"] == level]
    return {str(name): wnids.tolist() for name, wnids in rows.groupby("name")["wnid"]}


def read_ranking_metadata(benchmark: Benchmark) -> dict[str, Any]:
    """Returns the contents of the `neighbours.json` of `benchmark`, or an empty dict if it does not exist."""
    path = benchmark.directory / "neighbours.json"
    return read_json(path) if path.exists() else {}
