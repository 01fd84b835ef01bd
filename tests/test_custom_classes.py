"""Tests for custom benchmarks: class files, class directories and pools that are named by words."""

import pytest

from tests.helpers import BEAGLE, DALMATIAN, SPLITS, make_class_files, read_directory, write_files

CLASS_CSV = "name,split,wnid\ngolden_retriever,test,\nwolves,val,\ncrane,train,n02012849\nn01443537,train,\n"
GOLDEN_RETRIEVER, TIMBER_WOLF, WOLF = "n02099601", "n02114367", "n02114100"
CRANE_BIRD, CRANE_MACHINE = "n02012849", "n03126707"


def build_from_class_file(cli, content, *flags, status=0):
    directory = write_files(cli.workspace, {"list.csv": content.encode() if isinstance(content, str) else content})
    return cli("build-levels", "--dataset", "toy", "--classes", directory / "list.csv", *flags, status=status)


def test_names_resolve_to_synsets_and_senses_are_logged(cli):
    stderr = build_from_class_file(cli, CLASS_CSV).stderr
    wnids = cli.read_table("classes").set_index("name").wnids.map(list)
    assert (wnids["golden_retriever"], wnids["crane"], wnids["n01443537"]) == (
        [GOLDEN_RETRIEVER],
        [CRANE_BIRD],
        ["n01443537"],
    )
    assert WOLF in wnids["wolves"]
    assert f"{CRANE_BIRD} crane (wading bird)" in stderr
    assert cli.read_table("level-0").set_index("wnid").pruned_by[TIMBER_WOLF].tolist() == ["wolves"]


@pytest.mark.parametrize(
    "content",
    [
        CLASS_CSV.replace(",", ";"),
        CLASS_CSV.replace(",", "\t"),
        "\ufeff" + CLASS_CSV.replace("\n", "\r\n"),
        CLASS_CSV.upper(),
        CLASS_CSV.replace(",", " , ").replace("golden_retriever", '"Golden  Retriever"'),
        CLASS_CSV.replace("\n", "\n,,\n\n"),
        "Animals, second try;;\n\n" + CLASS_CSV.replace(",", ";"),
        "sep=;\n" + CLASS_CSV.replace(",", ";").replace("val", "Validation"),
        "".join(f",{line},note\n" for line in CLASS_CSV.splitlines()),
        "\n".join([CLASS_CSV.splitlines()[0], *reversed(CLASS_CSV.splitlines()[1:])]),
        CLASS_CSV.replace(CRANE_BIRD, "crane.n.05"),
        CLASS_CSV.replace(",\n", ",NA\n"),
        CLASS_CSV.replace("name,split", "Class Name,Subset"),
        "".join(f"#{number or ''},{line}\n" for number, line in enumerate(CLASS_CSV.splitlines())),
        "# as of May, name, split\n" + CLASS_CSV + "# fox,test,\n",
    ],
)
def test_spreadsheet_export_variants_produce_identical_manifests(cli, content):
    build_from_class_file(cli, CLASS_CSV)
    expected_files = read_directory(cli.manifests)
    build_from_class_file(cli, content)
    assert read_directory(cli.manifests) == expected_files


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("golden retreiver\nbeagle\n", f"golden_retriever ({GOLDEN_RETRIEVER})"),
        ("Laysan Albatross\n", "did you mean albatross"),
        ("name,wnid\ndog,n99999999\n", "n99999999"),
        ("name,split\ndog,test\ncat,tset\n", "line 3: invalid split 'tset'"),
        ("name,split\ndog,test\ncat,\n", "line 3: missing split"),
        ("name,split\ndog,test\nDog,train\n", "lines 2 and 3"),
        ("name,split\ndog,train\n", "no test class"),
        ("animal,split\ndog,test\n", "`name` column"),
        ("name,wnid\ndog,unknown\n", "line 2: invalid wnid 'unknown'"),
        ("Animals\ndog\ncat\nwolf\n", "If it is a title"),
        ("\n\n", "contains no classes"),
        (CLASS_CSV.encode("utf-16"), "UTF-8"),
        ("dog\n" * 3_000_000, "too large"),
    ],
    ids=range(13),
)
def test_invalid_class_file_is_rejected_with_the_cause(cli, content, expected_message):
    assert expected_message in build_from_class_file(cli, content, status=1).stderr
    assert not cli.manifests.exists()


