"""Merges recipe tables: a preset's own sections, then `--recipe`, then the flags."""

from auxbench.errors import UsageError
from auxbench.model.training.fields import Table

LENGTH_KEYS = ("steps", "epochs", "steps_at_32px")
# In a schedule, setting one alternative of a group discards the inherited values of the others.
_ALTERNATIVES = (
    tuple({key} for key in LENGTH_KEYS),
    ({"shape"}, {"milestones"}, {"decay_count", "decay_factor"}),
)
_RATE_KEYS = ("learning_rate", "muon_learning_rate", "head_learning_rate")
_DEFAULT_RATES = {"sgd": 0.05, "muon": 0.15, "adam": 1e-3, "adamw": 1e-3}
MUON_RATE_RATIO = 0.4  # of the rate of the convolution filters to `learning_rate`, as in the `quick` preset


def merge_tables(base: Table, overrides: Table) -> Table:
    """Returns `base` with `overrides` merged into it, recursively."""
    for alternatives in _ALTERNATIVES:
        selected = [keys for keys in alternatives if keys & overrides.keys()]
        discarded = {key for keys in alternatives if selected and keys not in selected for key in keys}
        base = {key: value for key, value in base.items() if key not in discarded}
    return base | {
        key: merge_tables(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in overrides.items()
    }


def override_schedule(schedule: Table, overrides: Table, prefix: str) -> Table:
    """Applies a user's `overrides` to a preset's `schedule`, whose dotted key is `prefix`.

    A new `learning_rate` scales the schedule's other rates in proportion. A new `optimizer` brings its own default
    rate, since a rate for SGD makes Adam diverge.
    """
    for alternatives in _ALTERNATIVES:
        if len(conflicts := [min(found) for keys in alternatives if (found := keys & overrides.keys())]) > 1:
            raise UsageError(f"The recipe sets both {prefix}.{conflicts[0]} and {prefix}.{conflicts[1]}. Remove one.")
    current = "muon" if schedule.get("muon_learning_rate") else schedule.get("optimizer", "sgd")
    if (optimizer := overrides.get("optimizer", current)) == current:
        overrides = {key: value for key, value in overrides.items() if key != "optimizer"}
    elif str(optimizer) in _DEFAULT_RATES:
        schedule = _scale_rates(schedule, _DEFAULT_RATES[str(optimizer)])
        schedule["muon_learning_rate"] = 0.0
    if isinstance(learning_rate := overrides.get("learning_rate"), int | float) and learning_rate > 0:
        schedule = _scale_rates(schedule, learning_rate)
    return merge_tables(schedule, overrides)


def expand_muon(schedule: Table) -> Table:
    """Rewrites `optimizer = "muon"` in `schedule` as SGD with a `muon_learning_rate`."""
    if schedule.get("optimizer") != "muon":
        return schedule
    learning_rate = schedule.get("learning_rate")
    default_rate = _round_rate(MUON_RATE_RATIO * learning_rate) if isinstance(learning_rate, int | float) else 0.0
    return schedule | {"optimizer": "sgd", "muon_learning_rate": schedule.get("muon_learning_rate") or default_rate}


def _scale_rates(schedule: Table, learning_rate: float) -> Table:
    factor = learning_rate / schedule["learning_rate"]
    return schedule | {key: _round_rate(schedule[key] * factor) for key in _RATE_KEYS if key in schedule}


def _round_rate(rate: float) -> float:
    return float(f"{rate:.12g}")
