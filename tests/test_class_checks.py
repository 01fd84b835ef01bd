"""Tests for the checks of a custom benchmark's classes: overlap, split values and the size of the test split."""

import pytest

from tests.helpers import make_class_files, write_files


@pytest.fixture
def build_from_rows(cli, sources):
    def build(rows, *flags, header="name,split,wnid", status=0):
        write_files(cli.workspace, {"list.csv": "\n".join([header, *rows.split()]).encode()})
        inputs = ("--classes", cli.workspace / "list.csv", "--aux", sources / "pool", "--min-images", 2)
        return cli("build-levels", "--dataset", "toy", *inputs, *flags, status=status).stderr

    return build


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("lions,train lion,test", "lion (test) and lions (train) both name n02129165"),
        ("sofa,val couch,test", "couch (test) and sofa (val) both name n04256520"),
        ("n02129165,train lion,test", "both name n02129165"),
        ("lions,train,n02129165 lion,test,n02129165", "both name n02129165"),
        ("lions,test lion,test", "both name n02129165"),
        ("sooty_albatross,train,albatross.n.02 sooty_albatrosses,test,albatross.n.02", "both name n02058221"),
        ("dog,train beagle,test", "beagle (test) is a kind of dog (train)"),
        ("loewe,train,n02129165 leon,test,n02129165", "both name n02129165"),
        ("hund,train,n02084071 beagle,test", "beagle (test) is a kind of hund (train)"),
        ("crane,train bird,test", "crane (train) is a kind of bird (test)"),
        ("albatross,train sooty_albatross,test,albatross.n.02", "is a kind of albatross"),
    ],
)
def test_overlapping_classes_are_rejected(build_from_rows, cli, rows, expected_message):
    stderr = build_from_rows(rows, status=1)
    assert expected_message in stderr and "`wnid`" in stderr
    assert not cli.manifests.exists()


@pytest.mark.parametrize(
    "rows",
    [
        "cat,train,cat.n.01 caterpillar,test,caterpillar.n.01",
        "crane,train,n03126707 bird,test",
        "dog,train,poodle.n.01;pug.n.01 beagle,test",
        "dog,test beagle,test",
        "rex_1,test,dog.n.01 fido_2,test,dog.n.01 cup,train",
        "audi_a4,train,car.n.01 bmw_m3,val,car.n.01 fiat_500,test,car.n.01",
        "laysan_albatross,train,albatross.n.02 sooty_albatross,test,albatross.n.02",
        "person,train tiger,test plate,train beaver,test man,train seal,test bed,train couch,test",
    ],
)
def test_distinct_classes_are_accepted(build_from_rows, rows):
    build_from_rows(rows)


def test_keep_ancestors_accepts_subclasses_but_not_synonyms(build_from_rows):
    build_from_rows("dog,train beagle,test", "--keep-ancestors")
    assert "both name" in build_from_rows("lions,train lion,test", "--keep-ancestors", status=1)


def test_random_splits_keep_a_class_with_its_subclasses(build_from_rows, cli):
    names = "cup bee oak owl rose sock tank tent yak banjo canoe violin teapot lemon dog beagle poodle pug"
    logs = ""
    for seed in range(3):
        logs += build_from_rows(names, "--seed", seed, header="name")
        assert cli.read_table("classes").set_index("name").split[["dog", "beagle", "poodle", "pug"]].nunique() == 1
    assert "because it may overlap" in logs


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("name,split", "cup,train bee,dev oak,test"),
        ("name,usage", "cup,train bee,dev oak,test"),
        ("name,subset", "cup, bee,dev oak,"),
    ],
)
def test_unknown_split_value_is_rejected_under_any_header(build_from_rows, header, rows):
    assert "line 3: invalid split 'dev'" in build_from_rows(rows, header=header, status=1)


def test_label_column_with_the_vehicle_train_is_not_a_split_column(build_from_rows):
    rows = "n04468005,train cup,cup bee,bee oak,oak owl,owl yak,yak"
    assert "random splits" in build_from_rows(rows, header="name,title")


@pytest.mark.parametrize(
    ("extra_directory", "expected_message"),
    [("holdout/owl", "in none of them: owl"), ("test/cup", "several split directories: cup")],
)
def test_irregular_class_directory_does_not_discard_the_splits(cli, tmp_path, extra_directory, expected_message):
    for relative_path in ("train/cup", "train/bee", "test/oak", extra_directory):
        write_files(tmp_path / "images" / relative_path, make_class_files("any", 1))
    assert expected_message in cli.run_failing("build-levels", "--dataset", "toy", "--images", tmp_path / "images")


@pytest.mark.parametrize(
    ("train_name", "test_name", "has_class_list"),
    [("meta_train", "meta-test", False), ("base", "novel", False), ("train", "test", True)],
)
def test_split_directories_define_the_splits(cli, sources, tmp_path, train_name, test_name, has_class_list):
    expected_splits = {"cup": "test", "bee": "test", "oak": "test", "owl": "train"}
    for name, split in expected_splits.items():
        write_files(
            tmp_path / "images" / (test_name if split == "test" else train_name) / name, make_class_files(name, 1)
        )
    (tmp_path / "names.txt").write_text("\n".join(expected_splits))
    flags = ("--classes", tmp_path / "names.txt") if has_class_list else ()
    cli(
        "build-levels",
        "--dataset",
        "toy",
        "--images",
        tmp_path / "images",
        "--aux",
        sources / "pool",
        *flags,
        "--min-images",
        2,
    )
    assert cli.read_table("classes").set_index("name").split.to_dict() == expected_splits


def test_held_out_directory_is_not_discarded_when_the_others_share_classes(cli, tmp_path):
    for relative_path in ("train/cup", "train/bee", "val/cup", "val/bee", "test/oak"):
        write_files(tmp_path / "images" / relative_path, make_class_files("any", 1))
    message = cli.run_failing("build-levels", "--dataset", "toy", "--images", tmp_path / "images")
    assert "several split directories: bee, cup" in message


def test_named_pool_class_is_pruned_by_a_sense_that_is_not_physical(cli, tmp_path):
    for name in ("basketball", "cup"):
        write_files(tmp_path / "pool" / name, make_class_files(name, 2))
    (tmp_path / "list.csv").write_text("name,split\nsport,test\nbee,train")
    cli(
        "build-levels",
        "--dataset",
        "toy",
        "--classes",
        tmp_path / "list.csv",
        "--aux",
        tmp_path / "pool",
        "--min-images",
        2,
    )
    assert cli.read_table("level-0").set_index("name").allowed.to_dict() == {"basketball": False, "cup": True}


def test_small_test_split_is_reported_when_the_levels_are_built(build_from_rows, tmp_path):
    for name, image_count in {"cup": 3, "tulip": 6, "whale": 20}.items():
        write_files(tmp_path / "images" / name, make_class_files(name, image_count))
    stderr = build_from_rows("cup,train tulip,test whale,test", "--images", tmp_path / "images")
    assert "2 of the 5 classes" in stderr and "`eval --ways 2`" in stderr
    assert ": tulip (6 of 20 images). Add images, or pass `eval --queries 1`" in stderr
