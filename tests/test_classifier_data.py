"""`fit` reads splits and label tables, edits models, and never loses or merges data without saying so."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from auxbench import api
from auxbench.errors import AuxbenchError, UsageError
from auxbench.model.classifier.embedding import BACKBONES_BY_PRESET
from auxbench.model.classifier.images import find_labelled_images
from tests.helpers import encode_image, make_image, make_tar, read_directory, write_files
from tests.test_classifier import write_class_images
from tests.test_parquet import make_parquet
from tests.text_models import save_tiny_siglip

STORED_ARCHIVE = Path(__file__).with_name("stored") / "version-1.zip"
COUNTS = {"beagle": 3, "banjo": 3}


def make_files(*paths):
    return {path: encode_image(make_image(path)) for path in paths}


def make_zip(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


def list_file_names(path, scratch_directory, **options):
    """Returns the stems of the images of each class in each split."""
    source = find_labelled_images(path, scratch_directory, **options)
    return {
        split: {name: "".join(Path(path).stem for path, _ in images) for name, images in images_by_class.items()}
        for split, images_by_class in {"train": source.images, **source.held_out}.items()
    }


@pytest.fixture
def fit(hub_model_directory, tmp_path):
    def run_fit(folder=None, **options):
        return api.fit(folder, tmp_path / "model", **{"backbone": hub_model_directory, "device": "cpu"} | options)

    return run_fit


@pytest.fixture
def labelled(tmp_path):
    return write_class_images(tmp_path / "labelled", COUNTS)


FLAT_IMAGES = make_files("images/a.png", "images/b.png", "images/c.png")
SPLIT_SOURCES = {
    "directories": make_files("train/cat/a.png", "train/dog/b.png", "test/Cat/c.png"),
    "longer names": make_files("training_set/cat/a.png", "training_set/dog/b.png", "test_set/cat/c.png"),
    "repeated names": make_files(
        "seg_train/seg_train/cat/a.png", "seg_train/seg_train/dog/b.png", "seg_test/seg_test/cat/c.png", "pred/d.png"
    ),
    "wrapper and nested images": make_files(
        "pets/Train/cat/monday/a.png", "pets/Train/dog/monday/b.png", "pets/Test/cat/monday/c.png"
    ),
    "unlabelled split": make_files("train/cat/a.png", "train/dog/b.png", "test/cat/c.png", "val/images/d.png"),
    "splits inside classes": make_files("cat/train/a.png", "dog/train/b.png", "cat/test/c.png"),
    "file names": make_files("train/cat.1.png", "train/dog.2.png", "test/cat.3.png"),
    "split column": FLAT_IMAGES | {"x.csv": b"file,label,split\na.png,cat,train\nb.png,dog,train\nc.png,cat,TEST"},
    "table for each split": FLAT_IMAGES
    | {"train_labels.csv": b"file,label\na.png,cat\nb.png,dog", "test_labels.csv": b"file,label\nc.png,cat"},
    "miniImageNet tables": FLAT_IMAGES
    | {"train.csv": b"filename,label\na.png,cat\nb.png,dog", "test.csv": b"filename,label\nc.png,cat"},
}


@pytest.mark.parametrize("archive", ["", "a.zip", "a.tgz"])
@pytest.mark.parametrize("layout", SPLIT_SOURCES)
def test_splits_are_kept_apart(tmp_path, layout, archive):
    files = SPLIT_SOURCES[layout]
    if archive:
        files = {archive: make_zip(files) if archive == "a.zip" else make_tar(files, "w:gz")}
    expected = {"train": {"cat": "a", "dog": "b"}, "test": {"cat": "c"}}
    if layout == "file names":
        expected = {"train": {"cat": "cat.1", "dog": "dog.2"}, "test": {"cat": "cat.3"}}
    assert list_file_names(write_files(tmp_path / "source", files) / archive, tmp_path) == expected


@pytest.mark.parametrize(
    "paths",
    [
        ["car/a.png", "train/b.png"],
        ["car/a.png", "train/steam/b.png", "bus/c.png"],
        ["steam_train/x/a.png", "test_tube/x/b.png"],
    ],
)
def test_classes_may_be_named_like_splits(tmp_path, paths):
    expected = {"train": {path.split("/")[0]: Path(path).stem for path in paths}}
    assert list_file_names(write_files(tmp_path / "source", make_files(*paths)), tmp_path) == expected


@pytest.mark.parametrize("names", [("train", "test"), ("train_images", "val_images", "predict")])
def test_splits_without_labels_are_not_classes(fit, tmp_path, names):
    with pytest.raises(AuxbenchError, match=r"has splits .* but their images have no classes"):
        fit(write_files(tmp_path / "source", make_files(*(f"{name}/1.png" for name in names))))


def test_held_out_splits_are_scored_and_not_fitted(fit, tmp_path):
    def make_split(labels, start):
        images = [encode_image(make_image(label, start + index)) for index, label in enumerate(labels)]
        return make_parquet(images, {"label": labels}, {})

    train, test = make_split(["beagle", "banjo"] * 3, 0), make_split(["beagle", "banjo", "canoe"], 50)
    files = {"data/train-00000-of-00001.parquet": train, "data/test-00000-of-00001.parquet": test}
    summary = fit(write_files(tmp_path / "source", files))
    assert summary["images"] == COUNTS
    metrics = summary["held_out"]["test"]
    assert (metrics["images"], metrics["accuracy"], metrics["other_classes"]["images"]) == (2, 100, {"canoe": 1})
    score = api.score(tmp_path / "model", tmp_path / "source")
    assert (score["split"], score["images"]) == ("test", 2)


@pytest.mark.parametrize("archive", ["", "a.zip", "a.tgz"])
def test_label_table_may_be_anywhere_and_replaces_directory_names(tmp_path, archive):
    files = make_files("photos/monday/a.png", "photos/monday/b.png", "photos/friday/c.png")
    if archive:
        files = {archive: make_zip(files) if archive == "a.zip" else make_tar(files, "w:gz")}
    source = write_files(tmp_path / "source", files) / archive
    table = tmp_path / "my list.dat"
    table.write_text("Photo;Animal;Colour\na.png;cat;red\nb.png;dog;red\nc.png;cat;blue\n")
    for column, expected in [("animal", {"cat": "ca", "dog": "b"}), ("colour", {"blue": "c", "red": "ab"})]:
        assert list_file_names(source, tmp_path, label_table=Path(f"{table}#{column}")) == {"train": expected}
    for text, expected_message in [
        ("file,label\nmissing.png,cat", "No column of .* names an image"),
        ("file,label,split\na.png,cat,holdout", "line 2: the split 'holdout' is unknown"),
    ]:
        table.write_text(text)
        with pytest.raises(AuxbenchError, match=expected_message):
            list_file_names(source, tmp_path, label_table=table)


def test_label_table_stands_for_its_directory(fit, tmp_path):
    table = write_files(tmp_path / "source", FLAT_IMAGES | {"x.csv": b"a.png,1\nb.png,1\nc.png,2"}) / "x.csv"
    assert fit(table)["images"] == fit(labels=table)["images"] == {"1": 2, "2": 1}


def test_picture_with_two_labels_is_named_and_left_out(cli, hub_model_directory, labelled, tmp_path):
    shutil.copy(labelled / "beagle/0.png", labelled / "banjo/duplicate.png")
    result = cli("fit", labelled, "--out", tmp_path / "model", "--backbone", hub_model_directory, "--json")
    paths = [f"{labelled}/banjo/duplicate.png", f"{labelled}/beagle/0.png"]
    assert all(path in result.stderr for path in paths)
    summary = json.loads(result.stdout)
    assert summary["images"] == {"banjo": 3, "beagle": 2}
    assert summary["conflicts"] == [{"paths": paths, "classes": ["banjo", "beagle"], "is_identical": True}]
    write_files(labelled, {"canoe/0.png": (labelled / "banjo/1.png").read_bytes()})
    assert "Every image of canoe is also in another class" in cli.run_failing("fit", labelled, "--out", tmp_path / "b")


def test_correction_moves_the_picture_and_survives_a_plain_fit(cli, fit, labelled, tmp_path):
    fit(labelled)
    correction = write_files(tmp_path / "correction", {"banjo/x.png": (labelled / "beagle/0.png").read_bytes()})
    output = cli("fit", correction, "--out", tmp_path / "model", "--add").stdout
    assert output.partition("Moved to another class:\n")[2].split()[3:6] == [
        f"{correction}/banjo/x.png",
        "beagle",
        "banjo",
    ]
    with pytest.raises(AuxbenchError, match=r"would remove corrected labels \(1 of banjo"):
        fit(labelled)
    (labelled / "beagle/0.png").rename(labelled / "banjo/x.png")
    assert fit(labelled)["images"] == {"banjo": 4, "beagle": 2}


def test_add_does_not_merge_known_classes_into_their_wrapper(fit, labelled, tmp_path):
    fit(labelled)
    write_class_images(tmp_path / "added/june", {"beagle": 1, "yak": 1}, start=10)
    assert fit(tmp_path / "added", add=True)["images"] == {"banjo": 3, "beagle": 4, "yak": 1}


def test_resaved_copy_under_another_label_is_named_and_can_be_removed(fit, labelled, tmp_path):
    fit(labelled)
    copy = encode_image(Image.open(original := labelled / "beagle/0.png").resize((80, 100)), "JPEG")
    added = write_files(tmp_path / "added", {"banjo/copy.jpg": copy})
    [conflict] = fit(added, add=True)["conflicts"]
    assert (conflict["paths"], conflict["is_identical"]) == ([str(original), f"{added}/banjo/copy.jpg"], False)
    summary = fit(remove=str(original))
    assert (summary["images"], summary["conflicts"]) == ({"banjo": 4, "beagle": 2}, [])


def test_near_duplicates_do_not_flatter_the_estimate(fit, tmp_path):
    """The labels are arbitrary, so only a copy of a held-out image could reveal its class."""
    files = {}
    for index in range(16):
        pattern = np.random.default_rng(index).integers(0, 256, (10, 10, 3), dtype=np.uint8)
        image, name = (
            Image.fromarray(pattern).resize((64, 64), Image.Resampling.BICUBIC),
            f"{'abcd'[index % 4]}/{index}",
        )
        files[f"{name}.png"] = encode_image(image)
        files[f"{name}-small.jpg"] = encode_image(image.resize((56, 56)), "JPEG", quality=90)
        files[f"{name}-large.jpg"] = encode_image(image.resize((96, 96)), "JPEG", quality=90)
    estimate = fit(write_files(tmp_path / "source", files))["leave_one_out"]
    assert (estimate["images"], estimate["near_duplicates"]) == (16, 32)
    assert estimate["accuracy"] <= 50


def test_plain_fit_keeps_data_that_its_input_lacks(fit, labelled, sources, tmp_path):
    added = write_class_images(tmp_path / "added", {"beagle": 2}, start=10)
    for options, expected_message in [
        ({"folder": added}, rf"images that are not in the input \(2 of beagle: {added}/beagle/10.png"),
        ({"unlabelled": added}, "2 images from --unlabelled"),
        ({"aux": sources / "images"}, "pool classes from --aux"),
    ]:
        fit(labelled, overwrite=True)
        fit(add=True, **options)
        files = read_directory(tmp_path / "model")
        with pytest.raises(AuxbenchError, match=expected_message):
            fit(labelled)
        assert read_directory(tmp_path / "model") == files
    assert fit(labelled, aux=sources / "images")["images"] == COUNTS


def test_plain_fit_accepts_moved_files_and_another_backbone(fit, labelled, tmp_path):
    fit(labelled)
    (labelled / "beagle").rename(labelled / "dog")
    summary = fit(labelled.rename(tmp_path / "elsewhere"), backbone=save_tiny_siglip(tmp_path / "siglip"))
    assert summary["images"] == {"banjo": 3, "dog": 3}
    assert [(row["from"], row["to"]) for row in summary["moved"]] == [("beagle", "dog")] * 3
    assert len(list((tmp_path / "model").glob("backbone-*"))) == 2


def test_remove_and_rename_match_a_single_fit(cli, fit, hub_model_directory, tmp_path):
    fit(labelled := write_class_images(tmp_path / "labelled", COUNTS | {"a=b": 2, "canoe": 2}))
    edits = ("--remove", "CANOE", "--rename", "a=b=c", "--rename", "beagle=banjo", "--rename", "banjo=beagle")
    assert cli.run_json("fit", "--out", tmp_path / "model", *edits)["images"] == COUNTS | {"c": 2}
    for old_name, new_name in [("a=b", "c"), ("beagle", "banjo"), ("banjo", "beagle")]:
        shutil.copytree(labelled / old_name, tmp_path / "expected" / new_name)
    api.fit(tmp_path / "expected", tmp_path / "single_fit", backbone=hub_model_directory)
    actual, expected = (api.predict(tmp_path / name, tmp_path / "expected") for name in ("model", "single_fit"))
    assert actual == [row | {"confidence": pytest.approx(row["confidence"], abs=0.02)} for row in expected]
    for options, expected_message in [
        ({"remove": "beagel"}, "Did you mean 'beagle'"),
        ({"remove": ["beagle", "c"]}, "only the class banjo"),
        ({"rename": "c"}, "must be OLD=NEW"),
        ({"rename": "c=Banjo"}, "would merge c into banjo"),
        ({"folder": labelled, "remove": "c"}, "Omit FOLDER, or pass --add"),
        ({"folder": tmp_path / "model", "remove": "c"}, "is a model"),
        ({}, "FOLDER is required"),
    ]:
        with pytest.raises(AuxbenchError, match=expected_message):
            fit(**options)
    assert fit(rename="c=Banjo", overwrite=True)["images"] == {"banjo": 5, "beagle": 3}


def test_class_may_have_a_name_and_no_image(fit, hub_model_directory, labelled, tmp_path, monkeypatch):
    (labelled / "canoe").mkdir()
    with pytest.raises(AuxbenchError, match=r"no images: canoe.*has no text encoder"):
        fit(labelled)
    siglip = save_tiny_siglip(tmp_path / "siglip")
    monkeypatch.setitem(BACKBONES_BY_PRESET, "accurate", (str(siglip), str(hub_model_directory)))
    assert fit(labelled, backbone=None, class_name="violin")["images"] == COUNTS | {"canoe": 0, "violin": 0}
    assert fit(backbone=None, add=True, class_name="yak")["images"]["yak"] == 0
    with pytest.raises(AuxbenchError, match="would remove the classes violin, yak"):
        fit(labelled, backbone=None)
    zero_shot = api.fit(out=tmp_path / "zero_shot", class_name=["cat", "dog"])
    assert (zero_shot["images"], zero_shot["leave_one_out"]) == ({"cat": 0, "dog": 0}, None)
    with pytest.raises(UsageError, match="not blank"):
        fit(class_name=" ")

    shutil.rmtree(siglip)  # neither of these commands needs the text encoder
    assert "yak" not in fit(backbone=None, remove="yak")["images"]
    assert {row["label"] for row in api.predict(tmp_path / "zero_shot", labelled)} <= {"cat", "dog"}


@pytest.mark.packaged_models
def test_model_of_0_2_0_predicts_as_before_and_can_be_corrected(tmp_path, monkeypatch):
    with zipfile.ZipFile(STORED_ARCHIVE) as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.startswith(("model", "p"))])
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("predicted.json").read_text())
    actual = api.predict("model", "photos")
    assert [row["confidence"] for row in actual] == pytest.approx([row["confidence"] for row in expected], abs=0.03)
    assert not any(row["is_unknown"] for row in actual)

    correction = write_files(Path("correction"), {"banjo/x.png": Path("photos/beagle_00.png").read_bytes()})
    summary = api.fit(write_class_images(correction, {"zebra": 2}), "model", add=True)
    assert summary["moved"] == [{"path": "correction/banjo/x.png", "from": "beagle", "to": "banjo"}]
    assert [summary["images"][name] for name in ("banjo", "beagle", "canoe", "zebra")] == [13, 11, 12, 2]
    with pytest.raises(AuxbenchError, match=r"images that are not in the input \(12 of banjo\)"):
        api.fit(correction, "model")
