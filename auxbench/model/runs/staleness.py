"""Checks whether checkpoints were trained on the benchmark's current data, from their own metadata."""

from collections.abc import Iterator

from auxbench.errors import AuxbenchError
from auxbench.model.method_spec import MethodSpec
from auxbench.model.runs.history import RunRecord
from auxbench.model.runs.store import RunStore
from auxbench.model.runs.training_data import has_current_training_data
from auxbench.runtime.registry import METHODS
from auxbench.shards.benchmark_data import BenchmarkData


def is_run_current(data: BenchmarkData, runs: RunStore, record: RunRecord, method: MethodSpec | None) -> bool:
    """Returns whether the checkpoints of `record` exist in `runs`, and match `data` and the code of `method`.

    Without `method`, only the backbone is compared.
    """
    model = runs.get_model(record.backbone_checkpoint, record.method_checkpoint)
    if not model.is_complete():
        return False
    if not has_current_training_data(model.backbone.metadata, data, record.config):
        return False
    if not (model.method and method):
        return True
    metadata = model.method.metadata
    return (
        metadata.get("embedding_sha256") in (None, model.backbone.checksum)
        and metadata.get("code") in (None, method.external_code_checksum)
        and has_current_training_data(metadata, data, record.config, method)
    )


def check_latest_runs(data: BenchmarkData, runs: RunStore) -> Iterator[tuple[RunRecord, bool]]:
    """Yields each record of `runs` that `eval` would select, and whether it matches `data`. Loads no external code."""
    for record in runs.read_history().list_latest_records():
        name = record.config.method_name
        method = None if METHODS.is_external(name) else MethodSpec.resolve(name)
        try:
            yield record, is_run_current(data, runs, record, method)
        except AuxbenchError:  # the shards lack a class that it was trained on
            yield record, False
