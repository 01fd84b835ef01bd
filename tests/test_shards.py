"""`shard`: the stored format, incremental rebuilds, image preprocessing and error handling."""

import io
import json
import shlex
import shutil
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

from auxbench.shards.images import decode_image, prepare_image
from tests.helpers import (
    BASSET,
    DOG,
    IMAGES_PER_CLASS,
    SMOKE_TRAIN_ARGS,
    encode_image,
    make_class_files,
    make_image,
    make_tar,
    read_directory,
    write_files,
)


def test_shards_are_standard_webdataset_and_match_the_index(sharded_once):
    info, index = json.loads((sharded_once.shards / "_info.json").read_text()), sharded_once.read_table("index")
    assert list(info["splits"]) == ["train", "val", "test", "pool"]
    for name, split in info["splits"].items():
        urls = [str(sharded_once.shards / file) for file in split["filenames"]]
        samples, rows = list(webdataset.WebDataset(urls, shardshuffle=False)), index[index.split == name]
        assert len(samples) == split["num_samples"] == sum(split["shard_lengths"])
        assert [sample["__key__"] for sample in samples] == rows.key.tolist()
        assert [len(sample["png"]) for sample in samples] == rows.length.tolist()
        labels = [
            int(class_name[1:]) if name == "pool" else split["classes"].index(class_name) for class_name in rows.name
        ]
        assert [int(sample["cls"]) for sample in samples] == labels
    np.testing.assert_array_equal(
        sharded_once.read_pixels()["test", "violin"], [make_image("violin", n) for n in range(IMAGES_PER_CLASS)]
    )


def test_only_candidate_classes_are_stored_and_adding_the_rest_matches_a_fresh_build(cli, sources, sharded_once):
    cli.build_levels(sources)
    cli.shard("--per-class", 5)
    helpers, index = cli.read_table("helpers"), cli.read_table("index").query("split == 'pool'")
    assert (
        set(index.name)
        == {*cli.read_table("neighbours").wnid, *helpers.wnid, *helpers.name}
        < set(cli.read_table("level-0").wnid)
    )
    assert set(index.name.value_counts()) == {5}
    cli.shard("--reset", "per-class")
    mtimes = {path: path.stat().st_mtime_ns for path in cli.shards.glob("*.tar")}
    cli.shard("--all")
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}
    assert read_directory(cli.shards) == read_directory(sharded_once.shards)
    assert "Sharding" not in cli.shard().stderr
    assert read_directory(cli.shards) == read_directory(sharded_once.shards)


def test_a_change_rewrites_only_the_dependent_shards(cli, mutable_sources):
    def list_rewritten_shards(apply_change):
        mtimes = {path: path.stat().st_mtime_ns for path in cli.shards.glob("*.tar")}
        apply_change()
        cli.shard("--all", "--workers", 1)
        return {path.stem for path in mtimes if path.exists() and path.stat().st_mtime_ns != mtimes[path]}

    def replace_image(relative_path):
        return lambda: make_image("new", len(relative_path)).save(mutable_sources / relative_path)

    cli.build_levels(mutable_sources)
    cli.shard("--all")
    assert list_rewritten_shards(replace_image("images/banjo/banjo_03.png")) == {"train-banjo"}
    assert list_rewritten_shards(replace_image(f"pool/{DOG}/{DOG}_03.png")) == {f"pool-{DOG}"}
    assert list_rewritten_shards(lambda: (cli.shards / "val-canoe.tar").write_bytes(b"truncated")) == {"val-canoe"}
    assert list_rewritten_shards(lambda: cli.build_levels(mutable_sources, "--keep-ancestors")) == set()
    # Every pool class must be searched for near-duplicates of the new test image.
    pool_stems = {path.stem for path in cli.shards.glob("pool-*.tar")}
    assert list_rewritten_shards(replace_image("images/violin/violin_03.png")) == {"test-violin", *pool_stems}

    (cli.shards / "pool-notes.tar").write_text("user file")
    shutil.rmtree(mutable_sources / "pool" / DOG)
    assert list_rewritten_shards(lambda: cli.build_levels(mutable_sources)) == set()
    assert not (cli.shards / f"pool-{DOG}.tar").exists()
    assert (cli.shards / "pool-notes.tar").read_text() == "user file"


