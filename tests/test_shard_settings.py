"""The settings that `shard` keeps between runs, and what it records and retries of the files that it skips."""

import os
import shlex
import shutil

import pytest
from PIL import Image

from auxbench import api
from auxbench.runtime.parallel import WorkerPool
from auxbench.shards.near_duplicates.index import DuplicateIndex
from auxbench.shards.near_duplicates.thumbnails import Thumbnails, reduce_views
from auxbench.sources.tree import DiskFile
from auxbench.taxonomy.names import resolve_synsets
from tests.helpers import BASSET, IMAGES_PER_CLASS, make_class_files, make_image, read_directory, write_files

pytestmark = pytest.mark.usefixtures("inline_workers")


@pytest.fixture
def inline_workers(monkeypatch):
    """Runs shard jobs in the test's process, so that they see its patches."""
    monkeypatch.setattr(WorkerPool, "map_unordered", lambda _, function, tasks: map(function, tasks))


def read_settings(cli, *flags):
    settings = cli.run_json("shard", *flags)["settings"]
    return settings["size"], settings["per_class"], settings["keep_copies"]


def make_faint_image(position):
    image = Image.new("RGB", (32, 32), (3, 3, 3))
    image.putpixel(position, (4, 3, 3))
    return image


@pytest.mark.slow
def test_omitted_flags_keep_their_values_until_reset(cli, sources):
    cli.build_levels(sources)
    cli.shard("--per-class", 2, "--keep-copies")
    expected_files = read_directory(cli.shards)
    assert cli.run_json("shard", "--dry-run")["classes"] == 0
    messages = cli("shard").stderr
    assert "--size 32 --per-class 2 --keep-copies" in messages
    assert "Pass --drop-copies" in messages
    assert read_directory(cli.shards) == expected_files

    assert read_settings(cli, "--drop-copies") == (32, 2, False)
    assert read_settings(cli, "--reset", "size") == (84, 2, False)
    assert read_settings(cli, "--reset", "all", "--size", 16) == (16, 600, False)
    assert "contradict" in cli.run_failing("shard", "--keep-copies", "--drop-copies", status=2)


@pytest.mark.parametrize("record", ["_info.json", "auxbench.toml"])
def test_api_reads_the_settings_from_either_record(sharded, record):
    state_path = sharded.workspace / "auxbench.toml"
    if record == "_info.json":  # as in a workspace of 0.2.0
        state_path.write_text(state_path.read_text().partition("[shard.toy]")[0])
    else:  # as after an interruption
        (sharded.shards / "_info.json").unlink()
    assert api.shard(sharded.workspace)["settings"] == {"size": 32, "per_class": 600, "keep_copies": False}


def test_audit_prints_the_command_that_drops_copies(cli, mutable_sources):
    make_image("violin").save(mutable_sources / "images" / "teapot" / "copy.png")
    cli.build_levels(mutable_sources)
    cli.shard("--per-class", 2, "--keep-copies")
    (command,) = (check["command"] for check in cli.run_json("audit", status=1)["checks"] if check["status"] == "leak")
    metadata = cli.run_json(*shlex.split(command)[1:])
    assert metadata["settings"] == {"size": 32, "per_class": 2, "keep_copies": False}
    assert metadata["target_copies"] == {"excluded": 1, "kept": 0}


@pytest.mark.slow
def test_pipeline_ignores_saved_settings(cli, sources, tmp_path):
    cli.build_levels(sources)
    cli.shard("--per-class", 2, "--keep-copies")
    (pipeline := tmp_path / "pipeline.toml").write_text(f"""
        dataset = "toy"
        classes = '{sources / "classes.csv"}'
        aux = '{sources / "pool"}'
        min-images = 2
        size = 16
        eval.ways = 6
    """)
    assert "6" in cli.run_failing("run", pipeline)  # there are five test classes, so it stops before training
    assert read_settings(cli) == (16, 600, False)


