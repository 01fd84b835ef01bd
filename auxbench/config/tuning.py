"""The config of `tune`."""

import math
from dataclasses import dataclass, fields
from typing import Annotated, override

from auxbench.config.common import make_method_option, parse_method_option
from auxbench.config.evaluation import EvalConfig
from auxbench.config.options import Option
from auxbench.config.validation import ValidatedConfig
from auxbench.errors import UsageError

MAX_CANDIDATES = 1000


@dataclass(frozen=True, kw_only=True)
class SearchConfig(ValidatedConfig):
    """The options of `tune` that `eval` lacks, which are the keys of a pipeline's `[tune]` table."""

    option: Annotated[
        tuple[str, ...],
        Option("A method hyperparameter and its candidate values, such as c=0.1,1,10.", metavar="NAME=A,B,C"),
    ] = ()
    validation_episodes: Annotated[
        int, Option("Number of validation episodes that score each combination of values.", range=(2, 100_000))
    ] = 600
    retrain: Annotated[
        bool, Option("Train the method again with each combination, for options that affect its training.")
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (candidate_count := math.prod(map(len, self.search_space.values()))) < 2:
            raise UsageError("tune requires an --option with at least two values, such as --option c=0.1,1,10.")
        if candidate_count > MAX_CANDIDATES:
            raise UsageError(
                f"--option gives {candidate_count:,} combinations, and the limit is {MAX_CANDIDATES:,}. "
                "List fewer values."
            )

    @property
    def search_space(self) -> dict[str, list[float]]:
        """The distinct candidate values of each option, in the order that they were listed."""
        values_by_name: dict[str, dict[float, None]] = {}
        for assignment in self.option:
            name, _, values = assignment.partition("=")
            for text in values.strip(" [],").split(","):
                normalized_name, value = parse_method_option(f"{name}={text}")
                values_by_name.setdefault(normalized_name, {})[value] = None
        return {name: list(values) for name, values in values_by_name.items()}


@dataclass(frozen=True, kw_only=True)
class TuneConfig(SearchConfig, EvalConfig):
    """Options of `tune`. Those of `eval` describe the final evaluation."""

    method: Annotated[tuple[str, ...], make_method_option("tune", "none, as it is required")] = ()
    objective: Annotated[
        tuple[str, ...],
        Option("With --retrain, the custom objective that the backbone was trained with.", metavar="FILE.py"),
    ] = ()

    @property
    @override
    def options(self) -> dict[str, float]:
        """No value is fixed before the search."""
        return {}

    def build_eval_config(self) -> EvalConfig:
        """Returns the final evaluation, without `--option`."""
        names = [field.name for field in fields(EvalConfig) if field.name != "option"]
        return EvalConfig(**{name: getattr(self, name) for name in names})
