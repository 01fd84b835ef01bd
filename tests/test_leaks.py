"""The exclusion of near-duplicates from the pool, and `audit`."""

import pytest
from PIL import ImageOps

from tests.helpers import (
    BASSET,
    DOG,
    IMAGES_PER_CLASS,
    SMOKE_TRAIN_ARGS,
    encode_image,
    make_class_files,
    make_image,
    write_files,
)


@pytest.fixture
def sources_with_duplicates(mutable_sources):
    """Sources whose pool has near-duplicates of four held-out images and of one training image."""
    stretched_original = make_image("a wide photo", size=(400, 300))
    cropped_original = make_image("another", size=(400, 300))
    stretched_original.resize((32, 32)).save(mutable_sources / "images" / "beagle" / "stretched.png")
    ImageOps.fit(cropped_original, (32, 32)).save(mutable_sources / "images" / "canoe" / "cropped.png")
    duplicate_files = {
        "a_exact.png": encode_image(make_image("violin", 0)),
        "a_small.jpg": encode_image(make_image("violin", 1).resize((24, 24)), "JPEG", quality=60),
        "a_unstretched.jpg": encode_image(stretched_original, "JPEG"),
        "a_uncropped.jpg": encode_image(cropped_original, "JPEG"),
        "a_training.png": encode_image(make_image("banjo", 0)),
    }
    write_files(mutable_sources / "pool" / BASSET, duplicate_files)
    return mutable_sources


def test_near_duplicates_of_held_out_images_are_excluded_and_listed(cli, sources_with_duplicates):
    cli.build_levels(sources_with_duplicates)
    cli.shard("--per-class", 10)
    report = cli.run_json("audit")
    originals = {row["source"].partition("/")[2]: row["original_source"] for row in report["pool_copies"]}
    assert originals == {
        "a_exact.png": "violin/violin_00.png",
        "a_small.jpg": "violin/violin_01.png",
        "a_unstretched.jpg": "beagle/stretched.png",
        "a_uncropped.jpg": "canoe/cropped.png",
    }
    source_names = cli.read_table("index").query("name == @BASSET").source
    assert len(source_names) == 10
    assert source_names[source_names.str.contains("/a_")].tolist() == [f"{BASSET}/a_training.png"]
    assert f"{BASSET}/a_small.jpg" in cli("audit").stdout


def test_keep_copies_fails_the_audit(cli, sources_with_duplicates):
    cli.build_levels(sources_with_duplicates)
    cli.shard("--keep-copies")
    assert len(cli.read_pixels()["pool", BASSET]) == IMAGES_PER_CLASS + 5
    assert [duplicate["kept"] for duplicate in cli.run_json("audit", status=1)["pool_copies"]] == [True] * 4


def test_a_pool_class_with_only_near_duplicates_is_empty(cli, mutable_sources):
    files = zip(sorted((mutable_sources / "pool" / DOG).iterdir()), make_class_files("violin").values(), strict=True)
    write_files(mutable_sources, dict(files))
    cli.build_levels(mutable_sources)
    cli.shard("--all")
    assert ("pool", DOG) not in cli.read_pixels()
    cli("train", *SMOKE_TRAIN_ARGS, "--pseudo-classes", "all")


def test_audit_reports_wordnet_findings_without_shards(cli, sources):
    cli.build_levels(sources, "--keep-ancestors")
    report = cli.run_json("audit")
    assert report["pool_copies"] is None
    levels = {row["test_class"]: row["levels"] for row in report["ancestors_in_pool"] if row["wnid"] == DOG}
    assert levels == {"dalmatian": [0], "beagle": [0, 1, 2]}
    # Carnivore is three edges above dalmatian (via dog and canine), and is also an ancestor of cheetah.
    assert {"name": "cheetah", "from_level": 3, "pruned_by": ["dalmatian"]} in report["training_classes_pruned"]
    means = [row["mean"] for row in report["distances"] if row["allowed"]]
    assert (report["distances"][0]["least"], means) == (1, sorted(means))
    assert "Leakage: ancestors of test classes.\nNot checked: held-out copies in the pool;" in cli("audit").stdout
    cli.build_levels(sources, "--prune-ancestors")
    assert cli.run_json("audit")["ancestors_in_pool"] == []
