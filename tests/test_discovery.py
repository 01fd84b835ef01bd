"""Finding classes and images: label tables, file names, class names, content detection and skipped entries."""

import io
import json
import pickle
import tarfile
import tracemalloc
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from auxbench import api
from auxbench.errors import AuxbenchError
from auxbench.sources.class_source import normalize_class_name
from auxbench.sources.extraction import extract_deferred_sources
from auxbench.sources.scan import scan_sources
from tests.helpers import DOG, encode_image, make_class_files, make_image, make_tar, write_files
from tests.test_layouts import LAYOUT_FACTORIES, SPLIT_BY_WNID, make_ren_tiered, make_zip, write_source

IMAGES = [encode_image(make_image("any", index)) for index in range(8)]
EXPECTED_IMAGES = {"cat": [0, 1], "dog": [2]}


def make_files(*paths):
    return dict(zip(paths, IMAGES, strict=False))


def scan_images(path):
    """Returns the indices in `IMAGES` of the files of each class."""
    return {
        name: sorted(IMAGES.index(file.read()) for source in sources for file in source.list_contents().values())
        for name, sources in scan_sources([path], "--images").items()
    }


@pytest.fixture
def fit_model(hub_model_directory, tmp_path):
    def run_fit(path, **options):
        return api.fit(path, out=tmp_path / "model", backbone=str(hub_model_directory), device="cpu", **options)

    return run_fit


FLAT_SOURCES = {
    "table beside the images": make_files("a.png", "b.png", "c.png")
    | {"labels.csv": b"file,label\na.png,cat\nb.png,Cat\nc.png,dog\n"},
    "spreadsheet export": make_files("photos/a.png", "photos/b.png", "photos/c.png")
    | {"list.csv": b"\xef\xbb\xbfPets;;\r\n\r\nNo;Animal;Photo\r\n1;cat;A.PNG\r\n2;cat;b.png\r\n3;dog;c.png\r\nSum;3;"},
    "Kaggle, with the same names in both splits": make_files("train/1.png", "train/2.png", "train/3.png", "test/1.png")
    | {"labels.csv": b"id,breed\n1,cat\n2,cat\n3,dog\n", "sample_submission.csv": b"id,breed\n1,dog\n"},
    "test table without labels": make_files("train/a.png", "train/b.png", "train/c.png", "test/a.png")
    | {"train.csv": b"id,site,label\na,x,cat\nb,y,cat\nc,x,dog\n", "test.csv": b"id,site\na,x\n"},
    "imagefolder": make_files("train/a.png", "test/a.png", "train/b.png")
    | {
        "train/metadata.jsonl": b'{"file_name": "a.png", "label": "cat"}\n{"file_name": "b.png", "label": "dog"}',
        "test/metadata.csv": b"file_name,label,photographer\na.png,cat,Ann\n",
    },
    "no header, Windows paths": make_files("set/images/a.png", "set/images/b.png", "set/images/c.png")
    | {"set/labels.tsv": b"C:\\x\\images\\a.png\tcat\nimages/b.png\tcat\n./images/c.png\tdog\n"},
    "file names": make_files("cat_1.png", "Cat (2).png", "07-dog.png"),
    "file names in a split": make_files("train/cat.0.jpg", "train/cat.1.jpg", "train/dog.0.jpg", "test1/1.jpg"),
}


@pytest.mark.parametrize("layout", FLAT_SOURCES)
def test_flat_images_get_their_classes(tmp_path, layout):
    assert scan_images(write_files(tmp_path / "source", FLAT_SOURCES[layout])) == EXPECTED_IMAGES


def test_class_directories_take_precedence_unless_a_column_is_named(tmp_path):
    table = {"labels.csv": b"path,label\nx/cat_1.png,cat\ny/dog_2.png,cat\ny/dog_3.png,dog\n"}
    root = write_files(tmp_path / "source", make_files("x/cat_1.png", "y/dog_2.png", "y/dog_3.png") | table)
    assert scan_images(root) == {"x": [0], "y": [1, 2]}
    assert scan_images(tmp_path / "source#label") == EXPECTED_IMAGES


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        (b"file,kind,colour\na.png,cat,red\nb.png,dog,red", "kind, colour. Append the column .* PATH#kind"),
        (b"file,label,site\na.png,,x\nb.png,,y", "no class with an image"),
        (b"file,label\na.png,0\nb.png,1", "does not name its classes"),
        (b"file,label\na.png,cat\na.png,dog", "line 3: a.png has the label 'dog', but labels.csv, line 2"),
        ("file,label\na.png,cat".encode("utf-16"), "UTF-8"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, table, expected_message):
    with pytest.raises(AuxbenchError, match=expected_message):
        scan_images(write_files(tmp_path, make_files("a.png", "b.png") | {"labels.csv": table}))


