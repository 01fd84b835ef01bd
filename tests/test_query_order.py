"""The order of the queries and of the unlabelled images says nothing about their classes."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

from auxbench import api
from auxbench.episodes.sampler import Episodes
from auxbench.episodes.shuffling import shuffle_episodes
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, make_image

# Ignores the images, and predicts the way that a query would have if the queries were sorted by class.
POSITION_METHOD = """
import torch
from auxbench.model.methods import Method

class ByPosition(Method):
    needs_training = True

    def __init__(self, channels):
        super().__init__(channels)
        self.scale = torch.nn.Parameter(torch.tensor(5.0))

    def forward(self, batch):
        (episodes, queries), ways = batch.queries.shape[:2], batch.support.shape[1]
        return self.scale * torch.eye(ways).repeat_interleave(queries // ways, dim=0).expand(episodes, -1, -1)

METHOD = ByPosition
"""
# Predicts by the nearest unlabelled image, assuming that those cycle through the ways.
UNLABELLED_POSITION_METHOD = """
import torch
from auxbench.model.methods import Method, cosines

class ByUnlabelledPosition(Method):
    def forward(self, batch):
        ways = batch.support.shape[1]
        return torch.eye(ways)[cosines(batch.queries, batch.unlabelled).argmax(dim=-1) % ways]

METHOD = ByUnlabelledPosition
"""


def test_method_that_uses_query_positions_is_at_chance_in_training_and_scoring(trained, tmp_path):
    (path := tmp_path / "position.py").write_text(POSITION_METHOD)
    _, checkpoint = trained.run_json("train", *SMOKE_TRAIN_ARGS, "--method", path)
    assert safetensors.torch.load_file(checkpoint)["scale"] < 5  # sorted queries would raise its confidence
    [record] = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", path, "--shots", 1, "--episodes", 200)
    assert record["accuracy"] == pytest.approx(20, abs=3)


def test_method_that_uses_unlabelled_positions_is_at_chance(trained, tmp_path):
    (path := tmp_path / "position.py").write_text(UNLABELLED_POSITION_METHOD)
    flags = ("--setting", "semi", "--unlabelled", 3, "--shots", 1, "--episodes", 200)
    [record] = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", path, *flags)
    assert record["accuracy"] == pytest.approx(20, abs=4)


def test_episode_dataset_shuffles_queries_with_their_labels(sharded_once, tmp_path):
    shape = {"queries": 3, "episodes": 4}
    exported = pd.read_parquet(api.episodes(sharded_once.workspace, out=tmp_path / "episodes.parquet", **shape))
    dataset = api.episode_dataset(sharded_once.workspace, **shape)
    assert len({tuple(episode["labels"].tolist()) for episode in dataset}) == 4
    for episode, way_queries in zip(dataset, exported.queries, strict=True):
        pixels = (episode["queries"] * 255).round().byte().movedim(1, -1).numpy()
        for way, names in enumerate(way_queries):
            expected = {make_image(name.partition("/")[0], int(name[-6:-4])).tobytes() for name in names}
            assert {image.tobytes() for image in pixels[episode["labels"].numpy() == way]} == expected


def test_every_query_position_is_equally_likely_to_have_each_label():
    count, ways = 4000, 4
    queries = np.broadcast_to(np.arange(ways * 2).reshape(ways, 2), (count, ways, 2))
    classes = np.broadcast_to(np.arange(ways), (count, ways))
    episodes = Episodes.from_balanced_queries(classes, queries[..., :1], queries, queries[..., :0])
    shuffled, order = shuffle_episodes(episodes)
    assert (shuffled.queries == order).all()
    assert (shuffled.labels == order // 2).all()
    assert np.eye(ways)[shuffled.labels].mean(axis=0) == pytest.approx(np.full((ways * 2, ways), 1 / ways), abs=0.03)
    assert (shuffle_episodes(episodes[7:9], first_number=7)[1] == order[7:9]).all()
