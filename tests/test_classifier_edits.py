"""Edits of a fitted model persist, and an invalid model directory gives a clear error."""

import json
import shutil

import pytest

from auxbench import api
from auxbench.errors import AuxbenchError
from tests.helpers import read_directory, write_files
from tests.test_classifier import write_class_images

IMAGE_COUNTS = {"banjo": 3, "beagle": 3}


@pytest.fixture
def photos(tmp_path):
    return write_class_images(tmp_path / "photos", IMAGE_COUNTS)


@pytest.fixture
def model(photos, hub_model_directory, tmp_path):
    api.fit(photos, tmp_path / "model", backbone=hub_model_directory, device="cpu")
    return tmp_path / "model"


def test_adding_the_original_directory_does_not_undo_a_correction(model, photos, tmp_path):
    corrections = write_files(tmp_path / "corrections", {"beagle/a.png": (photos / "banjo/0.png").read_bytes()})
    for _ in range(2):
        assert api.fit(corrections, model, add=True)["images"] == {"banjo": 2, "beagle": 4}
    files = read_directory(model)
    with pytest.raises(AuxbenchError, match=r"undo .*banjo/0\.png \(now beagle\)"):
        api.fit(photos, model, add=True)
    assert read_directory(model) == files
    assert api.fit(photos, model, add=True, overwrite=True)["images"] == IMAGE_COUNTS
    assert api.fit(photos, model, add=True)["images"] == IMAGE_COUNTS


def test_adding_the_original_directory_does_not_undo_a_rename(model, photos):
    api.fit(out=model, rename=["beagle=dog", "banjo=Banjo"])
    with pytest.raises(AuxbenchError, match=r"beagle/0\.png \(now dog\)"):
        api.fit(photos, model, add=True)
    (photos / "beagle").rename(photos / "dog")
    assert api.fit(photos, model, add=True)["images"] == {"Banjo": 3, "dog": 3}


def test_add_leaves_out_a_fitted_picture_that_gains_a_second_label(model, photos):
    shutil.copy(photos / "banjo/0.png", photos / "beagle/copy.png")
    summary = api.fit(photos, model, add=True)
    assert summary["images"] == {"banjo": 2, "beagle": 3}
    assert summary["conflicts"][0]["classes"] == ["banjo", "beagle"]


def test_remove_accepts_the_relative_path_of_an_image(model, photos, monkeypatch):
    monkeypatch.chdir(photos)
    assert api.fit(out=model, remove=["./banjo/0.png"])["images"] == {"banjo": 2, "beagle": 3}


def test_class_directory_may_contain_a_file_named_like_the_metadata(model, photos):
    write_class_images(photos, {"robot": 1})
    (photos / "robot/model.json").write_text("{}")
    assert api.fit(photos, model, add=True)["images"] == IMAGE_COUNTS | {"robot": 1}


def test_fit_deletes_the_partial_files_of_a_killed_fit(model):
    (partial_path := model / ".backbone-0123.safetensors.0123abcd.partial").touch()
    api.fit(out=model, rename=["beagle=dog"])
    assert not partial_path.exists()


def test_invalid_metadata_is_named(model, photos):
    model_path, backbone_path = model / "model.json", next(model.glob("backbone-*.json"))
    cases = [(model_path, "classes", value) for value in (None, "ab", [0, 1], ["dog", "dog"])]
    for path, key, value in [*cases, (backbone_path, "image_size", None)]:
        text = path.read_text()
        path.write_text(json.dumps(json.loads(text) | {key: value}))
        with pytest.raises(AuxbenchError, match=f"Cannot read .*{path.name}"):
            api.predict(model, photos)
        path.write_text(text)


def test_model_has_a_format_version_that_0_2_0_refuses(model, photos):
    metadata = json.loads((model / "model.json").read_text())
    assert metadata["format_version"] == 2
    (model / "model.json").write_text(json.dumps(metadata | {"format_version": 3}))
    with pytest.raises(AuxbenchError, match="supports versions up to 2"):
        api.predict(model, photos)
