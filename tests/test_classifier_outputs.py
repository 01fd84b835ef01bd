"""The `score` and `export` commands."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from auxbench import api
from auxbench.errors import AuxbenchError, UsageError
from auxbench.model.classifier import onnx_export
from tests.helpers import encode_image, make_image, write_files
from tests.test_classifier import write_class_images

MARKUP_NAME = "<b>a & b"


@pytest.fixture(scope="module")
def model(hub_model_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("outputs")
    labelled = write_class_images(root / "labelled", {"beagle": 6, "banjo": 6, "canoe": 6})
    api.fit(labelled, root / "model", backbone=hub_model_directory, device="cpu")
    api.fit(out=root / "model", rename=f"canoe={MARKUP_NAME}")
    return root / "model"


def test_score_matches_metrics_computed_by_hand(cli, model, tmp_path):
    queries = write_class_images(tmp_path / "queries", {"beagle": 3, "banjo": 1, "yak": 2}, start=50)
    write_files(queries, {"beagle/wrong.png": encode_image(make_image("banjo", 60)), "banjo/junk.png": b"junk"})
    shutil.copy(model.parent / "labelled/banjo/0.png", queries / "banjo/seen.png")
    summary = cli.run_json("score", model, queries)
    assert (summary["images"], summary["accuracy"], summary["balanced_accuracy"]) == (6, 83.33, 87.5)
    assert [list(row.values()) for row in summary["classes"]] == [
        ["banjo", 2, 2, 66.67, 100, 80],
        ["beagle", 4, 3, 100, 75, 85.71],
        [MARKUP_NAME, 0, 0, None, None, None],
    ]
    assert summary["confused"] == [{"class": "beagle", "taken_for": "banjo", "images": 1}]
    assert [row["path"] for row in summary["mistakes"]] == [f"{queries}/beagle/wrong.png"]
    assert (summary["seen_images"], summary["unseen"]["accuracy"]) == (1, 80)
    assert summary["other_classes"]["images"] == {"yak": 2}
    assert [file["path"] for file in summary["unreadable"]] == [f"{queries}/banjo/junk.png"]
    assert "Accuracy: 83.3% of 6 images" in cli("score", model, queries).stdout


def test_score_page_is_self_contained_and_escapes_names(model, tmp_path):
    queries = write_class_images(tmp_path / "queries", {"beagle": 1}, start=50)
    write_files(queries, {f'{MARKUP_NAME}/"<i>.png': encode_image(make_image("banjo", 60))})
    api.score(model, queries, out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;a &amp; b" in page and MARKUP_NAME not in page and "<i>" not in page
    assert [url[:15] for url in re.findall(r'src="(.*?)"', page)] == ["data:image/webp"]
    assert all(f'id="{url[1:]}"' in page for url in re.findall(r'href="(.*?)"', page))


def test_invalid_arguments_are_refused(model, tmp_path):
    with pytest.raises(AuxbenchError, match="no readable image of a class of the model"):
        api.score(model, write_class_images(tmp_path / "queries", {"yak": 1, "owl": 1}))
    with pytest.raises(UsageError, match=r"ends in \.html"):
        api.score(model, tmp_path / "queries", out=model / "model.json")
    with pytest.raises(UsageError, match=r"ends in \.onnx"):
        api.export(model, model / "model.json")


@pytest.mark.slow
def test_exported_graph_agrees_with_predict_on_any_size(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)  # `predict` then uses float32, as the graph does
    assert "Checked against predict" in cli("export", model, "--out", tmp_path / "model.onnx").stdout
    graph = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(graph)
    classes = json.loads({entry.key: entry.value for entry in graph.metadata_props}["classes"])
    for size in [(150, 40), (20, 31)]:
        images = [make_image(name, 70, size) for name in ("beagle", "banjo", "canoe")]
        files = {f"{index}.png": encode_image(image) for index, image in enumerate(images)}
        expected = api.predict(model, write_files(tmp_path / "queries", files), device="cpu")
        outputs = ReferenceEvaluator(graph).run(["label", "confidence"], {"image": np.stack(images)})
        assert [classes[label] for label in outputs[0]] == [row["label"] for row in expected]
        assert outputs[1] == pytest.approx([row["confidence"] for row in expected], abs=0.05)

    largest = max(graph.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = bytes(len(largest.raw_data))
    monkeypatch.setattr(onnx_export, "_convert_model", lambda *_: graph)
    assert "differs from predict" in cli.run_failing("export", model, "--out", tmp_path / "wrong.onnx")
    assert not (tmp_path / "wrong.onnx").exists()