def test_missing_pool_class_error_gives_a_working_rebuild_command(cli, mutable_sources):
    cli.build_levels(mutable_sources, "--max-prune", 0.5)
    shutil.rmtree(mutable_sources / "pool" / BASSET)
    message = cli.run_failing("shard", "--similarity", "wordnet")
    assert BASSET in message
    assert not cli.shards.exists()
    cli(*shlex.split(message.split("`")[1])[1:])
    assert json.loads((cli.manifests / "benchmark.json").read_text())["settings"]["max_prune"] == 0.5
    cli.shard()


def test_missing_or_stale_shard_error_gives_the_shard_command(cli, sources):
    cli.build_levels(sources)
    assert "auxbench shard" in cli.run_failing("train", *SMOKE_TRAIN_ARGS)
    cli.shard()
    (cli.shards / "train-banjo.tar").unlink()
    assert "train-banjo.tar" in (message := cli.run_failing("train", *SMOKE_TRAIN_ARGS))
    assert "auxbench shard --dataset toy" in message
    cli.build_levels(sources, "--keep-ancestors")
    assert "levels have changed" in cli.run_failing("train", *SMOKE_TRAIN_ARGS)


def test_unreadable_files_are_skipped_and_listed(cli, mutable_sources):
    jpeg = encode_image(make_image("truncated", size=(200, 200)), "JPEG")
    unreadable_files = {
        "empty.jpg": b"",
        "truncated.jpg": jpeg[: len(jpeg) // 2],
        "page.png": b"<html>",
        "notes.txt": b"x",
        "more/a.jpg": jpeg,
    }
    ignored_files = {".DS_Store": b"x", "._a.jpg": b"x", "Thumbs.db": b"x"}
    write_files(
        mutable_sources / "images" / "banjo",
        unreadable_files | ignored_files | {"a #1.v2 ñ.JPEG": encode_image(make_image("odd"))},
    )
    (mutable_sources / "images" / "banjo" / "link.jpg").symlink_to("nowhere")
    cli.build_levels(mutable_sources)
    assert "Files skipped: 6" in cli.shard().stderr
    reasons = cli.read_table("skipped").set_index("source").reason
    assert set(reasons.index) == {f"banjo/{name}" for name in [*unreadable_files, "link.jpg"]}
    assert "truncated" in reasons["banjo/truncated.jpg"]
    assert len(cli.read_pixels()["train", "banjo"]) == IMAGES_PER_CLASS + 1


def test_a_class_with_no_readable_image_fails_every_time(cli, mutable_sources):
    for path in (mutable_sources / "images" / "canoe").iterdir():
        path.write_bytes(b"junk")
    cli.build_levels(mutable_sources)
    for _ in range(2):
        assert "canoe has no usable image" in cli.run_failing("shard", "--similarity", "wordnet", "--workers", 1)


def test_invalid_source_paths_fail_before_any_shard_is_written(cli, sources, tmp_path):
    (directory := tmp_path / "empty").mkdir()
    assert "build-levels" in cli.run_failing("shard")
    cli("build-levels", "--dataset", "mini")
    assert "--images PATH" in cli.run_failing("shard")
    assert "does not exist" in cli.run_failing("shard", "--images", tmp_path / "nowhere", status=2)
    assert "no class with an image" in cli.run_failing("shard", "--images", directory)
    assert "lacks 100 of the classes of mini" in cli.run_failing("shard", "--images", sources / "images")
    tar_bytes = make_tar(make_class_files(DOG))
    with tarfile.open(fileobj=io.BytesIO(tar_bytes)) as archive:
        write_files(directory, {f"{DOG}.tar": tar_bytes[: archive.getmembers()[5].offset]})
    assert "the archive is truncated" in cli.run_failing("build-levels", "--dataset", "mini", "--aux", directory)
    assert not (cli.workspace / "shards").exists()


@pytest.mark.parametrize("size", [32, 84])
@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGB"), ("PNG", "P"), ("WEBP", "RGB")],
)
def test_an_image_of_the_target_size_is_stored_losslessly(size, image_format, mode):
    data = encode_image(make_image("any", size=(size, size)).convert(mode), image_format)
    np.testing.assert_array_equal(
        decode_image(prepare_image(data, size).encoded), Image.open(io.BytesIO(data)).convert("RGB")
    )


