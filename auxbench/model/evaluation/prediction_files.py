"""`eval --predictions` and `--save-predictions`: converts between a table of names and `Predictions`."""

import csv
import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from auxbench.config.evaluation import EvalConfig
from auxbench.config.options import get_option_fields
from auxbench.config.validation import validate_value
from auxbench.episodes.protocols import EpisodeSample
from auxbench.episodes.sampler import NO_INDEX
from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.model.evaluation.metrics import count_ways
from auxbench.model.evaluation.prediction_tables import read_prediction_table, require_columns
from auxbench.model.inference import Predictions
from auxbench.numerics.rng import Integers
from auxbench.shards.read import Shards
from auxbench.sources.class_source import normalize_class_name
from auxbench.storage.files import wrap_read_errors

# The options of `eval` that a file may state, by column name. The first five are always written.
OPTION_COLUMNS = {
    "split": "split",
    "seed": "seed",
    "setting": "setting",
    "ways": "ways",
    "queries_per_class": "queries",
}
OPTIONAL_OPTION_COLUMNS = ("sampling", "imbalance", "hard", "unlabelled", "base_ratio", "distractors")
_GROUP_COLUMNS = ("method", "level", "shots")
_SAVED_COLUMNS = frozenset({"episode", "image_index", "query", "label", "prediction", "method", "level", "setting"})
_FORMAT_HINT = (
    "--predictions expects one row for each query, with the columns episode, query (its file name) or image_index, "
    "and prediction (a class name, or the index of a way)."
)
_EPISODES_HINT = "Predict the episodes of `auxbench episodes`, and give `eval` the same options as that command."


def build_prediction_table(
    shards: Shards, config: EvalConfig, key: dict[str, Any], sample: EpisodeSample, predictions: Predictions
) -> pd.DataFrame:
    """Returns one row for each query of `sample`, with its prediction and the options that identify its episode.

    Args:
        shards: The shards that the episodes index.
        config: The options of the evaluation.
        key: The `method`, `level` and `shots`.
        sample: The episodes.
        predictions: Their predictions.
    """
    queries, episodes = _list_queries(shards, sample), sample.episodes
    ways, labels = episodes.classes.shape[1], predictions.predicted_labels[episodes.labels != NO_INDEX]
    names = np.array([*(shard.name for shard in sample.class_set.classes), *shards.benchmark.list_class_names("train")])
    way_classes = episodes.classes[queries["episode"], labels.clip(max=ways - 1)]
    name_indices = np.where(labels < ways, way_classes, len(sample.class_set.classes) + labels - ways)
    options = key | {column: getattr(config, name) for column, name in OPTION_COLUMNS.items()}
    options |= {
        name: value for name in OPTIONAL_OPTION_COLUMNS if (value := getattr(config, name)) != getattr(EvalConfig, name)
    }
    if config.has_variable_episodes or sample.sessions:
        del options["ways"], options["queries_per_class"]
    if config.has_variable_episodes:
        del options["shots"]
    return queries.assign(prediction=names[name_indices], **options)


def check_output_path(path: Path) -> None:
    """Raises `UsageError` if `path` has content that `--save-predictions` did not write."""
    if not (path.exists() and path.stat().st_size):
        return
    with suppress(AuxbenchError), _wrap_format_errors(path):
        if _SAVED_COLUMNS.issubset(read_prediction_table(path).columns):
            return
    raise UsageError(f"--save-predictions {path} exists, and is not a file of saved predictions. Choose another path.")


def _wrap_format_errors(path: Path) -> AbstractContextManager[None]:
    return wrap_read_errors(path, _FORMAT_HINT, csv.Error, RecursionError, OverflowError)


def _list_queries(shards: Shards, sample: EpisodeSample) -> pd.DataFrame:
    """Returns the `episode`, `image_index`, file name (`query`) and class name (`label`) of every query, in order."""
    is_query = sample.episodes.labels != NO_INDEX
    image_indices = sample.episodes.queries[is_query]
    unique_indices, positions = np.unique(image_indices, return_inverse=True)
    names = pd.DataFrame(shards.read_source_names(unique_indices).values(), columns=["label", "query"])
    queries = pd.DataFrame({"episode": is_query.nonzero()[0], "image_index": image_indices})
    return queries.join(names[["query", "label"]].iloc[positions].reset_index(drop=True))


