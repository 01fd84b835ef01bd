"""Warns about a test split that is too small for the episodes that `eval` samples by default."""

from collections.abc import Mapping

from auxbench.config.evaluation import EvalConfig
from auxbench.errors import format_truncated_list
from auxbench.runtime.progress import log


def warn_small_test_split(class_count: int, image_counts: Mapping[str, int]) -> None:
    """Logs what a default `eval` would reject, and the flags with which it can run.

    Args:
        class_count: The number of test classes.
        image_counts: The number of images of each test class for which it is known.
    """
    if class_count < EvalConfig.ways:
        hint = f", or pass `eval --ways {class_count}`" if class_count > 1 else ": no episode can have fewer than 2"
        log.warning(
            f"The test split has {class_count} of the {EvalConfig.ways} classes that a default episode needs. "
            f"Add test classes{hint}."
        )
    shots = max(EvalConfig.shots)
    required_count = shots + EvalConfig.queries
    if small_counts := {name: count for name, count in image_counts.items() if count < required_count}:
        min_count = min(small_counts.values())
        if min_count > shots:
            hint = f", or pass `eval --queries {min_count - shots}`"
        elif min_count > 1:
            hint = f", or pass `eval --shots 1 --queries {min_count - 1}`"
        else:
            hint = ": no episode can use fewer than 2 per class"
        descriptions = [f"{name} ({count} of {required_count} images)" for name, count in small_counts.items()]
        log.warning(
            f"These test classes are too small for a default episode of {shots} shots and {EvalConfig.queries} "
            f"queries: {format_truncated_list(descriptions)}. Add images{hint}."
        )