def test_a_large_image_is_centre_cropped_and_antialiased():
    image = make_image("photo", size=(1003, 750))
    encoded_image = prepare_image(encode_image(image, "JPEG", quality=95), 84).encoded
    expected = np.asarray(image.resize((84, 84), Image.Resampling.LANCZOS, (126.5, 0, 876.5, 750)), dtype=float)
    assert Image.open(io.BytesIO(encoded_image)).format == "JPEG"
    assert 10 * np.log10(255**2 / np.mean((decode_image(encoded_image) - expected) ** 2)) > 38


def test_transparent_16_bit_and_rotated_images_are_converted_correctly():
    def read_top_centre_pixel(image, image_format="PNG", **options):
        return decode_image(prepare_image(encode_image(image, image_format, **options), 32).encoded)[4, 16].tolist()

    assert read_top_centre_pixel(Image.new("RGBA", (50, 40), (9, 9, 9, 0))) == [255, 255, 255]
    assert read_top_centre_pixel(Image.new("I;16", (50, 40), 0x8000)) == [128, 128, 128]
    left_half_red = Image.new("RGB", (64, 64), "blue")
    left_half_red.paste("red", (0, 0, 32, 64))
    (rotate_clockwise_exif := Image.Exif())[0x0112] = 6
    assert read_top_centre_pixel(left_half_red, exif=rotate_clockwise_exif) == [255, 0, 0]


def test_repeating_a_complete_build_modifies_no_file(sharded):
    sharded.shard("--all")
    mtimes = {path: path.stat().st_mtime_ns for path in sharded.shards.glob("[!.]*")}
    sharded.shard("--all")
    assert mtimes == {path: path.stat().st_mtime_ns for path in sharded.shards.glob("[!.]*")}


def test_too_many_unreadable_images_fail_the_build(cli, mutable_sources):
    def corrupt_images(names, count):
        for name in names:
            for path in sorted((mutable_sources / "images" / name).iterdir())[:count]:
                path.write_bytes(b"junk")

    flags = ("shard", "--similarity", "wordnet", "--size", 32, "--workers", 1)
    cli.build_levels(mutable_sources)
    corrupt_images(["canoe"], 7)
    assert "Most images are unreadable in the val class canoe (7 of 12)" in cli.run_failing(*flags)
    assert not any(cli.shards.glob("pool-*"))
    assert len(cli.read_table("skipped")) == 7
    write_files(mutable_sources / "images" / "canoe", make_class_files("canoe"))
    corrupt_images(["banjo", "teapot", "violin", "beagle"], 3)
    assert "12 of the benchmark's 192 images are unreadable, which exceeds 5%" in cli.run_failing(*flags)
    assert "are incomplete" in cli.run_failing("train", *SMOKE_TRAIN_ARGS)
    assert cli.run_json(*flags, "--max-skipped", 0.1)["skipped"] == 12


def test_a_dry_run_estimates_the_remaining_work_and_writes_no_shard(cli, sources):
    flags = ("shard", "--similarity", "wordnet", "--size", 32, "--per-class", 9, "--workers", 1)
    cli.build_levels(sources)
    estimate = cli.run_json(*flags, "--dry-run")
    assert not cli.shards.exists()
    splits = cli.run_json(*flags)["splits"].values()
    assert estimate["images"] == sum(split["num_samples"] for split in splits)
    assert estimate["bytes"] == pytest.approx(sum(sum(split["shard_bytes"]) for split in splits), rel=0.25)
    assert estimate["seconds"] >= 0
    assert "0 classes, 0 images" in cli(*flags, "--dry-run").stdout
    (cli.shards / "train-banjo.tar").unlink()
    assert cli.run_json(*flags, "--dry-run")["images"] == IMAGES_PER_CLASS