def test_unused_entries_are_listed_and_logged_once_and_status_sees_a_new_class(cli, mutable_sources):
    images, pool = mutable_sources / "images", mutable_sources / "pool"
    write_files(mutable_sources, {"images/README.txt": b"text", "pool/LICENSE": b"text"})
    flags = ("--dataset", "toy", "--images", images, "--aux", pool, "--min-images", 2)
    assert cli("build-levels", *flags).stderr.count("Skipped in") == 2
    assert cli.shard("--per-class", 2, "--max-skipped", 0).stderr.count("Skipped in") == 2
    expected_rows = [["", "", "README.txt", "not an image"], ["pool", "", "LICENSE", "not an image"]]
    assert cli.read_table("skipped").to_numpy().tolist() == expected_rows
    for arguments in (["status"], ["episodes", "--ways", 2, "--queries", 1, "--episodes", 2]):
        assert "Skipped in" not in cli(*arguments).stderr

    (pool / "LICENSE").unlink()
    assert cli.run_json("shard")["skipped"] == 1
    shutil.copytree(images / "banjo", images / "lemon")
    status = cli.run_json("status")
    assert status["benchmarks"]["toy"][0]["detail"].endswith("has new classes: lemon.")
    assert status["next"].startswith("auxbench build-levels --dataset toy")


def test_denied_file_is_read_once_it_is_readable(cli, mutable_sources, monkeypatch):
    (path := mutable_sources / "images" / "banjo" / "banjo_00.png").chmod(0o600)
    denied_path, read_file, check_access = str(path), DiskFile.read, os.access

    def read_permitted_file(file):
        if file.path == denied_path:
            raise PermissionError
        return read_file(file)

    cli.build_levels(mutable_sources)
    with monkeypatch.context() as patch:  # root can read a file of any mode
        patch.setattr(DiskFile, "read", read_permitted_file)
        patch.setattr(os, "access", lambda entry, mode: os.fspath(entry) != denied_path and check_access(entry, mode))
        cli.shard("--per-class", 2)
        assert cli.read_table("skipped").reason.tolist() == ["permission denied"]
        assert "Sharding" not in cli("shard").stderr
    assert cli.run_json("shard")["splits"]["train"]["shard_lengths"] == [IMAGES_PER_CLASS] * 6


def test_identical_images_match_unless_they_are_uniform():
    images = [make_faint_image((0, 0)), make_faint_image((9, 9)), Image.new("RGB", (32, 32), (200, 0, 0))]
    thumbnails = Thumbnails.from_views([reduce_views([image]) for image in images])
    assert DuplicateIndex.from_thumbnails(thumbnails).find_matches(thumbnails) == [(1, 1, 1), (0, 0, 1)]
    index = DuplicateIndex.from_thumbnails(Thumbnails.concatenate([thumbnails] * 2))
    assert sorted(index.find_internal_matches(0, len(index.pixels))) == [(3, 0, 1), (4, 1, 1)]


def test_exact_copies_of_a_faint_test_image_are_excluded(cli, mutable_sources):
    for directory in ("images/violin", "images/teapot", f"pool/{BASSET}"):
        make_faint_image((0, 0)).save(mutable_sources / directory / "a.png")
    cli.build_levels(mutable_sources)
    cli.shard("--per-class", 2, "--all")
    assert cli.read_table("copies")[["source", "original_source", "kept"]].to_numpy().tolist() == [
        [f"{BASSET}/a.png", "violin/a.png", False],
        ["teapot/a.png", "violin/a.png", False],
    ]


def test_aquarium_fish_resolves_to_the_synsets_of_cifar(cli, tmp_path):
    assert resolve_synsets("aquarium_fish") == ("n01443537", "n01448594", "n02585872")
    pool = write_files(tmp_path / "pool" / "aquarium_fish", make_class_files("fish", 20)).parent
    metadata = api.build_levels(cli.workspace, dataset="fc100", aux=pool)
    assert metadata["named_pool_classes"]["aquarium_fish"][0] == "n01443537"
    assert not metadata["class_overlap_checked"]
