"""Episode sampling, export and replay."""

import json
from collections import Counter
from pathlib import PurePosixPath
from unittest.mock import ANY

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from auxbench.episodes.sampler import NO_INDEX, EpisodeClassSet, EpisodeSampler, EpisodeShape
from auxbench.numerics.rng import Permutation, derive_keys, make_key, sample_without_replacement
from auxbench.shards.read import ClassShard
from tests.helpers import BEAGLE, SMOKE_EVAL_ARGS, SPLITS

INDEX_STRIDE = 100  # image indices reserved for each class of make_class_set


def make_class_set(seed, class_count=7, pool_size=12):
    rng = np.random.default_rng(seed)
    sizes = [*rng.integers(8, 20, class_count), *rng.integers(0, 6, pool_size)]
    class_shards = [
        ClassShard("", 0, "", str(index), int(size), INDEX_STRIDE * index) for index, size in enumerate(sizes)
    ]
    nearest = np.array([rng.permutation(pool_size) for _ in range(class_count)])
    excluded_mask = rng.random((class_count, pool_size)) < 0.3
    return EpisodeClassSet("test", class_shards[:class_count], class_shards[class_count:], nearest, excluded_mask)


episode_shapes = st.builds(
    EpisodeShape, st.integers(2, 7), st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), st.integers(1, 9)
)


@given(seed=st.integers(0, 10**6), shape=episode_shapes)
def test_episodes_are_disjoint_and_use_the_nearest_unpruned_classes(seed, shape):
    class_set = make_class_set(seed)
    episodes = EpisodeSampler(class_set, shape, seed).sample_episodes(0, 8)
    arrays = (episodes.classes, episodes.support, episodes.queries, episodes.pseudo)
    for classes, support, queries, pseudo in zip(*arrays, strict=True):
        target_images = np.concatenate([support, queries.reshape(shape.ways, -1)], axis=1)
        assert (len(set(classes)), len(np.unique(target_images))) == (shape.ways, target_images.size)
        excluded_mask = class_set.excluded_mask[classes].any(axis=0)
        for class_index, image_indices, shots in zip(classes, target_images, pseudo, strict=True):
            assert set(image_indices - INDEX_STRIDE * class_index) <= set(
                range(class_set.classes[class_index].image_count)
            )
            nearest = [class_set.pool[index] for index in class_set.nearest[class_index] if not excluded_mask[index]]
            candidates = {
                shard.first_index + offset
                for shard in nearest[: shape.pseudo_classes]
                for offset in range(shard.image_count)
            }
            sampled = shots[shots != NO_INDEX]
            assert set(sampled) <= candidates
            assert len(set(sampled)) == len(sampled) == min(shape.pseudo_shots, len(candidates))


@given(seed=st.integers(0, 10**6), shape=episode_shapes, start=st.integers(0, 9))
def test_episode_depends_only_on_its_index(seed, shape, start):
    sampler = EpisodeSampler(make_class_set(seed), shape, seed)
    np.testing.assert_equal(vars(sampler.sample_episodes(start, 10)), vars(sampler.sample_episodes(0, 20)[start:10]))


def test_sampling_is_uniform():
    samples = sample_without_replacement(derive_keys(make_key("uniform"), np.arange(60_000)), 5, 3)
    counts = np.array(list(Counter(map(tuple, samples)).values()))
    assert len(counts) == 5 * 4 * 3
    assert ((counts - 1000) ** 2 / 1000).sum() < 98.3  # chi-squared with 59 degrees of freedom, at 0.1%