def test_seed_determines_the_splits_if_none_are_specified(cli):
    names = [name for names in SPLITS.values() for name in names]
    names += ["cup", "bee", "oak", "owl", "rose", "sock", "tank", "tent", "yak"]
    build_from_class_file(cli, "\n".join(names))
    initial_classes = cli.read_table("classes")
    assert initial_classes.split.value_counts().to_dict() == {"train": 16, "test": 5, "val": 4}
    assert "random splits with --seed 0" in build_from_class_file(cli, "\n".join(["Label", *reversed(names)])).stderr
    assert cli.read_table("classes").name.tolist() == initial_classes.name.tolist()
    build_from_class_file(cli, "\n".join(names), "--seed", 1)
    assert cli.read_table("classes").name.tolist() != initial_classes.name.tolist()


def test_classes_and_splits_are_inferred_from_directories(cli, tmp_path):
    for relative_path in ("train/Teapot", "val/n02110341-Dalmatian", "test/007.Beagles"):
        write_files(tmp_path / "photos" / relative_path, make_class_files("any", 1))
    cli("build-levels", "--dataset", "toy", "--images", tmp_path / "photos")
    classes = cli.read_table("classes")
    assert classes[["name", "split"]].values.tolist() == [["teapot", "train"], [DALMATIAN, "val"], ["beagles", "test"]]
    assert classes.wnids[2].tolist() == [BEAGLE]


def test_pool_named_by_words_is_pruned_by_every_sense_and_can_be_sharded(cli, tmp_path):
    for name in ("Crane", "Timber Wolves", "teapot"):
        write_files(tmp_path / "pool" / name, make_class_files(name, 3))
    for name in ("wading_bird", "cup"):
        write_files(tmp_path / "images" / name, make_class_files(name, 3))
    stderr = build_from_class_file(
        cli, "name,split\nwading bird,test\ncup,train\n", "--aux", tmp_path / "pool", "--min-images", 1
    ).stderr
    pool = cli.read_table("level-0").set_index("wnid")
    assert f"crane: {CRANE_MACHINE}" in stderr
    assert (pool.allowed[CRANE_MACHINE], pool.allowed[TIMBER_WOLF]) == (False, True)
    cli.shard("--images", tmp_path / "images")
    assert cli.read_table("index").query("name == @TIMBER_WOLF").source.str.startswith("Timber Wolves/").sum() == 3

    write_files(tmp_path / "pool" / "teapoot", make_class_files("misspelled", 1))
    assert "did you mean teapot" in build_from_class_file(cli, CLASS_CSV, "--aux", tmp_path / "pool", status=1).stderr


def test_train_and_test_directories_define_splits_without_val(cli, tmp_path):
    splits = {"teapot": "train", "beagle": "test", "cup": "test"}
    for name, split in splits.items():
        write_files(tmp_path / "photos" / split / name, make_class_files(name, 1))
    cli("build-levels", "--dataset", "toy", "--images", tmp_path / "photos")
    assert cli.read_table("classes").set_index("name").split.to_dict() == splits


def test_two_classes_that_match_one_directory_are_rejected(cli, sources):
    build_from_class_file(
        cli,
        f"name,split,wnid\nhound,test,{BEAGLE}\nsnoopy,test,{BEAGLE}\n",
        "--aux",
        sources / "pool",
        "--min-images",
        1,
    )
    images = write_files(cli.workspace / "images" / BEAGLE, make_class_files(BEAGLE, 3)).parent
    assert "both match" in cli.run_failing("shard", "--similarity", "wordnet", "--images", images)


def test_name_that_ends_in_its_superclass_resolves_to_that_sense(cli):
    build_from_class_file(cli, "name,split\nmaple tree,test\ncrane bird,train\n")
    assert cli.read_table("classes").wnids.map(list).tolist() == [[CRANE_BIRD], ["n12752205"]]
