"""Runs the comparisons in each CASE, by default all, and prints one table.

python -m benchmarks WORKSPACE [CASE ...]
"""

import importlib
import sys
import tempfile
from pathlib import Path

from auxbench.report.tables import format_table

CASES = ("taxonomy", "sharding", "training", "scoring", "episodes")  # each module exports `run_comparisons`


def main(workspace, *cases):
    rows = []
    for case in cases or CASES:
        module = importlib.import_module(f"benchmarks.{case}")
        with tempfile.TemporaryDirectory() as temporary_directory:
            for row in module.run_comparisons(Path(workspace).resolve(), Path(temporary_directory)):
                print(*row.values(), sep=" | ", file=sys.stderr)
                rows.append(row)
    print(format_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
