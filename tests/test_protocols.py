"""The episodes of each evaluation protocol, and the incremental methods, which are also scored on base classes."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from auxbench.benchmark.manifests import Benchmark
from auxbench.config.evaluation import EvalConfig
from auxbench.episodes.base_split import split_base_images
from auxbench.episodes.class_sets import build_class_set_without_pool
from auxbench.episodes.protocol_sampler import ProtocolSampler, SamplingConfig
from auxbench.episodes.protocols import load_protocol
from auxbench.episodes.sampler import EpisodeShape
from auxbench.model.features.inputs import InputContext
from auxbench.model.features.inputs.related_classes import RelatedClassesProvider
from auxbench.model.method_spec import MethodSpec
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.shards.read import Shards
from auxbench.workspace import Workspace
from tests.helpers import (
    CHEETAH,
    SMOKE_EVAL_ARGS,
    SMOKE_TRAIN_ARGS,
    SPLITS,
    WorkspaceCli,
    make_class_files,
    read_weights,
    write_files,
)

LONG_TRAIN_ARGS = (*SMOKE_TRAIN_ARGS, "--steps", 60, "--method-steps", 20)
SHORT_ADAPTATION_ARGS = ("--option", "adaptation-steps=2")
JOINT_EVAL_ARGS = (*SMOKE_EVAL_ARGS, "--queries", 2, "--shots", 1)


def open_shards(cli, name=None):
    return Shards(Benchmark.open(Workspace(cli.workspace), name))


@pytest.fixture(scope="module")
def large_workspace(sources, tmp_path_factory):
    """A sharded workspace with 50 images per class."""
    root = shutil.copytree(sources, tmp_path_factory.mktemp("large") / "sources")
    for name in (name for names in SPLITS.values() for name in names):
        write_files(root / "images" / name, make_class_files(name, 50))
    cli = WorkspaceCli(root.parent / "workspace")
    cli.build_levels(root)
    cli.shard()
    return cli


@pytest.fixture(scope="module")
def meta_trained(large_workspace, tmp_path_factory):
    cli = large_workspace.copy_to(tmp_path_factory.mktemp("meta") / "workspace")
    for method in ("meta-inc", "s2i", "inc-prior"):
        cli("train", *LONG_TRAIN_ARGS, "--method", method)
    return cli


@pytest.fixture(scope="module")
def sample_episodes(large_workspace):
    """A function from `eval` flags to episodes. Its `class_names` attribute gives the class of each image index."""
    shards = open_shards(large_workspace)
    data = BenchmarkData.from_benchmark(shards.benchmark)

    def sample_with_flags(**flags):
        config = EvalConfig(**{"ways": 3, "queries": 2, "episodes": 30} | flags)
        shape = EpisodeShape(config.ways, 1, config.queries, 1, 1)
        return load_protocol(config.setting).sample_episodes(data, config, 0, shape).episodes

    sample_with_flags.shards, sample_with_flags.class_names = shards, np.array(large_workspace.read_table("index").name)
    return sample_with_flags


def collect_image_indices(classes):
    return {int(index) for shard in classes for index in shard.list_image_indices()}


@given(
    seed=st.integers(0, 99),
    split=st.sampled_from(["val", "test"]),
    unlabelled=st.integers(1, 4),
    base_ratio=st.sampled_from([0, 0.5, 1, 2]),
    distractors=st.integers(0, 2),
    imbalance=st.sampled_from([None, 0.1, 2]),
)
def test_episode_has_the_requested_counts_and_no_duplicate_image(sample_episodes, **flags):
    episodes, base = sample_episodes(setting="incremental-semi", **flags), split_base_images(sample_episodes.shards)
    assert (episodes.support == sample_episodes(seed=flags["seed"], split=flags["split"]).support).all()
    novel_count = round(6 * flags["unlabelled"] / (1 + flags["base_ratio"]))
    for index in range(len(episodes)):
        episode, ways = episodes[index : index + 1], sample_episodes.class_names[episodes.support[index, :, 0]].tolist()
        image_indices = episode.list_image_indices(with_pool=False)
        assert len(set(image_indices)) == len(image_indices)
        assert (
            np.array(ways + SPLITS["train"])[episode.labels].tolist()
            == sample_episodes.class_names[episode.queries].tolist()
        )
        assert (episode.labels < 3).sum() == (episode.labels >= 3).sum() == 6
        names = sample_episodes.class_names[episode.unlabelled[0]].tolist()
        counts = [names.count(way) for way in ways]
        assert (sum(counts), max(counts) - min(counts) <= 1) == (novel_count, True)
        assert sum(name in SPLITS["train"] for name in names) == 6 * flags["unlabelled"] - novel_count
        assert len(set(names) - {*ways, *SPLITS["train"]}) == flags["distractors"]
        base_indices = set(image_indices) & collect_image_indices(base.train + base.val + base.test)
        assert base_indices <= collect_image_indices(getattr(base, flags["split"]))


def test_imbalanced_query_counts_are_dirichlet_multinomial(sample_episodes):
    labels = sample_episodes(setting="transductive", imbalance=2, queries=10, episodes=4000).labels
    counts = np.stack([(labels == way).sum(axis=1) for way in range(3)])
    assert counts.mean(axis=1) == pytest.approx([10] * 3, abs=0.3)
    assert counts.var() == pytest.approx(30 * (1 / 3) * (2 / 3) * (30 + 6) / (1 + 6), rel=0.05)


def test_hard_episodes_come_from_one_wordnet_subtree(sample_episodes):
    pairs = [
        set(names)
        for names in sample_episodes.class_names[sample_episodes(hard=True, ways=2, episodes=200).support[..., 0]]
    ]
    assert pairs.count({"beagle", "dalmatian"}) > 200 * 2 / 5 - 20  # either dog as the anchor gives this pair
    assert {"goldfish", "beagle"} in pairs


def test_proxy_novel_classes_are_excluded_from_the_base_classes(sample_episodes):
    classes = split_base_images(sample_episodes.shards).train
    config = SamplingConfig(base=classes, has_proxy_novel_classes=True, base_queries=20)
    episodes = ProtocolSampler(
        build_class_set_without_pool("train", classes), EpisodeShape(3, 1, 2, 1, 0), 0, config
    ).sample_episodes(0, 50)
    for ways, labels, base_mask in zip(episodes.classes, episodes.labels, episodes.base, strict=True):
        assert set(np.flatnonzero(~base_mask)) == set(ways)
        assert base_mask[labels[6:] - 3].all()


@pytest.mark.slow
def test_training_reads_no_base_test_image(large_workspace, meta_trained, tmp_path):
    """Corrupts the base test images, so that reading one fails its checksum."""
    cli, base = large_workspace.copy_to(tmp_path / "workspace"), split_base_images(open_shards(large_workspace))
    image_counts = [[shard.image_count for shard in classes] for classes in (base.train, base.val, base.test)]
    assert image_counts == [[40] * 6, [5] * 6, [5] * 6]
    for row in cli.read_table("index").iloc[sorted(collect_image_indices(base.test))].itertuples():
        with (cli.shards / row.shard).open("r+b") as tar:
            tar.seek(row.offset)
            tar.write(b"corrupt")
    for method in ("meta-inc", "s2i", "inc-prior"):
        cli("train", *LONG_TRAIN_ARGS, "--method", method)
    assert read_weights(cli) == read_weights(meta_trained)
    assert "is corrupt" in cli.run_failing("eval", *JOINT_EVAL_ARGS, "--setting", "incremental")


@pytest.mark.parametrize("setting", ["incremental", "incremental-transductive", "incremental-semi"])
@pytest.mark.slow
def test_one_checkpoint_supports_all_incremental_protocols(meta_trained, setting):
    flags = ("--unlabelled", 2) if setting.endswith("semi") else ()
    records = meta_trained.run_json("eval", *JOINT_EVAL_ARGS, *SHORT_ADAPTATION_ARGS, "--setting", setting, *flags)
    prior, meta_inc, s2i = records
    assert [record["method"] for record in records] == ["inc-prior", "meta-inc", "s2i"]
    for record in records:
        assert (record["base_classes"], record["base_split"]) == (6, "seeded")
        assert record["accuracy"] == pytest.approx((record["acc_base_all"] + record["acc_novel_all"]) / 2, abs=1e-3)
        mean_separate_accuracy = (record["acc_base_base"] + record["acc_novel_novel"]) / 2
        assert record["accuracy"] - record["delta"] == pytest.approx(mean_separate_accuracy, abs=1e-3)
        assert mean_separate_accuracy > 75
    assert (prior["acc_base_all"], meta_inc["gain"]) == (meta_inc["acc_base_all"], 0)
    assert s2i["embedding"] != meta_inc["embedding"] == prior["embedding"]


@pytest.mark.slow
def test_s2i_with_its_components_disabled_equals_meta_inc(meta_trained, tmp_path):
    cli = meta_trained.copy_to(tmp_path / "workspace")
    assert (
        "The incremental model is already trained"
        in cli("train", *LONG_TRAIN_ARGS, "--method", "s2i", "--no-fake-unlabelled").stderr
    )
    disabling_args = ("--option", "adaptation-steps=0", "--option", "Refinement_Steps = 0")
    _, meta_inc, s2i = cli.run_json("eval", *JOINT_EVAL_ARGS, "--setting", "incremental-transductive", *disabling_args)
    assert (s2i["accuracy"], s2i["embedding"], s2i["options"]["refinement-steps"]) == (
        meta_inc["accuracy"],
        meta_inc["embedding"],
        0,
    )


@pytest.mark.slow
def test_adaptation_is_independent_for_each_episode(meta_trained):
    def evaluate_episodes(*flags):
        [record] = meta_trained.run_json(
            "eval", *JOINT_EVAL_ARGS, "--method", "s2i", "--setting", "incremental-transductive", *flags
        )
        return json.loads((meta_trained.workspace / "results" / record["file"]).read_text())["episode_accuracies"]

    high_learning_rate_args = (*SHORT_ADAPTATION_ARGS, "--option", "adaptation-rate=0.5")
    adapted = evaluate_episodes(*high_learning_rate_args, "--episodes", 8)
    assert adapted != evaluate_episodes("--option", "adaptation-steps=0", "--episodes", 8)
    assert adapted[:4] == evaluate_episodes(*high_learning_rate_args, "--episodes", 4)


@pytest.mark.slow
def test_changed_base_images_make_the_checkpoint_stale(meta_trained, large_workspace, tmp_path):
    cli = meta_trained.copy_to(tmp_path / "workspace")
    images = shutil.copytree(large_workspace.workspace.parent / "sources" / "images", tmp_path / "images")
    write_files(images / "banjo", make_class_files("banjo", 51))
    cli.shard("--images", images)
    assert "stale" in cli.run_failing("eval", *JOINT_EVAL_ARGS, "--setting", "incremental")


@pytest.mark.parametrize(
    ("flags", "expected_message", "status"),
    [
        (("--method", "tim"), "It supports transductive", 2),
        (("--method", "support-only", "--setting", "incremental"), "It supports inductive, transductive, semi", 2),
        (("--unlabelled", 5), "--unlabelled requires --setting incremental-semi or semi", 2),
        (("--option", "adaptation-step=1"), "Did you mean 'adaptation-steps'", 2),
        (("--option", "sinkhorn=-1"), "must be 0 or more", 2),
        (("--setting", "transductive", "--method", "s2i", "--option", "sharpness=0"), "must be above 0", 2),
        (("--setting", "sessions"), "cifar-sessions", 2),
        (("--setting", "incremental"), "needs 75 images of the base classes", 1),
        (("--setting", "semi"), "Lower --unlabelled", 1),
        (("--setting", "semi", "--unlabelled", 2, "--distractors", 1), "Lower --distractors", 1),
    ],
)
@pytest.mark.slow
def test_invalid_protocol_options_report_the_cause(meta_trained, flags, expected_message, status):
    assert expected_message in meta_trained.run_failing("eval", *flags, status=status)


def test_incremental_protocol_reports_missing_prerequisites(trained):
    assert "--method meta-inc" in trained.run_failing("eval", "--setting", "incremental")
    assert "cifar-sessions" in trained.run_failing("eval", "--setting", "sessions", status=2)


@pytest.mark.slow
def test_training_hint_omits_the_incremental_backbone_for_other_methods(meta_trained):
    assert "--backbone" not in meta_trained.run_failing("eval", "--setting", "transductive", "--method", "tim")


@pytest.mark.slow
def test_compare_pairs_results_that_differ_only_in_their_unlabelled_images(meta_trained):
    meta_inc, semi, novel = (
        meta_trained.run_json("eval", *JOINT_EVAL_ARGS, "--method", *flags)[0]
        for flags in (
            ("meta-inc", "--setting", "incremental"),
            ("s2i", "--setting", "incremental-semi", "--unlabelled", 2, "--option", "adaptation-steps=0"),
            ("meta-inc",),
        )
    )
    difference = meta_trained.run_json("compare", semi["file"], meta_inc["file"])["difference"]
    assert difference == pytest.approx(semi["accuracy"] - meta_inc["accuracy"], abs=1e-3)
    assert "base classes" in meta_trained.run_failing("compare", meta_inc["file"], novel["file"])


def test_inc_prior_excludes_pool_duplicates_of_base_classes(sample_episodes):
    data = BenchmarkData.from_benchmark(sample_episodes.shards.benchmark)
    sample = load_protocol("inductive").sample_episodes(data, EvalConfig(), 0, EpisodeShape(2, 1, 1, 1, 1))
    for method, expected in (("prior", True), ("inc-prior", False)):
        context = InputContext(data, sample.class_set, 0, MethodSpec.resolve(method))
        related_classes = RelatedClassesProvider(context, sample.episodes).related
        assert (CHEETAH in [shard.name for shard in related_classes.classes]) == expected