def test_camera_file_names_are_not_classes(tmp_path):
    with pytest.raises(AuxbenchError, match="no class with an image"):
        scan_images(write_files(tmp_path, make_files("IMG_0001.jpg", "DSC_0002.jpg", "PXL_20240101_1.jpg")))


@pytest.mark.parametrize(
    ("labels", "expected_images"),
    [
        (["00_apple", "01_bus"], {"apple": [0], "bus": [1]}),
        (["1_star", "2_star", "3_moon"], {"1_star": [0], "2_star": [1], "moon": [2]}),
        (["4_wheeler", "bus"], {"4_wheeler": [0], "bus": [1]}),
        (["cap_n02954340", "cap_n02954938"], {"n02954340": [0], "n02954938": [1]}),
        (["Straße", "STRASSE", "caf\xe9", "Cafe\u0301"], {"strasse": [0, 1], "caf\xe9": [2, 3]}),
    ],
)
def test_directory_names_become_class_names(tmp_path, labels, expected_images):
    assert scan_images(write_files(tmp_path, make_files(*(f"{label}/a.png" for label in labels)))) == expected_images


@settings(max_examples=100, derandomize=True)
@given(st.text(st.characters(max_codepoint=0x24F, categories=["Lu", "Ll", "Nd", "Zs"]), max_size=8))
def test_class_name_ignores_case_and_unicode_form(label):
    spellings = [label, label.lower(), unicodedata.normalize("NFD", label), normalize_class_name(label)]
    assert len(set(map(normalize_class_name, spellings))) == 1


def test_names_in_a_class_list_match_directories_with_their_affixes(cli, tmp_path):
    images = write_files(tmp_path / "images", make_files("00_apple/a.png", "01_bus/a.png", "02_Straße/a.png"))
    pool = write_files(tmp_path / "pool" / DOG, make_class_files(DOG, 20)).parent
    table = "name,split,wnid\n00_apple,test,n07739125\nbus,test,\nSTRASSE,train,n04334599"
    (tmp_path / "classes.csv").write_text(table)
    cli("build-levels", "--dataset", "toy", "--classes", tmp_path / "classes.csv", "--images", images, "--aux", pool)
    cli.shard("--workers", 1)
    assert cli.read_table("index").query("split != 'pool'").set_index("name").source.to_dict() == {
        "00_apple": "00_apple/a.png",
        "bus": "01_bus/a.png",
        "strasse": "02_Straße/a.png",
    }


@pytest.mark.parametrize("archive", ["", "a.zip", "a.tar", "cat.tar"])
def test_images_are_recognized_by_content(tmp_path, archive):
    files = make_files("cat/one", "cat/two.dat", "dog/three.php")
    if archive == "cat.tar":
        files = {"cat.tar": make_tar(make_files("one", "two.dat")), "dog/three.php": IMAGES[2]}
    elif archive:
        files = {archive: make_zip(files) if archive.endswith(".zip") else make_tar(files)}
    assert scan_images(write_source(tmp_path, files)) == EXPECTED_IMAGES


