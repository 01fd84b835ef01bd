"""The near-duplicate search, its use among a benchmark's own images, and shards that were written without it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from auxbench.benchmark.manifests import Benchmark
from auxbench.episodes.base_split import split_base_images
from auxbench.shards.changed_sources import has_changed_sources
from auxbench.shards.near_duplicates.index import DuplicateIndex
from auxbench.shards.near_duplicates.thumbnails import Thumbnails, reduce_views
from auxbench.shards.read import Shards
from auxbench.shards.target_duplicates import DuplicatePair, TargetImage, apply_exclusions
from auxbench.workspace import Workspace
from tests.helpers import BASSET, IMAGES_PER_CLASS, make_image, read_directory

ALTERATIONS = {
    "resize": lambda image: image.resize((image.width * 3 // 4,) * 2),
    "mirror": ImageOps.mirror,
    "quarter turn": lambda image: image.rotate(90),
    "padding": lambda image: ImageOps.expand(image, image.width // 5, "white"),
    "one-sided padding": lambda image: ImageOps.expand(image, (0, 0, 0, image.width // 3), "black"),
    "corner crop": lambda image: image.resize(image.size, box=(0, 0, 0.85 * image.width, 0.85 * image.width)),
    "mirror and crop": lambda image: ImageOps.crop(ImageOps.mirror(image), image.width // 16),
}


def make_thumbnails(images):
    return Thumbnails.from_views([reduce_views([image]) for image in images])


def open_shards(cli):
    return Shards(Benchmark.open(Workspace(cli.workspace), "toy"))


def list_sources(cli):
    return set(cli.read_table("index").source)


def read_check_statuses(cli, status=0):
    return {check["check"]: check["status"] for check in cli.run_json("audit", status=status)["checks"]}


@pytest.mark.parametrize("size", [32, 84])
@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_altered_copies_match_their_originals_and_nothing_else(size, alteration):
    images = [make_image("photo", index, (size, size)) for index in range(80)]
    index = DuplicateIndex.from_thumbnails(make_thumbnails(images[:40]))
    matches = index.find_matches(make_thumbnails(map(ALTERATIONS[alteration], images)))
    assert all(match.query_index == match.image_index for match in matches)
    assert len(matches) >= 38


def test_smooth_unrelated_images_on_a_white_canvas_do_not_match():
    contents = np.random.default_rng(0).integers(0, 130, (250, 4, 4, 3), dtype=np.uint8)
    images = [ImageOps.expand(Image.fromarray(content).resize((56, 56)), 14, "white") for content in contents]
    index = DuplicateIndex.from_thumbnails(make_thumbnails([*images, images[7]]))
    assert sorted(index.find_internal_matches(0, len(index.pixels))) == [(7, 250, 1), (250, 7, 1)]


def test_a_standard_benchmark_excludes_only_training_images_that_are_not_published_test_images(cli):
    test_image = TargetImage("test", "woman", "train/woman/0.png")
    train_image = TargetImage("train", "baby", "train/baby/0.png")
    pairs = [
        DuplicatePair(TargetImage("test", "woman", "train/woman/1.png"), test_image, 1),
        DuplicatePair(TargetImage("val", "man", "train/man/0.png"), test_image, 1),
        DuplicatePair(TargetImage("train", "baby", "test/baby/0.png"), test_image, 1),
        DuplicatePair(train_image, test_image, 1),
    ]
    cli("build-levels", "--dataset", "cifar-sessions", "--no-aux")
    benchmark = Benchmark.open(Workspace(cli.workspace), "cifar-sessions")
    assert [pair.image for pair in apply_exclusions(pairs, benchmark) if not pair.is_kept] == [train_image]


def test_small_objects_and_flattened_transparency(cli, mutable_sources):
    images, expected_copies = mutable_sources / "images", set()
    for index in range(4):
        photo = make_image("object", index, (60, 60))
        ImageOps.expand(photo, 170, "white").save(images / f"goldfish/z_small_{index}.png")
        cutout = make_image("cutout", index, (96, 96))
        cutout.putalpha(Image.radial_gradient("L").resize(cutout.size).point(lambda level: 255 * (level < 150)))
        cutout.save(images / f"goldfish/z_cutout_{index}.png")
        copies = {
            f"teapot/z_unpadded_{index}.png": photo,
            f"teapot/z_opaque_{index}.png": cutout.convert("RGB"),
            f"teapot/z_black_{index}.png": Image.alpha_composite(Image.new("RGBA", cutout.size, "black"), cutout),
        }
        for name, image in copies.items():
            image.convert("RGB").save(images / name)
        expected_copies |= copies.keys()
    cli.build_levels(mutable_sources)
    cli.shard("--workers", 1)
    assert set(cli.read_table("copies").source) == expected_copies


@pytest.mark.slow
def test_copies_among_target_images_are_excluded_and_restored(cli, mutable_sources):
    images = mutable_sources / "images"
    copies = {
        "teapot/z_test.png": ImageOps.mirror(make_image("goldfish", 3)),
        "teapot/z_same_class.png": make_image("teapot", 0),
        "canoe/z_test.png": make_image("violin", 1),
        "violin/z_other_class.png": make_image("beagle", 2),
        **{f"beagle/z_{index}.png": make_image("beagle", 0) for index in range(6)},
    }
    for name, image in copies.items():
        image.save(images / name)
    cli.build_levels(mutable_sources)
    cli.shard("--workers", 1, "--keep-copies")
    assert copies.keys() <= (all_sources := list_sources(cli))
    assert read_check_statuses(cli, status=1)["training_copies"] == "leak"

    cli.shard("--workers", 1, "--drop-copies")
    assert all_sources - list_sources(cli) == copies.keys()
    assert {row["source"] for row in cli.run_json("audit")["target_copies"] if not row["kept"]} == copies.keys()
    assert set(read_check_statuses(cli).values()) == {"clear"}
    expected_pixels = [make_image("teapot", index) for index in range(IMAGES_PER_CLASS)]
    np.testing.assert_array_equal(cli.read_pixels()["train", "teapot"], expected_pixels)

    (images / "goldfish" / "goldfish_03.png").unlink()
    cli.shard("--workers", 1)
    assert "teapot/z_test.png" in list_sources(cli)
    updated_files = read_directory(cli.shards)
    shutil.rmtree(cli.shards)
    cli.shard("--workers", 1)
    assert read_directory(cli.shards) == updated_files


@pytest.mark.slow
def test_base_training_omits_copies_of_base_val_and_test_images(cli, mutable_sources):
    for index in range(IMAGES_PER_CLASS):
        make_image("banjo", index).save(mutable_sources / "images" / "teapot" / f"shared_{index}.png")
    cli.build_levels(mutable_sources)
    cli.shard("--workers", 1)
    base = split_base_images(shards := open_shards(cli))

    def read_contents(classes):
        return {pixels.tobytes() for shard in classes for pixels in shards.read_images(shard.list_image_indices())}

    held_out = read_contents(base.val + base.test)
    assert len(read_contents(base.train) - held_out) == len(read_contents(base.train))
    assert len(read_contents(base.train) | held_out) == 6 * IMAGES_PER_CLASS


@pytest.mark.slow
def test_a_class_with_only_copies_is_an_error(cli, mutable_sources):
    for index, path in enumerate(sorted((mutable_sources / "images" / "banjo").iterdir())):
        make_image("violin", index).save(path)
    cli.build_levels(mutable_sources)
    for _ in range(2):
        message = cli.run_failing("shard", "--similarity", "wordnet", "--size", 32, "--workers", 1)
        assert "Every image of the train class banjo is a near-duplicate" in message


@pytest.mark.slow
def test_only_changed_or_added_source_files_count_as_changed(cli, mutable_sources):
    cli.build_levels(mutable_sources)
    cli.shard("--all", "--workers", 1)
    shards = open_shards(cli)
    (cli.shards / "train-banjo.tar").unlink()
    shutil.rmtree(mutable_sources / "images" / "canoe")
    assert not has_changed_sources(shards)
    for directory in (mutable_sources / "images" / "violin", mutable_sources / "pool" / BASSET):
        make_image("new").save(directory / "new.png")
        assert has_changed_sources(shards)
        shutil.rmtree(directory)
        assert not has_changed_sources(shards)
    shutil.rmtree(mutable_sources / "images")
    assert not has_changed_sources(shards)


def test_status_and_audit_name_the_checks_that_released_shards_lack(cli):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version-1.zip", cli.workspace)
    rows = [row for row in cli.run_json("status")["benchmarks"]["toy"] if row["stage"] == "checks"]
    assert [row["command"].split()[1] for row in rows] == ["build-levels", "build-levels", "shard", "shard"]
    statuses = read_check_statuses(cli)
    assert (statuses["pool_copies"], statuses["class_overlap"]) == ("not checked", "not checked")
    assert statuses["training_copies"] == "clear"
