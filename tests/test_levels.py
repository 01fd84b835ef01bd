"""Tests for pruning, `build-levels` and `why`."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.train_class_similarity import compute_first_pruning_levels
from auxbench.config.benchmark import RELEASES
from auxbench.datasets.specs import PSEUDO_SHOTS_DATASETS
from auxbench.datasets.tables import read_release_counts
from auxbench.taxonomy.pruning import Pruner
from auxbench.taxonomy.wordnet import load_wordnet
from auxbench.workspace import Workspace
from tests.helpers import (
    BASSET,
    BEAGLE,
    CHECKOUT,
    DALMATIAN,
    DOG,
    WorkspaceCli,
    make_class_files,
    make_tar,
    read_directory,
    write_files,
)

FALL11_WNIDS = list(read_release_counts("fall11"))


@pytest.mark.parametrize(
    ("dataset", "flags", "expected_counts"),
    [  # computed independently of this project
        ("mini", [], [11159, 10623, 8301, 4268]),
        ("tiered", [], [10795, 9475, 314, 288]),
        ("cifar-fs", [], [10770, 3639, 6, 0]),
        ("fc100", [], [10824, 9114, 3139, 0]),
        ("mini", ["--prune-by", "test"], [11191, 10864, 9058, 4295]),
        ("tiered", ["--prune-by", "test"], [10937, 10086, 314, 288]),
        ("cifar-fs", ["--prune-by", "test"], [10949, 4159, 14, 0]),
        ("fc100", ["--prune-by", "test"], [10949, 9497, 4618, 0]),
        ("cifar-fs", ["--max-prune", "0.05"], [10770, 8258, 5606, 5146]),
    ],
)
def test_allowed_class_counts_on_fall11(cli, dataset, flags, expected_counts):
    stdout = cli("build-levels", "--dataset", dataset, "--release", "fall11", "--keep-ancestors", *flags).stdout
    for level, count in enumerate(expected_counts):
        table = cli.read_table(f"level-{level}", dataset)
        assert (len(table), table.allowed.sum()) == (11221, count)
        assert (table.allowed == (table.pruned_by.map(len) == 0)).all()
        assert f"{count:,}" in stdout


def test_summary_reports_default_release_and_top_pruning_classes(cli):
    summary = cli.run_json("build-levels", "--dataset", "cifar-fs")
    assert (summary["settings"]["release"], summary["pool_classes"]) == ("winter21", 10450)
    pruned_counts = cli.read_table("level-1", "cifar-fs").pruned_by.explode().value_counts()
    assert [entry["removes"] for entry in summary["levels"][1]["remove_most"]] == pruned_counts.head(3).tolist()


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("dataset", PSEUDO_SHOTS_DATASETS)
@pytest.mark.parametrize("flags", [[], ["--keep-ancestors"]], ids=["default", "keep-ancestors"])
def test_published_manifests_equal_a_rebuild(cli, release, dataset, flags):
    name = f"{dataset}-keep-ancestors" if flags else dataset
    published_directory = CHECKOUT / "manifests" / "published" / release / name
    cli("build-levels", "--dataset", dataset, "--name", name, "--release", release, *flags)
    rebuilt_directory = cli.workspace / "manifests" / name
    assert read_directory(published_directory).keys() == read_directory(rebuilt_directory).keys()
    assert json.loads((published_directory / "benchmark.json").read_text()) == json.loads(
        (rebuilt_directory / "benchmark.json").read_text()
    )
    for path in published_directory.glob("*.parquet"):
        pd.testing.assert_frame_equal(pd.read_parquet(path), pd.read_parquet(rebuilt_directory / path.name))


@given(
    wnids=st.lists(st.sampled_from(FALL11_WNIDS), min_size=1, max_size=3),
    max_prune=st.sampled_from([None, 0.0, 0.02, 0.3]),
    prune_ancestors=st.booleans(),
)
def test_levels_are_nested_and_level_0_prunes_every_descendant(wnids, max_prune, prune_ancestors):
    ancestors = {ancestor for wnid in wnids for ancestor in load_wordnet().get_ancestor_distances(wnid)}
    pool = sorted({*FALL11_WNIDS[::20], *wnids, *ancestors})
    pruner = Pruner(pool, (), max_prune, prune_ancestors)
    masks = np.array([pruner.compute_pruned_mask(wnids, level) for level in range(4)])
    assert (masks[:-1] <= masks[1:]).all()
    descendants = {wnid for wnid in pool if load_wordnet().get_ancestor_distances(wnid).keys() & wnids}
    expected_pruned = descendants | ancestors if prune_ancestors else descendants
    assert masks[0].tolist() == [wnid in expected_pruned for wnid in pool]


@pytest.mark.parametrize("dataset", [*PSEUDO_SHOTS_DATASETS, "cub"])
def test_no_allowed_class_is_a_descendant_or_an_ancestor_of_a_held_out_class(cli, dataset):
    cli("build-levels", "--dataset", dataset)
    held_out = set(cli.read_table("classes", dataset).query("split != 'train'").wnids.explode())
    allowed = cli.read_table("level-0", dataset).query("allowed").wnid
    assert not [wnid for wnid in allowed if load_wordnet().get_ancestor_distances(wnid).keys() & held_out]
    assert set(allowed).isdisjoint(a for wnid in held_out for a in load_wordnet().get_ancestor_distances(wnid))


def test_ancestors_are_pruned_unless_kept(cli, sources):
    cli.build_levels(sources)
    assert cli.read_table("level-0").set_index("wnid").pruned_by[DOG].tolist() == ["beagle", "dalmatian"]
    cli.build_levels(sources, "--keep-ancestors")
    assert cli.read_table("level-0").set_index("wnid").allowed[[DOG, BASSET, BEAGLE]].tolist() == [True, True, False]
    assert "contradict" in cli.run_failing(
        "build-levels", "--dataset", "mini", "--keep-ancestors", "--prune-ancestors", status=2
    )


def test_prior_cannot_use_a_training_class_that_is_an_ancestor_of_a_test_class(cli):
    cli("build-levels", "--dataset", "cifar-fs")
    benchmark = Benchmark(Workspace(cli.workspace), "cifar-fs")
    classes = {target.name: target for target in benchmark.classes}
    levels = compute_first_pruning_levels(benchmark, [classes["girl"]], [classes["woman"], classes["apple"]])
    assert levels[0, 0] == 0 < levels[0, 1]


def test_aux_sources_merge_by_wnid_and_counts_update_when_a_source_changes(cli, tmp_path):
    directory_source = write_files(tmp_path / "a" / "train" / DOG / "images", make_class_files(DOG, 12)).parents[2]
    tar_source = write_files(
        tmp_path / "b", {f"{wnid}.tar": make_tar(make_class_files(wnid, 9)) for wnid in (DOG, BASSET)}
    )
    command = ("build-levels", "--dataset", "mini", "--aux", directory_source, "--aux", tar_source, "--aux", tar_source)
    cli(*command)
    assert cli.read_table("level-0", "mini")[["wnid", "images"]].values.tolist() == [[DOG, 21]]
    assert "Counting" not in cli(*command).stderr
    write_files(directory_source / "train" / DOG / "images", make_class_files(DOG, 14))
    cli(*command, "--min-images", 9)
    assert cli.read_table("level-0", "mini")[["wnid", "images"]].values.tolist() == [[DOG, 23], [BASSET, 9]]


def test_named_variant_does_not_overwrite_the_original_benchmark(cli):
    cli("build-levels", "--dataset", "mini")
    cli("build-levels", "--dataset", "mini", "--name", "old", "--release", "fall11")
    assert (len(cli.read_table("level-0", "mini")), len(cli.read_table("level-0", "old"))) == (10450, 11221)
    assert "Benchmark: old" in cli("why", DOG).stderr
    assert "Benchmark: mini" in cli("why", DOG, "--dataset", "mini").stderr


def test_dataset_flag_is_required_with_multiple_benchmarks_and_no_default(cli):
    for dataset in ("cifar-fs", "fc100"):
        cli("build-levels", "--dataset", dataset)
    (cli.workspace / "auxbench.toml").unlink()
    assert "cifar-fs, fc100. Select one with --dataset" in cli.run_failing("why", BEAGLE)


def test_why_reports_the_pruning_class_and_the_ancestor(sharded_once):
    rows = sharded_once.run_json("why", "basset")
    assert [row["allowed"] for row in rows] == [True, False, False, False]
    hound = "n02087551"
    reasons = [(reason["name"], reason["through"]) for reason in rows[1]["pruned_by"]]
    assert reasons == [("beagle", hound), ("dalmatian", DOG)]
    assert f"dalmatian ({DALMATIAN})" in sharded_once("why", DALMATIAN.upper()).stdout
    assert "is not in the pool" in sharded_once.run_failing("why", "n00001740")
    assert "dalmatian" in sharded_once.run_failing("why", "dalmatien", status=2)


@pytest.mark.slow
def test_output_bytes_are_independent_of_hash_seed_and_worker_count(sources, tmp_path):
    clis = [WorkspaceCli(tmp_path / name) for name in "ab"]
    for run_number, cli in enumerate(clis, 1):
        source_flags = ("--classes", sources / "classes.csv", "--images", sources / "images", "--aux", sources / "pool")
        for args in (
            ("build-levels", "--dataset", "toy", *source_flags, "--min-images", 2),
            ("shard", "--similarity", "wordnet", "--workers", run_number),
        ):
            process = cli.start_process(*args, env=os.environ | {"PYTHONHASHSEED": str(run_number)})
            assert process.wait() == 0, process.communicate()
    assert read_directory(clis[0].manifests) == read_directory(clis[1].manifests)
    assert read_directory(clis[0].shards) == read_directory(clis[1].shards)


@pytest.mark.parametrize(
    ("args", "forbidden_modules"),
    [(["--help"], {"torch", "numpy", "requests"}), (["build-levels", "--dataset", "fc100"], {"torch", "nltk"})],
)
def test_lightweight_commands_do_not_import_heavy_modules(tmp_path, args, forbidden_modules):
    script = f"import sys; from auxbench.cli import main; main({args}, standalone_mode=False); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not forbidden_modules & set(result.stdout.split())