@dataclass(frozen=True, eq=False)
class PredictionGroup:
    """The `rows` of the file at `path` for one `method`, `level` and count of `shots`.

    None means that the file does not state it. `method` is also None if the file has only one.
    """

    path: Path
    method: str | None
    level: int | None
    shots: int | None
    rows: pd.DataFrame

    def match_episodes(self, shards: Shards, sample: EpisodeSample) -> Predictions:
        """Returns the predictions for the episodes of `sample`, which index `shards`.

        Raises:
            AuxbenchError: The rows are not exactly the queries of those episodes, or predict a class outside one.
        """
        episodes, is_query = sample.episodes, sample.episodes.labels != NO_INDEX
        with wrap_read_errors(self.path, _EPISODES_HINT):
            rows = self._order_rows(_list_queries(shards, sample))
            predicted_labels = np.full(episodes.labels.shape, NO_INDEX)
            predicted_labels[is_query] = _parse_labels(rows, sample)
        is_correct = is_query & (predicted_labels == episodes.labels)
        return Predictions(predicted_labels, is_correct, is_correct, np.ones_like(is_correct))

    def _order_rows(self, queries: pd.DataFrame) -> pd.DataFrame:
        """Returns the row of each of `queries`."""
        expected, actual = _build_keys(queries, self.rows)
        if len(repeated := actual[actual.duplicated()]):
            raise ValueError("episode {} has more than one row for query {}".format(*repeated[0]))
        if len(unexpected := actual[~actual.isin(expected)]):
            episode, query = unexpected[0]
            raise ValueError(f"{len(unexpected):,} rows are not queries, such as {query} in episode {episode}")
        if len(missing := expected[~expected.isin(actual)]):
            episode, query = missing[0]
            raise ValueError(f"{len(missing):,} queries have no row, such as {query} in episode {episode}")
        return self.rows.iloc[actual.get_indexer(expected)]


def compute_predictions_checksum(predictions: Predictions) -> str:
    """Returns the SHA-256 of the predicted labels, which does not depend on the format or order of their file."""
    return hashlib.sha256(predictions.predicted_labels.astype("<i8").tobytes()).hexdigest()


class PredictionFile:
    """The predictions at `path`. Its constructor raises `AuxbenchError` if the file is malformed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with _wrap_format_errors(path):
            table = read_prediction_table(path)
            for alternatives in (["episode"], ["query", "image_index"], ["prediction"]):
                require_columns(table, *alternatives)
            if table.empty:
                raise ValueError("it has no rows")
            integer_columns = table.columns.intersection(["episode", "image_index", "level", "shots"])
            self._table = table.assign(**{name: _parse_integers(table[name]) for name in integer_columns})

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options of `eval` that the file states, including the number of episodes."""
        fields, table = get_option_fields(EvalConfig), self._table
        options = {}
        with _wrap_format_errors(self._path):
            numbers = np.unique(table["episode"])
            if len(gaps := np.flatnonzero(numbers != np.arange(len(numbers)))):
                raise ValueError(
                    f"episode {gaps[0]} has no rows. Episodes are numbered from 0, and none may be omitted"
                )
            if len(numbers) < 2:
                raise ValueError("a confidence interval needs at least 2 episodes, but it has 1")
            for column, name in (OPTION_COLUMNS | {name: name for name in OPTIONAL_OPTION_COLUMNS}).items():
                label = f"In {self._path}, `{column}`"
                cells = table[column].str.lower().unique() if column in table else ()
                if len(values := {validate_value(fields[name], cell, label) for cell in cells if cell}) > 1:
                    raise ValueError(f"`{column}` must be the same in all rows, not {format_truncated_list(values)}")
                if values:
                    options[name] = values.pop()
        return options | {"episodes": len(numbers)}

    def iterate_groups(self, config: EvalConfig) -> Iterator[PredictionGroup]:
        """Yields the groups of rows that the levels and shot counts of `config` select, if it specifies any.

        Raises:
            UsageError: The file has no rows for one of them, or neither states the shot count.
        """
        table = self._table
        for name in ("level", "shots"):
            requested = getattr(config, name)
            is_specified = requested != getattr(EvalConfig, name)
            if name in table and is_specified:
                if missing := set(requested) - set(table[name].unique()):
                    raise UsageError(f"{self._path} has no rows for --{name} {min(missing)}. Omit that option.")
                table = table[table[name].isin(requested)]
            elif name not in table and len(config.shot_counts if name == "shots" else requested) > 1:
                raise UsageError(f"{self._path} has no column `{name}`. Add one, or pass --{name} exactly once.")
        if "method" in table and self._table["method"].nunique() == 1:
            table = table.drop(columns="method")
        columns = [name for name in _GROUP_COLUMNS if name in table]
        for values, rows in table.groupby(columns) if columns else [((), table)]:
            key: dict[str, Any] = dict(zip(columns, values, strict=True))
            numbers = {
                name: validate_value(get_option_fields(EvalConfig)[name], [int(key[name])], name)[0]
                for name in key.keys() - {"method"}
            }
            yield PredictionGroup(self._path, key.get("method"), numbers.get("level"), numbers.get("shots"), rows)


