"""`episodes`: exports episodes as lists of source file names."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from auxbench.config.episodes import ExportEpisodesConfig
from auxbench.episodes.class_sets import build_held_out_class_set
from auxbench.episodes.sampler import NO_INDEX, EpisodeSampler, EpisodeShape
from auxbench.numerics.rng import Integers
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import FORMAT_VERSION, write_atomically
from auxbench.workspace import Workspace


def export_episodes(workspace: Workspace, config: ExportEpisodesConfig) -> Path:
    """Writes the episodes that `config` describes for a benchmark of `workspace`, and returns the file's path."""
    data = BenchmarkData.open(workspace, config.dataset)
    class_set = build_held_out_class_set(data, config.split, config.level, config.ways)
    sampler = EpisodeSampler(class_set, EpisodeShape.from_config(config), config.seed)
    episodes = sampler.sample_episodes(0, config.episodes)
    origins = data.shards.read_source_names(np.unique(episodes.list_image_indices(with_pool=True)))
    class_names = {index: class_name for index, (class_name, _) in origins.items()}
    source_names = {index: source_name for index, (_, source_name) in origins.items()}
    records = [
        {
            "format_version": FORMAT_VERSION,
            "dataset": data.benchmark.name,
            "split": config.split,
            "level": config.level,
            "seed": config.seed,
            "episode": episode,
            "classes": [class_set.classes[index].name for index in episodes.classes[episode]],
            "support": _list_by_way(source_names, episodes.support[episode]),
            "queries": _list_by_way(source_names, episodes.queries[episode].reshape(config.ways, -1)),
            "pseudo_shots": _list_by_way(source_names, episodes.pseudo[episode]),
            "pseudo_classes": _list_by_way(class_names, episodes.pseudo[episode]),
        }
        for episode in range(len(episodes))
    ]
    task = f"{config.ways}way-{config.shots}shot"
    stem = f"{data.benchmark.name}-{config.split}-level{config.level}-{task}-seed{config.seed}"
    path = config.out or workspace.root / "episodes" / f"{stem}.parquet"
    with write_atomically(path) as partial_path:
        if path.suffix.lower() == ".parquet":
            pq.write_table(pa.Table.from_pylist(records), partial_path, compression="zstd")
        else:
            partial_path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def _list_by_way(names: dict[int, str], image_indices: Integers) -> list[list[str]]:
    return [[names[index] for index in way if index != NO_INDEX] for way in image_indices.tolist()]