def test_key_derivation_is_splitmix64():
    assert derive_keys(np.array([0], np.uint64), [0, 1]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@given(size=st.integers(1, 3000), seed=st.integers(0, 99))
def test_permutation_contains_every_index_once(size, seed):
    assert sorted(Permutation(size, make_key(seed))[np.arange(size)]) == list(range(size))


def export_episodes(cli, path, *flags):
    cli("episodes", "--out", path, "--episodes", 20, "--queries", 4, *flags)
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("flags", "violin_pseudo_shots"),
    [((), "n02992211_07 n02787622_11"), (("--keep-ancestors",), "n02803934_07 n02992211_11")],
)
def test_first_episodes_of_seed_0_are_pinned(cli, sources, tmp_path, flags, violin_pseudo_shots):
    cli.build_levels(sources, *flags)
    cli.shard("--all")
    first, second, *_ = export_episodes(cli, tmp_path / "e.jsonl", "--ways", 2, "--queries", 2, "--pseudo-shots", 2)
    fields = ("classes", "support", "queries", "pseudo_shots")
    stems = [
        [PurePosixPath(name).stem for field in fields for name in np.ravel(episode[field])]
        for episode in (first, second)
    ]
    assert [" ".join(episode) for episode in stems] == [
        "beagle broccoli beagle_07 broccoli_07 beagle_05 beagle_08 broccoli_04 broccoli_06 "
        "n02088238_07 n02088238_00 n11855842_10 n07713895_02",
        "violin goldfish violin_01 goldfish_10 violin_05 violin_10 goldfish_09 goldfish_05 "
        f"{violin_pseudo_shots} n02654425_08 n01439514_02",
    ]


def test_support_and_queries_are_the_same_at_every_level_and_similarity(sharded, tmp_path):
    def export_field(field, *flags):
        return [episode[field] for episode in export_episodes(sharded, tmp_path / "e.jsonl", *flags)]

    support, queries, pseudo = export_field("support"), export_field("queries"), export_field("pseudo_shots")
    assert (export_field("support", "--level", 2), export_field("queries", "--shots", 5)) == (support, queries)
    assert export_field("support", "--seed", 1) != support
    sharded("neighbours", "--similarity", "random")
    assert (export_field("support"), export_field("pseudo_shots") == pseudo) == (support, False)


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("level", range(4))
def test_pseudo_shots_exclude_pruned_classes(sharded_once, tmp_path, split, level):
    pruned_by = sharded_once.read_table(f"level-{level}").set_index("wnid").pruned_by
    for episode in export_episodes(sharded_once, tmp_path / "e.jsonl", "--level", level, "--split", split, "--ways", 2):
        pruning_classes = {*episode["classes"], *(SPLITS["test"] if split == "val" else ())}
        assert not [wnid for way in episode["pseudo_classes"] for wnid in way if pruning_classes & set(pruned_by[wnid])]


@pytest.mark.parametrize("file_name", ["e.jsonl", "e.parquet"])
def test_replayed_episodes_score_the_same_as_sampled_episodes(trained, tmp_path, file_name):
    trained("episodes", "--out", tmp_path / file_name, "--episodes", 20, "--queries", 4, "--shots", 2, "--seed", 3)
    sampled = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 2, "--seed", 3)
    replayed = trained.run_json("eval", "--replay", tmp_path / file_name, "--device", "cpu")
    assert replayed == [record | {"replayed": file_name, "file": ANY} for record in sampled]
    assert "--ways" in trained.run_failing("eval", "--replay", tmp_path / file_name, "--ways", 3, status=2)


@pytest.mark.parametrize(
    ("field", "value", "expected_message"),
    [
        ("pseudo_classes", [[BEAGLE] * 15] * 5, "prunes"),
        ("support", [["elsewhere.png"]] * 5, "which is missing from the shards"),
        ("classes", SPLITS["val"], "not among the test"),
        ("level", 1, "must have the same seed, split"),
        ("queries", None, "Cannot read"),
        ("format_version", 99, "Upgrade auxbench"),
    ],
)
def test_replay_rejects_an_invalid_file(trained_once, tmp_path, field, value, expected_message):
    episodes = export_episodes(trained_once, path := tmp_path / "e.jsonl")
    episodes[3][field] = value
    pd.DataFrame(episodes).to_json(path, orient="records", lines=True)
    assert expected_message in trained_once.run_failing("eval", "--replay", path)