def test_every_unused_entry_is_listed(tmp_path):
    files = make_files("train/cat/a.png", "train/dog/a.png", "train/cover", "test/a.png")
    root = write_files(tmp_path, files | {"README": b"text", "train/fox/notes.txt": b"text"})
    (root / "train/owl").symlink_to("missing")
    (root / "train/yak").symlink_to("yak")
    assert {entry.path: entry.reason for entry in scan_sources([root], "--images").unused_entries} == {
        "README": "not an image",
        "test": "a directory of images with no class",
        "train/cover": "an image with no class",
        "train/fox": "a directory with no class",
        "train/owl": "a broken link",
        "train/yak": "a broken link",
    }


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_links_in_a_tar_are_followed_or_reported(fit_model, tmp_path, mode):
    with tarfile.open(path := tmp_path / "source.tar", mode) as archive:
        for name, target in {"cat/link.png": "../original.png", "cat/broken.png": "/missing.png"}.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
        for name, data in make_files("cat/a.png", "dog/a.png", "original.png").items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    summary = fit_model(path, max_skipped=0.5)
    assert summary["images"] == {"cat": 2, "dog": 1}
    assert [file["path"] for file in summary["unreadable"]] == [f"{path}/cat/broken.png"]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tiered_pickle_is_read_in_little_more_than_its_size(tmp_path, protocol):
    arrays = list(np.random.default_rng(0).integers(0, 256, (400, 15_000, 1), np.uint8))
    names = ["name of n01532829, in words", "name of n01855672, in words", "name of n02110341, in words"]
    labels = {"label_specific": np.arange(400) % 3, "label_specific_str": names}
    files = {name: data for name, data in make_ren_tiered().items() if name.endswith(".txt")}
    files |= {"val_images_png.pkl": pickle.dumps(arrays, protocol), "val_labels.pkl": pickle.dumps(labels)}
    source_index = scan_sources([write_files(tmp_path / "source", files)], "--images")
    tracemalloc.start()
    _, [source] = next(extract_deferred_sources(source_index, tmp_path / "scratch"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(source.list_contents().values()) == [array.tobytes() for array in arrays[::3]]
    assert peak_bytes < 1.5 * 400 * 15_000  # a third of the images is the extracted class


@pytest.mark.parametrize("layout", ["zip of tars", "21K-P archive", "Ravi", "Ren mini", "Tiny-ImageNet zip"])
def test_fit_and_predict_read_the_layouts_of_shard(fit_model, tmp_path, layout):
    path = write_source(tmp_path, LAYOUT_FACTORIES[layout]())
    summary, has_val_images = fit_model(path), layout in ("21K-P archive", "Tiny-ImageNet zip")
    has_val_classes = layout in ("Ravi", "Ren mini")
    classes = [wnid for wnid, split in SPLIT_BY_WNID.items() if split == "train" or not has_val_classes]
    assert summary["images"] == dict.fromkeys(classes, 2 if has_val_images else 3)
    assert [metrics["images"] for metrics in summary["held_out"].values()] == ([4] if has_val_images else [])
    unlabelled_count = layout in ("Ravi", "Tiny-ImageNet zip")
    assert len(api.predict(tmp_path / "model", path, device="cpu")) == 12 + unlabelled_count


def test_fit_keeps_splits_apart_and_keeps_the_spelling(fit_model, tmp_path):
    paths = ["train/00_Big Cat/a", "train/1.Dog/a", "train/2.Dog/a", "valid/00_big cat/a", "test/a"]
    root = write_files(tmp_path / "source", make_files(*(f"{path}.png" for path in paths)))
    summary = fit_model(root)
    assert summary["images"] == {"00_Big Cat": 1, "1.Dog": 1, "2.Dog": 1}
    assert summary["held_out"]["val"]["images"] == 1
    assert summary["skipped"] == [{"path": f"{root}/test", "reason": "a directory of images with no class"}]
    added = write_files(tmp_path / "added", {"1.DOG/monday/a.png": IMAGES[6], "1.DOG/friday/a.png": IMAGES[7]})
    assert fit_model(added, add=True)["images"] == {"00_Big Cat": 1, "1.Dog": 3, "2.Dog": 1}


def test_fit_enforces_max_skipped_before_writing(cli, hub_model_directory, tmp_path):
    table = b"file,label\na.png,0\nb.png,0\nc.png,0\nd.png,1\nmissing.png,1\n"
    root = write_files(tmp_path / "source", make_files("a.png", "b.png", "c.png", "d.png") | {"labels.csv": table})
    command = ["fit", root, "--out", tmp_path / "model", "--backbone", hub_model_directory, "--device", "cpu"]
    assert "1 of the 5 labelled images are unreadable" in cli.run_failing(*command)
    write_files(root, {"labels.csv": table + b"corrupt.png,1", "corrupt.png": b"junk"})
    assert "unreadable in class 1 (2 of 3)" in cli.run_failing(*command, "--max-skipped", 0.4)
    assert not list((tmp_path / "model").glob("[!.]*"))
    assert json.loads(cli(*command, "--max-skipped", 0.7, "--json").stdout)["images"] == {"0": 3, "1": 1}
