"""The multi-session protocol, and the published image lists, which apply only if the source has every image."""

import pickle

import numpy as np
import pytest
from PIL import Image

from auxbench.benchmark.target_classes import load_standard_classes
from auxbench.config.evaluation import EvalConfig
from auxbench.datasets.tables import read_class_sessions, read_image_lists
from auxbench.episodes.base_split import split_base_images
from auxbench.episodes.protocols import load_protocol
from auxbench.episodes.sampler import EpisodeShape
from auxbench.shards.benchmark_data import BenchmarkData
from tests.helpers import SMOKE_TRAIN_ARGS, encode_image, make_class_files, make_image, make_tar, write_files
from tests.test_protocols import collect_image_indices, open_shards

SPIDER = "n01773157"
IMAGE_BYTES = encode_image(Image.new("RGB", (16, 16)))  # a uniform image is never a near-duplicate


def build_and_shard(cli, tmp_path, dataset, files, size=16):
    for wnid in ("n03063599", SPIDER):
        write_files(tmp_path / "pool" / wnid, make_class_files(wnid, 3))
    images = write_files(tmp_path / "images", files)
    cli("build-levels", "--dataset", dataset, "--images", images, "--aux", tmp_path / "pool", "--min-images", 1)
    cli("shard", "--similarity", "wordnet", "--size", size, "--workers", 1)
    return open_shards(cli)


def sample_default_sessions(shards):
    config = EvalConfig(setting="sessions")
    data = BenchmarkData.from_benchmark(shards.benchmark)
    return load_protocol("sessions").sample_episodes(data, config, 0, EpisodeShape(5, 5, 15, 1, 1)).sessions


def read_file_stems(shards, image_indices):
    return {
        source.rpartition("/")[2].partition(".")[0].lower()
        for _, source in shards.read_source_names(np.array([*image_indices])).values()
    }


@pytest.mark.slow
def test_cifar_sessions_end_to_end(cli, tmp_path):
    names = sorted(read_class_sessions("cifar-sessions"))
    files = {
        f"{'test' if index < 2 else 'train'}/{name}/{index}.png": encode_image(make_image(name, index, (16, 16)))
        for name in names
        for index in range(10)
    }
    build_and_shard(cli, tmp_path, "cifar-sessions", files)
    assert cli.read_table("level-0", "cifar-sessions").set_index("wnid").pruned_by[SPIDER].tolist() == ["spider"]
    for method in ("meta-inc", "inc-prior"):
        cli("train", *SMOKE_TRAIN_ARGS, "--steps", 60, "--method", method)
    _, record = cli.run_json("eval", "--setting", "sessions", "--shots", 5)
    rows = record["sessions"]
    assert [(row["classes"], row["images"]) for row in rows] == [(count, 2 * count) for count in range(60, 101, 5)]
    assert (record["accuracy"], record["ci95"]) == (rows[-1]["accuracy"], rows[-1]["ci95"])
    assert record["accuracy"] == pytest.approx(0.6 * rows[-1]["base"] + 0.4 * rows[-1]["novel"], abs=1e-3)
    assert (rows[0]["accuracy"], rows[-1]["base"]) == pytest.approx((record["acc_base_base"], record["acc_base_all"]))
    assert record["drop"] == pytest.approx(rows[0]["accuracy"] - rows[-1]["accuracy"])
    assert record["accuracy"] > 10
    assert record["lists"] == {"test_images": "partial", "shots": "seeded"}
    assert "not the published five" in cli("eval", "--setting", "sessions", "--shots", 5).stdout
    assert "paired over 200 images" in cli("compare", "inc-prior", "meta-inc").stdout


@pytest.mark.parametrize("archive_format", ["python", "binary"])
def test_published_cifar_shots_are_archive_rows(cli, tmp_path, monkeypatch, archive_format):
    """The published row numbers go up to 50,000, so the test substitutes a smaller list in the same format."""
    names = sorted(read_class_sessions("cifar-sessions"))
    listed = {
        f"session {session}": [
            f"{100 * index + 55 + 5 * session + class_offset:06d}" for class_offset in range(5) for index in range(2, 7)
        ]
        for session in range(1, 9)
    }
    monkeypatch.setattr("auxbench.episodes.sessions.read_image_lists", lambda *_: listed)
    monkeypatch.setattr("auxbench.episodes.base_split.CIFAR_TEST_IMAGES_PER_CLASS", 1)
    files = {"fine_label_names.txt": "\n".join(names).encode()} if archive_format == "binary" else {}
    for split, count in (("train", 800), ("test", 100)):
        records = np.zeros((count, 3074), dtype=np.uint8)
        records[:, 1], records[:, 2:] = np.arange(count) % 100, np.arange(count)[:, None] // 100  # uniform images
        batch = {
            "data": records[:, 2:],
            "fine_labels": records[:, 1].tolist(),
            "filenames": [f"{-index}.png" for index in range(count)],
        }
        python_files = {split: pickle.dumps(batch), "meta": pickle.dumps({"fine_label_names": names})}
        files |= {f"{split}.bin": records.tobytes()} if archive_format == "binary" else python_files
    shards = build_and_shard(cli, tmp_path, "cifar-sessions", files, size=32)
    sessions = sample_default_sessions(shards)
    assert sessions.origins == {"test_images": "published", "shots": "published"}
    assert sorted(shards.read_images(sessions.full_episode.support.ravel())[:, 0, 0, 0]) == sorted([2, 3, 4, 5, 6] * 40)


