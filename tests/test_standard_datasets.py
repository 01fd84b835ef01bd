"""The `cub` and `omniglot` benchmarks, and custom benchmarks with those names."""

import io
import zipfile

import pytest

from auxbench.benchmark.manifests import Benchmark
from auxbench.benchmark.target_classes import load_standard_classes
from auxbench.benchmark.targets import find_target_sources
from auxbench.datasets.tables import read_class_rows
from auxbench.errors import AuxbenchError
from auxbench.sources.scan import scan_sources
from auxbench.workspace import Workspace
from tests.helpers import encode_image, make_image, write_files

OMNIGLOT_PATHS = {
    "japanese_(katakana)_character01": "images_background/Japanese_(katakana)/character01",
    "aurek_besh_character01": "images_evaluation/Aurek-Besh/character01",
    "aurek_besh_character02": "images_evaluation/Aurek-Besh/character02",
}


def read_splits(dataset):
    return {row["name"]: row["split"] for row in read_class_rows(dataset)}


def test_cub_has_the_split_of_chen_et_al(cli):
    assert cli.run_json("build-levels", "--dataset", "cub", "--no-aux")["classes"] == {
        "train": 100,
        "val": 50,
        "test": 50,
    }
    classes_1_to_4 = ["black_footed_albatross", "laysan_albatross", "sooty_albatross", "groove_billed_ani"]
    assert [read_splits("cub")[name] for name in classes_1_to_4] == ["train", "val", "train", "test"]


def test_cub_prunes_pool_classes_that_show_its_birds_from_other_branches(cli):
    cli("build-levels", "--dataset", "cub", "--release", "fall11", "--min-images", 1)
    level = cli.read_table("level-0", "cub").set_index("name")
    assert "fox_sparrow" in level.pruned_by["New World sparrow"]
    assert len(level.pruned_by["songbird"]) == 100
    assert not level.allowed[["drake", "dickeybird", "bird"]].any()
    assert level.allowed[["ostrich", "toucan"]].all()


def test_omniglot_has_the_split_of_vinyals_et_al_and_no_pool(cli):
    summary = cli.run_json("build-levels", "--dataset", "omniglot")
    assert summary["classes"] == {"train": 1028, "val": 172, "test": 423}
    assert (summary["image_size"], summary["pool_classes"]) == (28, 0)
    assert [read_splits("omniglot")[f"gurmukhi_character{number}"] for number in (41, 42)] == ["train", "test"]
    assert "not in WordNet" in cli.run_failing("build-levels", "--dataset", "omniglot", "--release", "fall11", status=2)


def make_zip(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


@pytest.mark.parametrize("layout", ["directories", "zip files", "both", "alphabets"])
def test_omniglot_characters_are_named_after_their_alphabet(tmp_path, layout):
    files = {
        f"{path}/{index}.png": encode_image(make_image(path, index))
        for path in OMNIGLOT_PATHS.values()
        for index in range(2)
    }
    archives = {
        f"{part}.zip": make_zip({name: data for name, data in files.items() if name.startswith(part)})
        for part in ("images_background", "images_evaluation")
    }
    merged = {name.partition("/")[2]: data for name, data in files.items()}
    write_files(
        tmp_path, {"directories": files, "zip files": archives, "both": files | archives, "alphabets": merged}[layout]
    )
    classes = [target for target in load_standard_classes("omniglot") if target.name in OMNIGLOT_PATHS]
    source_index = find_target_sources(tmp_path, classes, "omniglot")
    assert {name: [source.count_images() for source in sources] for name, sources in source_index.items()} == {
        name: [2] for name in OMNIGLOT_PATHS
    }
    assert all(OMNIGLOT_PATHS[name].endswith(sources[0].relative_path) for name, sources in source_index.items())
    assert len(source_index.unused_entries) == (2 if layout == "both" else 0)


def test_character_directories_of_other_sources_keep_their_names(tmp_path):
    write_files(tmp_path, {f"greek/character0{number}/0.png": encode_image(make_image("greek")) for number in (1, 2)})
    assert list(scan_sources([tmp_path], "--images")) == ["character01", "character02"]


@pytest.mark.parametrize("dataset", ["cub", "omniglot"])
def test_a_custom_benchmark_with_a_new_standard_name_stays_custom(cli, sources, dataset):
    arguments = ("build-levels", "--dataset", dataset, "--no-aux")
    first = cli.run_json(*arguments, "--classes", sources / "classes.csv", "--images", sources / "images")
    assert (first["classes"], first["image_size"]) == ({"train": 6, "val": 5, "test": 5}, 84)
    assert cli.run_json(*arguments)["fingerprint"] == first["fingerprint"]
    assert "custom benchmark" in cli(*arguments, "--reset", "classes", "--images", sources / "images").stderr
    assert Benchmark(Workspace(cli.workspace), dataset).spec.published_image_count is None
    assert cli.run_json(*arguments)["classes"]["test"] < 6  # from the saved --images alone
    assert cli.run_json(*arguments, "--name", "published-split")["classes"]["test"] >= 50
    assert cli.run_json(*arguments, "--reset", "all")["classes"]["test"] >= 50


def test_other_images_under_a_standard_name_are_rejected_with_the_remedy(sources):
    with pytest.raises(AuxbenchError, match="another --dataset name"):
        find_target_sources(sources / "images", load_standard_classes("cub"), "cub")
