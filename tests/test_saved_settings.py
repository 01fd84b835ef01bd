"""Tests for the settings that `build-levels` keeps between runs, and for the detection of changed inputs."""

import shutil

import pytest

from auxbench import api
from auxbench.benchmark.levels import find_changed_inputs
from auxbench.benchmark.manifests import Benchmark
from auxbench.pipeline.load import load_pipeline
from tests.helpers import DOG, make_class_files, read_directory, write_files

REBUILD = ("build-levels", "--dataset", "toy")


def find_change(cli):
    return find_changed_inputs(Benchmark(api.Workspace(cli.workspace), "toy"))


def test_omitted_flags_keep_their_values_until_reset(cli, sources):
    cli.build_levels(sources, "--seed", 3, "--max-prune", 0.5, "--prune-by", "test", "--keep-ancestors")
    expected_files = read_directory(cli.manifests)
    assert "Pass --prune-ancestors" in cli(*REBUILD).stderr
    assert read_directory(cli.manifests) == expected_files

    settings = cli.run_json(*REBUILD, "--prune-ancestors", "--reset", "max-prune", "--reset", "seed")["settings"]
    assert settings == {
        "dataset": "toy", "release": None, "min_images": 2, "max_prune": None, "prune_ancestors": True,
        "prune_by": "test", "seed": 0,
    }  # fmt: skip
    assert cli.run_json(*REBUILD, "--reset", "aux")["sources"] == ["winter21"]
    assert "requires --classes or --images" in cli.run_failing(*REBUILD, "--reset", "all", status=2)
    assert cli.run_json(*REBUILD, "--reset", "classes")["classes"] == {"train": 10, "val": 3, "test": 3}


def test_default_min_images_follows_the_pool(cli, tmp_path):
    pool = write_files(tmp_path / "pool" / DOG, make_class_files(DOG, 20)).parent
    assert api.build_levels(cli.workspace, dataset="fc100", release="fall11")["settings"]["min_images"] == 501
    assert api.build_levels(cli.workspace, dataset="fc100", aux=pool)["settings"]["min_images"] == 20
    assert api.build_levels(cli.workspace, dataset="fc100")["sources"] == [str(pool)]


def test_pool_is_kept_when_shard_is_given_another(cli, sources, tmp_path):
    cli.build_levels(sources)
    other_pool = write_files(tmp_path / "other" / DOG, make_class_files(DOG)).parent
    assert "missing" in cli.run_failing("shard", "--similarity", "wordnet", "--size", 16, "--aux", other_pool)
    assert cli.run_json(*REBUILD)["sources"] == [str(sources / "pool")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"keep_ancestors": True}, False),
        ({"prune_ancestors": True}, True),
        ({"prune_ancestors": False}, False),
    ],
)
def test_api_accepts_both_ancestor_keywords(cli, sources, options, expected):
    inputs = {"classes": sources / "classes.csv", "aux": sources / "pool", "min_images": 2}
    metadata = api.build_levels(cli.workspace, dataset="toy", **inputs, **options)
    assert metadata["settings"]["prune_ancestors"] is expected


def test_paper_pipeline_keeps_ancestors_unless_overridden(tmp_path):
    for changes, expected in [([], False), (["prune-ancestors=true"], True), (["keep_ancestors=false"], True)]:
        experiments = load_pipeline("paper-mini", changes, tmp_path).experiments
        assert {experiment.data.levels.is_pruning_ancestors for experiment in experiments} == {expected}


@pytest.mark.slow
def test_pipeline_ignores_saved_settings_and_sweeps_a_repeated_option(cli, sources, tmp_path):
    cli.build_levels(sources, "--keep-ancestors", "--max-prune", 0.5)
    (pipeline := tmp_path / "sweep.toml").write_text(f"""
        dataset = "toy"
        classes = '{sources / "classes.csv"}'
        images = '{sources / "images"}'
        aux = '{sources / "pool"}'
        min-images = 2
        size = 16
        similarity = "wordnet"
        shots = 1
        train = {{ preset = "smoke", steps = 2, no-aux = true }}
        [eval]
        method = "tim"
        setting = "transductive"
        episodes = 2
        queries = 2
        option = ["tim-steps=1", "tim-rate=1e-5", "TIM_steps=2"]
    """)
    records = cli.run_json("run", pipeline)
    assert [(record["options"]["tim-steps"], record["options"]["tim-rate"]) for record in records] == [
        (1, 1e-5),
        (2, 1e-5),
    ]
    assert [record["swept"] for record in records] == [{"eval.option.tim-steps": steps} for steps in (1, 2)]
    assert len({record["file"] for record in records}) == 2
    settings = Benchmark(api.Workspace(cli.workspace), "toy").metadata["settings"]
    assert (settings["prune_ancestors"], settings["max_prune"]) == (True, None)


def test_repeated_option_flag_is_rejected(cli):
    message = cli.run_failing("eval", "--option", "tim-steps=1", "--option", "TIM_steps=2", status=2)
    assert "--option tim-steps is repeated, with the values 1 and 2" in message


def test_edited_class_list_and_new_pool_class_are_detected(cli, mutable_sources):
    write_files(mutable_sources / "pool" / "lemon", make_class_files("lemon", 1))
    cli.build_levels(mutable_sources)
    class_file = mutable_sources / "classes.csv"
    class_file.write_text(class_file.read_text() + "# a comment\n")
    assert find_change(cli) is None

    class_file.write_text(class_file.read_text().replace("banjo,train", "banjo,test"))
    assert find_change(cli).endswith("classes: banjo.")
    cli(*REBUILD)
    write_files(mutable_sources / "pool" / "lemon", make_class_files("lemon", 2))
    assert find_change(cli).endswith("has new classes: lemon.")
    cli(*REBUILD)
    assert find_change(cli) is None
    shutil.rmtree(mutable_sources)
    assert find_change(cli) is None


def test_added_and_moved_class_directories_are_detected(cli, sources, tmp_path):
    images = tmp_path / "images"
    for relative_path in ("train/teapot", "train/banjo", "test/beagle"):
        write_files(images / relative_path, make_class_files("any", 1))
    cli(*REBUILD, "--images", images, "--aux", sources / "pool", "--min-images", 2)
    assert find_change(cli) is None
    (images / "train" / "banjo").rename(images / "test" / "banjo")
    assert find_change(cli).endswith("in another split: banjo.")
    (images / "test" / "banjo").rename(images / "test" / "violin")
    assert find_change(cli).endswith("new classes: violin.")
    shutil.rmtree(images / "test")
    assert find_change(cli) is None
