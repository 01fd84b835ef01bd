"""The `neighbours` command: computes a benchmark's rankings of the pool unless they are up to date."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from auxbench.benchmark.manifests import Benchmark, write_table
from auxbench.benchmark.neighbours import Neighbours, read_ranking_metadata
from auxbench.benchmark.ranking import PoolRanker
from auxbench.benchmark.train_class_similarity import build_train_class_table
from auxbench.config.benchmark import NeighboursConfig
from auxbench.config.common import DEFAULT_WAYS
from auxbench.datasets.specs import get_dataset_spec
from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import log
from auxbench.runtime.registry import SIMILARITIES
from auxbench.storage.files import compute_fingerprint, compute_sha256, write_json
from auxbench.workspace import Workspace


def find_neighbours(workspace: Workspace, config: NeighboursConfig) -> Neighbours:
    """Opens the benchmark `config.dataset` in `workspace` and returns its rankings, computing them if necessary."""
    return rank_pool(Benchmark.open(workspace, config.dataset), config)


def rank_pool(benchmark: Benchmark, config: NeighboursConfig) -> Neighbours:
    """Returns the rankings of `benchmark` for `config`. Computes and saves them unless they are up to date."""
    with benchmark.workspace.acquire_lock("manifests", benchmark.name):
        neighbours = find_current_ranking(benchmark, config)
        if neighbours is None:
            options, vectors_path = _resolve_options(benchmark, config)
            neighbours = _write_rankings(benchmark, options, vectors_path)
    benchmark.workspace.save_state(benchmark.name, vectors=config.vectors)
    return neighbours


def find_current_ranking(benchmark: Benchmark, config: NeighboursConfig) -> Neighbours | None:
    """Returns the saved rankings of `benchmark` if they are intact and up to date with `config`, otherwise None."""
    saved_metadata = read_ranking_metadata(benchmark)
    options, vectors_path = _resolve_options(benchmark, config)
    if vectors_path and vectors_path.is_file():
        vectors_changed = compute_sha256(vectors_path) != saved_metadata.get("vectors_sha256")
    else:
        # Deleting the vector file does not invalidate the rankings, unless --vectors explicitly names that file.
        vectors_changed = bool(config.vectors)
    if options.items() <= saved_metadata.items() and not vectors_changed:
        with suppress(AuxbenchError):  # a table is missing or corrupt
            return Neighbours(benchmark)
    return None


def _resolve_options(benchmark: Benchmark, config: NeighboursConfig) -> tuple[dict[str, Any], Path | None]:
    """Returns the ranking options and the vector file. A value that `config` omits defaults to the previous one."""
    saved_metadata = read_ranking_metadata(benchmark)
    default_similarity = "numberbatch" if config.vectors else saved_metadata.get("similarity", "numberbatch")
    similarity = config.similarity or default_similarity
    ways = config.ways or saved_metadata.get("ways", DEFAULT_WAYS)
    if get_dataset_spec(benchmark.dataset).has_sessions:  # the last session contains all novel classes
        ways = len(benchmark.list_class_names("test"))
    saved_paths = benchmark.workspace.get_saved_paths(benchmark.name, "vectors") if similarity == "numberbatch" else []
    vectors_path = config.vectors or next((path for path in saved_paths if isinstance(path, Path)), None)
    return {"benchmark": benchmark.fingerprint, "similarity": similarity, "ways": ways}, vectors_path


def _write_rankings(benchmark: Benchmark, options: dict[str, Any], vectors_path: Path | None) -> Neighbours:
    if benchmark.pool:
        log.info("Ranking %s pool classes by %s similarity", f"{len(benchmark.pool):,}", options["similarity"])
    # An empty pool must not download word vectors.
    similarity = SIMILARITIES.load(options["similarity"] if benchmark.pool else "wordnet")(benchmark.pool, vectors_path)
    target_table, helper_table = PoolRanker(benchmark, similarity, options["ways"]).build_tables()
    fingerprint = compute_fingerprint(options, similarity.source)
    write_table(benchmark.directory / "neighbours.parquet", target_table, fingerprint)
    write_table(benchmark.directory / "helpers.parquet", helper_table, fingerprint)
    write_table(benchmark.directory / "kin.parquet", build_train_class_table(benchmark, similarity), fingerprint)
    fallbacks = dict(sorted(similarity.fallbacks.items()))
    metadata = {"fingerprint": fingerprint, **options, "vectors_sha256": similarity.source, "fallbacks": fallbacks}
    write_json(benchmark.directory / "neighbours.json", metadata)
    if fallbacks:
        fallback_counts = Counter(fallbacks.values()).most_common()
        summary = ", ".join(f"{count:,} from their {fallback}" for fallback, count in fallback_counts)
        log.info("Classes without a word vector use a fallback vector: %s. neighbours.json lists them.", summary)
    return Neighbours(benchmark)
