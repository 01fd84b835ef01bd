"""Names the options that lower the memory use of a training stage."""

from auxbench.model.training.recipes import Recipe

TABLES_WITH_BATCH_SIZE_FLAG = ("backbone", "pretraining", "end_to_end")


def get_batch_size_option(table: str) -> str:
    """Returns the option that sets `batch_size` in the preset's `table`."""
    return "--batch-size" if table in TABLES_WITH_BATCH_SIZE_FLAG else f"--recipe {table}.batch_size"


def format_memory_hint(recipe: Recipe, table: str) -> str:
    """Returns the remedy for running out of memory under `recipe`, which was built from the preset's `table`."""
    options = {
        "batch_size": get_batch_size_option(table),
        "queries": f"--recipe {table}.queries",
        "ways": "--ways",
    }
    values = vars(recipe)
    choices = [f"{option} (now {values[key]:,})" for key, option in options.items() if values.get(key, 0) > 1]
    return f"Lower {' or '.join(choices)}."
