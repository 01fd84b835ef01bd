"""The `fit` and `predict` commands."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from auxbench.config.classifier import PredictConfig
from auxbench.model.classifier.prediction import iterate_predictions
from auxbench.model.classifier.saved_model import ClassifierModel
from tests.helpers import SHARED, corrupt_byte, encode_image, make_image, needs_shared, read_directory, write_files

IMAGE_COUNTS = {"Rex (my dog)": 3, "=SUM(1)": 1, "images": 5, "鳥": 2}


def write_class_images(root, image_counts, start=0):
    images = {
        f"{name}/{index}.png": make_image(name, index, (40, 50))
        for name, count in image_counts.items()
        for index in range(start, start + count)
    }
    return write_files(root, {path: encode_image(image) for path, image in images.items()})


def compute_accuracy(predictions):
    return np.mean([Path(prediction["path"]).parent.name == prediction["label"] for prediction in predictions])


@pytest.fixture
def fit_model(cli, hub_model_directory, tmp_path):
    def run_fit(directory, *flags, out="model"):
        return cli.run_json(
            "fit", directory, "--out", tmp_path / out, "--backbone", hub_model_directory, "--device", "cpu", *flags
        )

    return run_fit


@pytest.fixture
def model(fit_model, tmp_path):
    fit_model(write_class_images(tmp_path / "labelled", IMAGE_COUNTS))
    return tmp_path / "model"


def test_self_contained_model_predicts_directory_names_as_labels(cli, hub_model_directory, tmp_path):
    backbone = shutil.copytree(hub_model_directory, tmp_path / "backbone")
    labelled = write_class_images(tmp_path / "labelled", IMAGE_COUNTS)
    output = cli("fit", labelled, "--out", tmp_path / "model", "--backbone", backbone).stdout
    assert "4 classes from 11 images" in output and "of 10 images" in output
    assert {path.suffix for path in (tmp_path / "model").glob("[!.]*")} == {".json", ".safetensors"}
    for input_directory in (backbone, labelled):
        shutil.rmtree(input_directory)
    model = (tmp_path / "model").rename(tmp_path / "moved")
    queries = write_class_images(tmp_path / "queries", dict.fromkeys(IMAGE_COUNTS, 5), start=50)
    rows = cli.run_json("predict", model, queries)
    assert len(rows) == 20 and compute_accuracy(rows) >= 0.9
    assert all(list(row) == ["path", "label", "confidence", "is_unknown"] for row in rows)
    assert all(0 <= row["confidence"] <= 1 for row in rows)
    csv_rows = list(csv.DictReader(io.StringIO(cli("predict", model, queries, "--format", "csv").stdout)))
    assert [row["label"] for row in csv_rows] == [row["label"].replace("=SUM", "'=SUM") for row in rows]
    assert "Rex (my dog)" in cli("predict", model, queries / "Rex (my dog)" / "50.png").stdout


def test_unreadable_files_are_reported_and_skipped(cli, model, tmp_path):
    invalid_files = {"truncated.jpg": b"\xff\xd8", "phone.HEIC": b"x", "notes.txt": b"x", ".hidden.png": b"x"}
    valid_files = dict.fromkeys(["nested/twice/ok.JPG", "no_suffix"], encode_image(make_image("鳥")))
    queries = write_files(tmp_path / "queries", invalid_files | valid_files)
    result = cli("predict", model, queries, queries / "no_suffix", "--json")
    assert [Path(row["path"]).name for row in json.loads(result.stdout)] == ["ok.JPG", "no_suffix"]
    assert [name for name in invalid_files if name in result.stderr] == ["truncated.jpg", "phone.HEIC", "notes.txt"]
    assert "No image could be read" in cli.run_failing("predict", model, queries / "truncated.jpg")


def test_add_without_earlier_images_matches_a_single_fit(cli, fit_model, model, tmp_path):
    added_counts = {"zebra": 2, "鳥": 4}
    added = write_class_images(tmp_path / "added", added_counts)
    queries = write_class_images(tmp_path / "queries", dict.fromkeys([*IMAGE_COUNTS, "zebra"], 3), start=50)
    shutil.rmtree(tmp_path / "labelled")
    assert "would remove the classes" in cli.run_failing("fit", added, "--out", model)
    assert cli.run_json("fit", added, "--out", model, "--add")["images"] == IMAGE_COUNTS | added_counts
    assert len(list(model.glob("classifier-*"))) == 1
    fit_model(write_class_images(tmp_path / "all", IMAGE_COUNTS | added_counts), out="single_fit")
    actual, expected = (cli.run_json("predict", tmp_path / name, queries) for name in ("model", "single_fit"))
    assert actual == [row | {"confidence": pytest.approx(row["confidence"], abs=0.02)} for row in expected]


def test_leave_one_out_estimate_names_the_mislabelled_image_and_the_untested_class(cli, fit_model, tmp_path):
    labelled = write_class_images(tmp_path / "labelled", {"beagle": 9, "banjo": 10, "singleton": 1})
    write_files(labelled, {"beagle/mislabelled.png": encode_image(make_image("banjo", 99))})
    shutil.copy(labelled / "beagle/0.png", labelled / "beagle/duplicate.png")
    summary = fit_model(labelled)
    estimate = summary["leave_one_out"]
    assert (estimate["images"], estimate["accuracy"]) == (20, 95)
    assert estimate["interval"] == [76.39, 99.11]  # the Wilson interval for 19 of 20
    assert estimate["confused"] == [{"class": "beagle", "taken_for": "banjo", "images": 1}]
    assert (estimate["tested_classes"], estimate["untested_classes"]) == (["banjo", "beagle"], ["singleton"])
    assert [row["path"] for row in summary["likely_mislabelled"]] == [f"{labelled}/beagle/mislabelled.png"]
    output = cli("fit", labelled, "--out", tmp_path / "model", "--backbone", summary["backbone"]).stdout
    assert "tests 2 of 3 classes" in output and "beagle/mislabelled.png" in output
    one_shot = write_class_images(tmp_path / "one_shot", {"a": 1, "b": 1})
    assert fit_model(one_shot, out="one_shot.model")["leave_one_out"] is None


def test_unlabelled_images_are_stored_once(fit_model, tmp_path):
    unlabelled = write_class_images(tmp_path / "unlabelled", {"beagle": 5, "banjo": 5}, start=1)
    labelled = write_class_images(tmp_path / "labelled", {"beagle": 1, "banjo": 1})
    assert fit_model(labelled, "--unlabelled", unlabelled)["unlabelled"] == 10
    write_class_images(unlabelled, {"beagle": 6}, start=1)
    assert fit_model(labelled, "--add", "--unlabelled", unlabelled)["unlabelled"] == 11


def test_top_k_lists_classes_in_descending_order_in_every_format(cli, model, tmp_path):
    command = ("predict", model, tmp_path / "labelled")
    rows = cli.run_json(*command, "--top-k", 9)
    assert [{key: row[key] for key in row if key != "top_k"} for row in rows] == cli.run_json(*command)
    for row in rows:
        confidences = [entry["confidence"] for entry in row["top_k"]]
        assert row["top_k"][0] == {"label": row["label"], "confidence": row["confidence"]}
        assert {entry["label"] for entry in row["top_k"]} == set(IMAGE_COUNTS)
        assert confidences == sorted(confidences, reverse=True) and sum(confidences) <= 1.001
    columns = ["path", "label", "confidence", "is_unknown", "label_2", "confidence_2"]
    assert cli(*command, "--top-k", 2, "--format", "csv").stdout.splitlines()[0].split(",") == columns
    assert cli(*command, "--top-k", 2).stdout.splitlines()[0].split() == columns
    assert "--top-k must be from 1" in cli.run_failing(*command, "--top-k", 0, status=2)


def test_predict_yields_a_batch_before_reading_the_next(cli, model, tmp_path, monkeypatch):
    command = ("predict", model, tmp_path / "labelled", "--format")
    csv_line_count, rows = len(cli(*command, "csv").stdout.splitlines()), json.loads(cli(*command, "json").stdout)
    monkeypatch.setattr("auxbench.model.classifier.prediction.get_inference_batch_size", lambda *_: 4)
    assert len(cli(*command, "csv").stdout.splitlines()) == len(cli(*command, "table").stdout.splitlines()) == 12
    assert [row["path"] for row in json.loads(cli(*command, "json").stdout)] == [row["path"] for row in rows]
    assert csv_line_count == 12
    batches = iterate_predictions(PredictConfig(model=model, paths=(tmp_path / "labelled",)))
    assert len(next(batches)) == 4
    Path(rows[4]["path"]).write_bytes(b"junk")
    assert [len(batch) for batch in batches] == [3, 3]


@pytest.mark.parametrize("names", [["beagle", "Violins"], ["Rex", "Tiddles 2"]])
def test_pool_is_filtered_by_name_only_if_names_are_in_wordnet(cli, fit_model, sources, tmp_path, names):
    summary = fit_model(write_class_images(tmp_path / "labelled", dict.fromkeys(names, 1)), "--aux", sources / "pool")
    if "beagle" in names:
        assert summary["pool_classes"] <= 16
    else:
        assert summary["pool_classes"] == 60
    queries = write_class_images(tmp_path / "queries", dict.fromkeys(names, 5), start=9)
    assert compute_accuracy(cli.run_json("predict", tmp_path / "model", queries)) >= 0.9


def test_trained_checkpoint_is_accepted_as_backbone(cli, trained_once, sources, tmp_path):
    checkpoint = next(trained_once.runs.glob("embedding-*.safetensors"))
    cli("fit", sources / "images", "--out", tmp_path / "model", "--backbone", checkpoint)
    assert compute_accuracy(cli.run_json("predict", tmp_path / "model", sources / "images")) > 0.5


def test_failed_fit_leaves_the_model_unchanged(cli, model, tmp_path, monkeypatch):
    original_files = read_directory(model)
    added = write_class_images(tmp_path / "added", {"zebra": 2})
    invalid = write_files(tmp_path / "invalid", {"yak/0.png": b"junk"})
    assert "No image of yak can be read" in cli.run_failing("fit", invalid, "--out", model, "--add")
    assert read_directory(model) == original_files
    with monkeypatch.context() as patch:
        patch.setattr(f"{ClassifierModel.__module__}.write_json", lambda *_: os.close(-1))
        cli.run_failing("fit", added, "--out", model, "--add")
    assert ClassifierModel.load(model).classes == sorted(IMAGE_COUNTS)


def test_invalid_input_gives_specific_errors(cli, model, hub_model_directory, tmp_path):
    def get_fit_error(paths, *flags, status=1):
        shutil.rmtree(tmp_path / "invalid", ignore_errors=True)
        directory = write_files(tmp_path / "invalid", {path: encode_image(make_image(path)) for path in paths})
        return cli.run_failing("fit", directory, "--out", tmp_path / "other", *flags, status=status)

    two_classes, backbone = ["a/0.png", "b/0.png"], hub_model_directory
    assert "has no class with an image" in get_fit_error(["0.png"])
    assert "needs at least two classes" in get_fit_error(two_classes[:1])
    assert "contain no images: c" in get_fit_error([*two_classes, "c/.hidden.png"], "--backbone", backbone)
    assert "only the class a" in get_fit_error(["train/a/0.png", "val/a/0.png"])
    assert "contains no model" in get_fit_error(two_classes, "--add")
    assert "no weights" in get_fit_error(two_classes, "--backbone", "resnet12", status=2)
    assert "neither" in get_fit_error(two_classes, "--backbone", tmp_path / "missing", status=2)
    assert "Cannot load the backbone" in get_fit_error(two_classes, "--backbone", tmp_path / "invalid")
    assert "not a model directory" in cli.run_failing("predict", tmp_path, tmp_path / "labelled")
    corrupt_byte(next(model.glob("classifier-*")), 3000)
    assert "is corrupt" in cli.run_failing("predict", model, tmp_path / "labelled")


def test_code_in_backbone_directory_is_not_executed(cli, hub_model_directory, tmp_path):
    backbone = shutil.copytree(hub_model_directory, tmp_path / "untrusted")
    marker_path = tmp_path / "executed"
    (backbone / "code.py").write_text(f"open({str(marker_path)!r}, 'w')")
    (backbone / "config.json").write_text(
        '{"model_type": "x", "auto_map": {"AutoConfig": "code.C", "AutoModel": "code.M"}}'
    )
    labelled = write_class_images(tmp_path / "labelled", IMAGE_COUNTS)
    assert "Cannot load" in cli.run_failing("fit", labelled, "--out", tmp_path / "model", "--backbone", backbone)
    assert not marker_path.exists()


@needs_shared
@pytest.mark.slow
def test_fast_backbone_classifies_real_images(cli, tmp_path):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("facebook/dinov2-small", "config.json")
    except Exception:
        pytest.skip("needs the Hugging Face hub")
    for directory in sorted((SHARED / "sample/mini/test").iterdir())[::4][:5]:
        for index, path in enumerate(sorted(directory.iterdir())[:23]):
            destination = tmp_path / ("labelled" if index < 3 else "queries")
            write_files(destination, {f"{directory.name}/{path.name}": path.read_bytes()})
    cli("fit", tmp_path / "labelled", "--out", tmp_path / "model", "--backbone", "fast")
    assert compute_accuracy(cli.run_json("predict", tmp_path / "model", tmp_path / "queries")) > 0.9