def _is_integer(cells: pd.Series) -> pd.Series:
    """Also accepts `1.0`, which tools write for a column that once had a missing value."""
    return cells.str.fullmatch(r"\d{1,9}(\.0*)?")


def _parse_integers(cells: pd.Series) -> Integers:
    if len(invalid := cells[~_is_integer(cells)]):
        raise ValueError(f"`{cells.name}` must be a whole number, not {invalid.iloc[0][:40]!r}")
    return np.asarray(cells.astype(float), dtype=np.int64)


def _build_keys(queries: pd.DataFrame, rows: pd.DataFrame) -> tuple[pd.MultiIndex, pd.MultiIndex]:
    """Returns the (episode, image) of each of `queries`, and of each of `rows`.

    An image is identified by the shortest path suffix that is unique in every episode, since the user's copy of the
    data set may be in another directory.
    """
    if "query" in rows:
        for depth in range(1, queries["query"].str.count("/").max() + 2):
            expected, actual = (
                pd.MultiIndex.from_arrays([table["episode"], _get_path_suffixes(table["query"], depth)])
                for table in (queries, rows)
            )
            if expected.is_unique:
                return expected, actual
    require_columns(rows, "image_index")
    columns = ["episode", "image_index"]
    return pd.MultiIndex.from_frame(queries[columns]), pd.MultiIndex.from_frame(rows[columns])


def _get_path_suffixes(paths: pd.Series, depth: int) -> pd.Series:
    return paths.map({path: "/".join(path.replace("\\", "/").split("/")[-depth:]) for path in paths.unique()})


def _parse_labels(rows: pd.DataFrame, sample: EpisodeSample) -> Integers:
    """Returns the way that each of `rows` predicts. A number is a way's index, unless a class has a numeric name."""
    cells, class_names = rows["prediction"], pd.Series([shard.name for shard in sample.class_set.classes])
    classes, episode_numbers = sample.episodes.classes, rows["episode"].to_numpy()
    if _is_integer(cells).all() and not _is_integer(class_names).any():
        labels = _parse_integers(cells)
        is_valid = labels < count_ways(classes)[episode_numbers]
        requirement = "the index of a way, counted from 0"
    else:
        class_indices = {normalize_class_name(name): index for index, name in enumerate(class_names)}
        indices = {cell: class_indices.get(normalize_class_name(cell), NO_INDEX) for cell in cells.unique()}
        is_predicted = classes[episode_numbers] == cells.map(indices).to_numpy(np.int64)[:, None]
        labels, is_valid = is_predicted.argmax(axis=1), is_predicted.any(axis=1)
        requirement = "one of its classes"
    if not is_valid.all():
        row = is_valid.argmin()
        raise ValueError(
            f"the prediction {cells.iloc[row][:60]!r} in episode {episode_numbers[row]} is not {requirement}"
        )
    return labels
