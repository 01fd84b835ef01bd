"""Tests of which results `report` shows, in which table and row, and beside which published accuracy."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from auxbench.report.results import format_results
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, SPLITS, WorkspaceCli, make_image

PUBLISHED_TASK = {"queries": 15, "target_images": 60_000, "benchmark": {"dataset": "cifar-fs", "size": 32}}


def read_rows(cli):
    return list(csv.DictReader(io.StringIO(cli("report", "--format", "csv").stdout)))


def read_titles(cli):
    return re.findall(r"### (.*)\. Accuracy in percent", cli("report", "--format", "markdown").stdout)


def merge_changes(content, changes):
    return content | {key: content[key] | value if isinstance(value, dict) else value for key, value in changes.items()}


def write_results(cli, content, *all_changes):
    """Writes a copy of `content` for each of `all_changes`."""
    (directory := cli.workspace / "results").mkdir(parents=True, exist_ok=True)
    for index, changes in enumerate(all_changes):
        (directory / f"copy-{index:08d}.json").write_text(json.dumps(merge_changes(content, changes)))


@pytest.fixture(scope="module")
def archived_once(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archived")
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version-1.zip", directory)
    return WorkspaceCli(directory)


@pytest.fixture
def archived(archived_once, tmp_path):
    return archived_once.copy_to(tmp_path / "archived")


@pytest.fixture
def masking_result(archived_once):
    [path] = archived_once.workspace.glob("results/*masking*")
    return json.loads(path.read_text())


@pytest.fixture
def evaluated(cli, mutable_sources):
    """A workspace with a result of `support-only` and one of `basic`, built from `mutable_sources`."""
    cli.build_levels(mutable_sources)
    cli.shard()
    cli("train", *SMOKE_TRAIN_ARGS, "--method", "basic", "--steps", 2)
    cli("eval", *SMOKE_EVAL_ARGS, "--shots", 1, "--method", "support-only", "--method", "basic")
    return cli


def test_released_results_are_current_and_reported_without_torch(archived):
    program = "import sys; from auxbench import cli; cli.main(standalone_mode=False); assert 'torch' not in sys.modules"
    arguments = archived.build_arguments(["report", "--format", "csv"])
    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)
    rows = list(csv.DictReader(io.StringIO(process.stdout)))
    assert [row["method"] for row in rows] == ["support-only", "basic", "masking", "meta-inc", "prior"]
    assert {row["title"] for row in rows} == {
        "toy, test classes, ancestors kept: 20 episodes, 5 ways, 4 queries per class, seed 0; 16-pixel images, "
        "wordnet similarity, up to 6 images per pool class"
    }
    assert "Omitted" not in process.stderr


@pytest.mark.slow
def test_evaluation_after_an_upgrade_supersedes_the_released_results(archived):
    records = archived.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 1, "--method", "basic", "--method", "masking")
    rows = {row["method"]: row for row in read_rows(archived)}
    assert len(read_rows(archived)) == 5 and {row["table"] for row in rows.values()} == {"1"}
    assert [rows[record["method"]]["file"] for record in records] == [record["file"] for record in records]
    assert "Omitted 2 results: the same evaluation has a later result." in archived("report", "--format", "csv").stderr
    comparison = archived.run_json("compare", "basic", "masking")
    assert [comparison[key]["file"] for key in ("first", "second")] == [record["file"] for record in records]


def test_results_of_every_episodic_protocol_are_current(archived):
    shutil.rmtree(archived.workspace / "results")
    all_flags = [
        "--method soft-kmeans --setting transductive --imbalance 2 --split val --seed 4",
        "--method soft-kmeans --setting semi --unlabelled 2 --ways 3 --distractors 1 --hard",
        "--method meta-inc --setting incremental-semi --queries 1 --ways 2 --unlabelled 1 --base-ratio 0.5",
    ]
    for flags in all_flags:
        archived("eval", *SMOKE_EVAL_ARGS, "--shots", 1, *flags.split())
    titles = read_titles(archived)
    assert len(titles) == 3 and all(title.endswith("images per pool class") for title in titles)


@pytest.mark.slow
def test_results_of_changed_images_are_omitted(evaluated, mutable_sources):
    def replace_images(*directories):
        for path in (path for directory in directories for path in directory.iterdir()):
            make_image(f"new {path.name}").save(path)
        evaluated.shard()

    make_image("new").save(mutable_sources / "images/beagle/beagle_00.png")
    assert "Omitted 2 results: source files have changed" in evaluated.run_failing("report")
    replace_images(mutable_sources / "images" / SPLITS["test"][0])
    assert "Omitted 2 results: the images of the episodes have changed." in evaluated.run_failing("report")
    [record] = evaluated.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 1, "--method", "basic")
    assert [row["file"] for row in read_rows(evaluated)] == [record["file"]]

    test_neighbours = evaluated.read_table("neighbours").query("level == 0 and rank <= 3")
    wnids_by_split = {
        split: set(test_neighbours[test_neighbours["name"].isin(names)]["wnid"]) for split, names in SPLITS.items()
    }
    replace_images(*(mutable_sources / "pool" / wnid for wnid in wnids_by_split["test"] - wnids_by_split["train"]))
    assert "Omitted 1 result: the pool's classes or images have changed." in evaluated.run_failing("report")

    replace_images(mutable_sources / "images" / SPLITS["train"][0])
    assert "Omitted 1 result: the backbone's training images have changed." in evaluated.run_failing("report")


@pytest.mark.slow
def test_results_of_an_earlier_image_size_keep_their_own_table(evaluated, mutable_sources):
    evaluated.shard("--size", 24)
    evaluated("train", *SMOKE_TRAIN_ARGS, "--no-aux", "--steps", 2)
    evaluated("eval", *SMOKE_EVAL_ARGS, "--shots", 1)
    shutil.rmtree(mutable_sources)  # deleted sources do not outdate a result
    assert [title.partition("; ")[2] for title in read_titles(evaluated)] == [
        "24-pixel images, wordnet similarity",
        "32-pixel images, wordnet similarity, earlier build",
    ]


def test_versions_of_a_custom_method_never_share_a_row(cli, masking_result):
    versions = [{"method": "own.py", "shots": shots, "fingerprints": {"code": str(shots) * 16}} for shots in (1, 5)]
    write_results(cli, masking_result, *versions)
    rows = [(row["shots"], row["as"].rpartition(", ")[2]) for row in read_rows(cli)]
    assert rows == [("1", "version 111111"), ("5", "version 555555")]
    assert cli("report", "--format", "markdown").stdout.count("| own.py") == 2


def test_releases_of_a_built_in_method_share_a_row(cli, masking_result):
    upgrade = {"version": "0.10.0", "fingerprints": {"code": "0" * 16}}
    write_results(cli, masking_result, upgrade | {"accuracy": 70.0}, upgrade | {"level": 1}, {}, {"shots": 5})
    rows = read_rows(cli)
    assert [(row["level"], row["shots"], row["accuracy"]) for row in rows] == [
        ("0", "1", "70.0"),
        ("0", "5", "26.25"),
        ("1", "1", "26.25"),
    ]
    assert len({(row["table"], row["as"]) for row in rows}) == 1


def test_each_option_value_has_a_row_and_supersedes_a_release_without_the_option(cli, masking_result):
    write_results(cli, masking_result, {}, *({"version": "0.2.0", "options": {"lam": lam}} for lam in (0.1, 1)))
    assert [row["as"].rpartition(", ")[2] for row in read_rows(cli)] == ["lam 0.1", "lam 1"]


def test_a_row_never_mixes_backbones(cli, masking_result):
    write_results(cli, masking_result, {}, {"shots": 5, "embedding": "embedding-other"})
    assert len({row["as"] for row in read_rows(cli)}) == 2


@pytest.mark.parametrize(
    ("changes", "expected_term"),
    [
        ({"benchmark": {"size": 80}}, "80-pixel images"),
        ({"benchmark": {"keep_copies": True}}, "copies kept"),
        ({"benchmark": {"stretch": True}}, "16-pixel stretched images"),
        ({"benchmark": {"max_prune": 0.05}}, "max prune 0.05"),
        ({"benchmark": {"min_images": 9}}, "benchmark min images 9"),
        ({"target_images": 191}, "191 images"),
        ({"replayed": "own.jsonl"}, "replayed from own.jsonl"),
        ({"fingerprints": {"benchmark": "a" * 16}}, "build aaaaaa"),
        ({"fingerprints": {"episodes": "a" * 16}}, "episode images"),
    ],
)
def test_titles_of_copied_results_say_what_differs(cli, masking_result, changes, expected_term):
    write_results(cli, masking_result, {}, changes)
    titles = {row["file"]: row["title"] for row in read_rows(cli)}
    assert len(set(titles.values())) == 2 and expected_term in titles["copy-00000001.json"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "81.87"),
        ({"level": 1}, "77.94"),
        ({"method": "basic", "shots": 5}, "85.27"),
        ({"seed": 3, "episodes": 2000}, "81.87"),
        ({"benchmark": {"max_prune": 0.05}}, "81.87"),
        ({"benchmark": {"max_prune": 0}, "level": 1}, ""),
        ({"benchmark": {"prune_ancestors": True}}, ""),
        ({"benchmark": {"keep_copies": True}}, ""),
        ({"benchmark": {"prune_by": "test"}}, ""),
        ({"benchmark": {"size": 84}}, ""),
        ({"target_images": 59_900}, ""),
        ({"target_images": 60_001}, ""),
        ({"hard": True}, ""),
        ({"imbalance": 2}, ""),
        ({"similarity": "random"}, ""),
        ({"replayed": "own.jsonl"}, ""),
        ({"queries": 4}, ""),
        ({"ways": 3}, ""),
        ({"split": "val"}, ""),
        ({"setting": "transductive"}, ""),
        ({"pretrained": True}, ""),
        ({"training": {"pseudo_shots": 5}}, ""),
        ({"training": {"pseudo_classes": "all"}}, ""),
        ({"training": {"no_helper": True}}, ""),
        ({"training": {"no_aux": True}, "method": "basic"}, ""),
        ({"training": {"backbone": "no aux"}, "method": "support-only"}, ""),
        ({"training": {"no_aux": True}, "method": "support-only"}, "69.12"),
    ],
)
def test_published_accuracy_is_shown_only_for_the_published_task(cli, masking_result, changes, expected):
    write_results(cli, merge_changes(masking_result, PUBLISHED_TASK), changes)
    assert read_rows(cli)[0]["published"] == expected


def test_eval_output_has_a_table_for_each_backbone(archived):
    records = [json.loads(path.read_text()) for path in sorted(archived.workspace.glob("results/*.json"))]
    heading, *sections = format_results(records, legend=False).split("\nBackbone: ")
    assert "These results use 2 different backbones" in heading
    methods = [set(re.findall(r"^([\w-]+) +0 ", section, re.MULTILINE)) for section in sections]
    assert methods == [{"basic", "masking", "prior", "support-only"}, {"meta-inc"}]
    other_level = merge_changes(records[0], {"level": 1, "embedding": "embedding-other"})
    assert "Backbone:" not in format_results([records[0], records[1], other_level])


@pytest.mark.parametrize(
    ("name", "expected_stem"),
    [
        ("my_method.py", "my_method_py"),
        (r"my\_method.py", "my_method_py"),
        ("my_method.py-level0-1shot", "my_method_py"),
        ("package.module:Own", "package_module_Own"),
        ("prior", "prior"),
        ("prior, level 0, 1-shot", "prior"),
        ("result 00000003", "inc-prior"),
    ],
)
def test_compare_accepts_a_name_as_a_table_shows_it(cli, masking_result, name, expected_stem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_method.py").touch()
    (directory := cli.workspace / "results").mkdir(parents=True)
    for index, method in enumerate(["my_method.py", "package.module:Own", "prior", "inc-prior"]):
        path = directory / f"toy-{re.sub(r'[.:]', '_', method)}-level0-1shot-{index:08d}.json"
        path.write_text(json.dumps(masking_result | {"method": method}))
    assert cli.run_json("compare", name, "inc-prior")["first"]["file"].startswith(f"toy-{expected_stem}-level0")