@pytest.mark.slow
def test_cub_uses_published_shots_and_test_images_in_session_order(cli, tmp_path):
    test_lists, shot_lists = (read_image_lists("cub-sessions", split) for split in ("test", "shots"))
    files = {
        f"{name}.tar": make_tar(
            {f"{stem.title()}.jpg": IMAGE_BYTES for stem in [*listed, *shot_lists.get(name, ()), "a", "b"]}
        )
        for name, listed in test_lists.items()
    }
    shards = build_and_shard(cli, tmp_path, "cub-sessions", files)
    sessions = sample_default_sessions(shards)
    assert (sessions.origins, sessions.way_counts) == (
        {"test_images": "published", "shots": "published"},
        [*range(0, 101, 10)],
    )
    assert len(read_file_stems(shards, sessions.full_episode.queries[0])) == 5794
    assert "white_pelican_0081_96148" in read_file_stems(shards, sessions.get_session_episode(1).support.ravel())
    base = split_base_images(shards)
    assert not set(sessions.full_episode.list_image_indices(with_pool=False)) & collect_image_indices(
        base.train + base.val
    )


@pytest.mark.slow
def test_tiered_has_200_base_classes_with_published_val_and_test_images(cli, tmp_path, monkeypatch):
    """Each published list is truncated to its first two files."""
    image_lists = {
        split: {name: listed[:2] for name, listed in read_image_lists("tiered", split).items()}
        for split in ("val", "test")
    }
    monkeypatch.setattr("auxbench.episodes.base_split.read_image_lists", lambda _, split: image_lists[split])
    files = {}
    for name in (target.name for target in load_standard_classes("tiered")):
        stems = [*image_lists["val"].get(name, ()), *image_lists["test"].get(name, ()), f"{name}_0"]
        files[f"{name}.tar"] = make_tar({f"{stem}.JPEG": IMAGE_BYTES for stem in stems})
    base = split_base_images(shards := build_and_shard(cli, tmp_path, "tiered", files))
    assert (base.origin, len(base.train), len(base.novel_training)) == ("published", 200, 151)
    for split in image_lists:
        assert read_file_stems(shards, collect_image_indices(getattr(base, split))) == {
            stem for stems in image_lists[split].values() for stem in stems
        }


def test_mini_extra_splits_are_the_base_val_and_test_images(cli, tmp_path):
    def make_pickle(split, count, seed):
        names = [target.name for target in load_standard_classes("mini") if target.split == split]
        data = np.array(
            [np.asarray(make_image(name, seed + index, (16, 16))) for name in names for index in range(count)]
        )
        labels = np.arange(len(names)).repeat(count).tolist()
        return pickle.dumps({"data": data, "labels": labels, "label2catname": dict(enumerate(names))})

    files = {
        f"train_phase_{split}.pickle": make_pickle("train", count, 10 * count)
        for count, split in enumerate(("val", "test", "train"), 1)
    }
    files |= {f"{split}.pickle": make_pickle(split, 3, 0) for split in ("val", "test")}
    base = split_base_images(shards := build_and_shard(cli, tmp_path, "mini", files))
    assert (base.origin, shards.target_image_count) == ("published", 300)
    assert [{shard.image_count for shard in classes} for classes in (base.val, base.test, base.train)] == [
        {1},
        {2},
        {3},
    ]
    assert "Sharding" not in cli("shard", "--size", 16).stderr


def test_seeded_session_shots_are_not_copies_of_test_images(cli, tmp_path):
    session_by_class = read_class_sessions("cifar-sessions")
    copied_class = next(name for name, session in session_by_class.items() if session)
    files = {f"train/{name}/{index}.png": IMAGE_BYTES for name in session_by_class for index in range(5)}
    files |= {f"test/{name}/0.png": IMAGE_BYTES for name in session_by_class}
    test_image = encode_image(make_image(copied_class, 0, (32, 32)))
    files[f"test/{copied_class}/0.png"] = test_image
    files |= {f"train/{copied_class}/copy{index}.png": test_image for index in range(20)}
    shards = build_and_shard(cli, tmp_path, "cifar-sessions", files, size=32)
    support = sample_default_sessions(shards).full_episode.support
    assert read_file_stems(shards, support.ravel()) == set("01234")
