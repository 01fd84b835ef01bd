"""`eval --sampling meta-dataset`: the sampler, and the methods' handling of padded support."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from auxbench.episodes.class_sets import build_class_set_without_pool
from auxbench.episodes.sampler import NO_INDEX, EpisodeShape
from auxbench.episodes.variable_sampler import VariableSampler, compute_episode_sizes
from auxbench.errors import AuxbenchError
from auxbench.model.methods import EpisodeBatch, EpisodeImages, RelatedClassFeatures
from auxbench.model.methods.protonet import ProtoNet
from auxbench.model.nn.device import Device
from auxbench.runtime.registry import METHODS
from auxbench.shards.read import ClassShard
from tests.helpers import SMOKE_TRAIN_ARGS, SPLITS, make_class_files, write_files

EVAL_ARGS = ("eval", "--sampling", "meta-dataset", "--episodes", 12, "--device", "cpu")
FEATURE_METHODS = (
    "support-only", "basic", "protonet", "simpleshot", "logistic", "soft-kmeans", "bd-cspn", "laplacianshot", "pt-map",
    "tim", "alpha-tim", "masking", "ms-kmeans", "meta-inc",
)  # fmt: skip


def make_sampler(image_counts, seed=0):
    starts = np.cumsum([0, *image_counts])
    classes = [ClassShard("", 0, "", str(index), count, starts[index]) for index, count in enumerate(image_counts)]
    return VariableSampler(build_class_set_without_pool("test", classes), EpisodeShape(5, 5, 15, 3, 15), seed, False)


def test_sizes_match_worked_examples():
    query_counts, shot_counts = compute_episode_sizes(
        np.array([[600, 600, 600, 600, 600, 0], [12, 40, 200, 40, 8, 0], [600] * 6]),
        np.array([0.5, 0.25, 0.999]),
        np.array([[2, 1, 1, 0.5, 0.5, 2], [1, 1, 1, 1, 2, 1], [2, 1, 1, 1, 1, 1]]),
    )
    assert query_counts.tolist() == [10, 4, 10]
    assert shot_counts.tolist() == [
        [101, 51, 51, 26, 26, 0],  # 5 * 51 images; 250 are shared in proportion
        [2, 6, 30, 6, 3, 0],  # 3 + 10 + 26 + 10 + 2 images; 46 are shared as 12 : 40 : 200 : 40 : 16
        [142, 71, 71, 71, 71, 71],  # limited to 500 images; 494 are shared
    ]


@given(image_counts=st.lists(st.integers(2, 300), min_size=5, max_size=60), seed=st.integers(0, 9))
def test_episodes_obey_the_published_limits(image_counts, seed):
    episodes, ends = make_sampler(image_counts, seed).sample_episodes(0, 3), np.cumsum(image_counts)
    for index in range(3):
        episode, mask = episodes.unpad_episode(index)
        classes, support, queries = episode.classes[0], episode.support[mask], episode.queries[0]
        assert 5 <= len(classes) == len(set(classes)) <= 50
        assert mask.any(axis=2).all()
        assert len(support) <= 500
        assert len({*support, *queries}) == len(support) + len(queries)
        query_count = min(10, *(image_counts[class_index] // 2 for class_index in classes))
        assert np.bincount(episode.labels[0]).tolist() == [query_count] * len(classes)
        assert (ends.searchsorted(queries, "right") == classes[episode.labels[0]]).all()
        assert (ends.searchsorted(episode.support[0], "right") == classes[:, None]).all()


def test_ways_are_uniform_and_shot_ratios_stay_below_four():
    shot_counts = make_sampler([600] * 8).sample_episodes(0, 400).shot_counts
    way_frequencies = np.bincount((shot_counts > 0).sum(axis=1))
    assert len(way_frequencies) == 9
    assert (abs(way_frequencies[5:] - 100) < 30).all()
    ratios = shot_counts.max(axis=1) / np.where(shot_counts, shot_counts, 999).min(axis=1)
    assert 3.3 < ratios.max() <= 4


def test_an_episode_depends_only_on_its_seed_and_index():
    sampler = make_sampler([30] * 12)
    whole, part = sampler.sample_episodes(0, 6)[4:], sampler.sample_episodes(4, 6)
    assert (whole.support == part.support).all()
    assert (whole.queries == part.queries).all()
    assert (make_sampler([30] * 12, seed=1).sample_episodes(4, 6).support != part.support).any()
    assert part.shot_counts[0].tolist() == [
        6,
        19,
        10,
        9,
        11,
        18,
        17,
        11,
        9,
        11,
        20,
        9,
    ]  # pinned: results must not change
    assert part.support[0, :4].tolist() == [173, 174, 177, 151]
    assert part.support[0, -1] == NO_INDEX


@pytest.mark.parametrize(("image_counts", "message"), [([9] * 4, "at least 5 classes"), ([9, 9, 9, 9, 1], "2 images")])
def test_too_few_classes_or_images_are_rejected(image_counts, message):
    with pytest.raises(AuxbenchError, match=message):
        make_sampler(image_counts)


def make_batch(shots):
    generator = torch.Generator().manual_seed(0)
    support, pseudo = (torch.rand(1, 3, count, 8, 2, 2, generator=generator) for count in (shots, 2))
    queries = torch.rand(1, 6, 8, 2, 2, generator=generator)
    present = torch.ones(1, 3, 2, dtype=torch.bool)
    return EpisodeBatch(support, queries, pseudo, present, unlabelled=queries, feature_mean=torch.full((8,), 0.4))


def pad_support(batch, shot_counts, width):
    mask = (torch.arange(width) < torch.tensor(shot_counts)[:, None])[None]
    support = torch.cat([batch.support, batch.support], dim=2)[:, :, :width] * mask[..., None, None, None]
    return replace(batch, support=support, support_mask=mask)


@pytest.mark.parametrize("name", FEATURE_METHODS)
def test_padding_does_not_change_logits(name):
    method, batch = METHODS.load(name)(8).eval(), make_batch(shots=3)
    assert method.supports_variable_shots
    with torch.no_grad():
        torch.testing.assert_close(method(pad_support(batch, [3, 3, 3], 5)), method(batch), atol=1e-4, rtol=1e-4)
        narrow, wide = (method(pad_support(batch, [1, 3, 2], width)) for width in (3, 6))
    torch.testing.assert_close(wide, narrow, atol=1e-4, rtol=1e-4)


def test_padding_does_not_change_adaptation():
    backbone, batch, method = torch.nn.Conv2d(3, 8, 3), make_batch(shots=2), METHODS.load("s2i")(8, 4)
    method.options |= {"adaptation-steps": 2, "adaptation-rate": 0.01}
    pixels = torch.randint(256, (1, 3, 4, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    queries = pixels[:, :, 2:].flatten(1, 2)

    def compute_logits(batch):
        support = pixels[:, :, : batch.support.shape[2]]
        images = EpisodeImages(backbone, support, queries, queries, Device("cpu").seed_generators)
        with torch.no_grad():
            return method(replace(batch, images=images))

    torch.testing.assert_close(
        compute_logits(pad_support(batch, [2, 2, 2], 3)), compute_logits(batch), atol=1e-3, rtol=1e-3
    )


def test_padding_does_not_change_the_fitted_prior():
    method, indices = METHODS.load("prior")(8), torch.tensor([[[0], [1], [0]]])
    method.centres.fill_(0.3)  # centring makes the padding nonzero
    for shot_fit, shots, component_count in zip(method.fits, (2, 4), (3, 1), strict=False):
        shot_fit.shots.fill_(shots)
        shot_fit.parts.fill_(component_count)
    related = RelatedClassFeatures(
        torch.eye(8)[:2], torch.tensor([True, False]), indices, indices.float(), indices >= 0
    )
    batch = replace(make_batch(shots=2), related_classes=related)
    torch.testing.assert_close(method(pad_support(batch, [2, 2, 2], 4)), method(batch))


def test_centroids_average_each_ways_own_shots():
    support = torch.tensor([[1.0, 0.0], [2.0, 6.0]]).view(1, 2, 2, 1, 1, 1)
    mask = torch.tensor([[[True, False], [True, True]]])
    batch = replace(make_batch(1), support=support, support_mask=mask, queries=torch.zeros(1, 1, 1, 1, 1))
    assert ProtoNet(1)(batch).tolist() == [[[-1, -16]]]


def test_a_subclass_does_not_inherit_the_declaration():
    class Custom(ProtoNet):
        pass

    assert not Custom.supports_variable_shots


@pytest.mark.slow
def test_eval_scores_each_episode_on_its_own_queries(trained):
    results = trained.run_json(*EVAL_ARGS)
    assert {"support-only", "basic", "masking"} <= {result["method"] for result in results}
    assert len({result["method"] for result in results}) == len(results)
    assert len({result["fingerprints"]["episodes"] for result in results}) == 1
    [result] = trained.run_json(*EVAL_ARGS, "--method", "tim", "--setting", "transductive")
    assert (result["sampling"], result["ways"], result["queries"]) == ("meta-dataset", 5, None)
    stored = json.loads((trained.workspace / "results" / result["file"]).read_text())
    confusions = stored["confusions"]
    assert {name: sum(row.values()) for name, row in confusions.items()} == dict.fromkeys(SPLITS["test"], 12 * 6)
    correct_count = sum(row.get(name, 0) for name, row in confusions.items())
    assert math.isclose(result["accuracy"], 100 * correct_count / (12 * 30), abs_tol=0.01)
    assert result["accuracy"] > 50


@pytest.mark.slow
def test_pool_methods_run_on_episodes_with_different_ways(cli, mutable_sources):
    with (mutable_sources / "classes.csv").open("a") as stream:
        for name in ("lemon", "zebra", "umbrella"):
            stream.write(f"{name},test\n")
            write_files(mutable_sources / "images" / name, make_class_files(name))
    cli.build_levels(mutable_sources)
    cli.shard("--all")
    cli("train", "--method", "prior", *SMOKE_TRAIN_ARGS)
    assert "--ways 8" in cli.run_failing(*EVAL_ARGS, "--method", "basic")
    cli.shard("--all", "--ways", 8)
    results = cli.run_json(*EVAL_ARGS, "--method", "basic", "--method", "prior")
    assert [result["method"] for result in results] == ["basic", "prior"]
    assert all(5 < result["ways"] < 8 and result["empty_pool_share"] == 0 for result in results)
    assert results[1]["accuracy"] > 50


def test_eval_rejects_what_cannot_vary(trained, tmp_path):
    (path := tmp_path / "custom.py").write_text(
        "from auxbench.model.methods.protonet import ProtoNet\nclass METHOD(ProtoNet): pass\n"
    )
    assert "supports_variable_shots" in trained.run_failing(*EVAL_ARGS, "--method", path, status=2)
    assert "--shots" in trained.run_failing(*EVAL_ARGS, "--shots", 3, status=2)
    assert "--setting inductive or transductive" in trained.run_failing(*EVAL_ARGS, "--setting", "semi", status=2)
