"""`FewShotClassifier`."""

import pickle
import shutil
import subprocess
import sys
from enum import Enum

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_predict, cross_val_score

from auxbench import api
from auxbench.errors import AuxbenchError
from auxbench.model.classifier.embedding import ImageEmbedder
from tests.helpers import make_image
from tests.test_classifier import write_class_images
from tests.text_models import save_tiny_siglip

NAMES = ["beagle", "banjo", "canoe"]
Colour = Enum("Colour", "RED GREEN BLUE")


def make_images(count=4, start=0):
    return [make_image(name, index, (40, 50)) for name in NAMES for index in range(start, start + count)]


def repeat_labels(labels, count=4):
    return [label for label in labels for _ in range(count)]


@pytest.fixture
def classifier(hub_model_directory):
    return api.FewShotClassifier(hub_model_directory, device="cpu")


def test_paths_images_and_arrays_give_the_results_of_the_commands(classifier, hub_model_directory, tmp_path):
    paths = sorted(write_class_images(tmp_path / "labelled", dict.fromkeys(NAMES, 4)).glob("*/*"))
    queries = sorted(write_class_images(tmp_path / "queries", dict.fromkeys(NAMES, 2), start=50).glob("*/*"))
    api.fit(tmp_path / "labelled", tmp_path / "model", backbone=hub_model_directory, device="cpu")
    rows = api.predict(tmp_path / "model", *queries, device="cpu")
    classifier.fit(paths, [path.parent.name for path in paths])
    images = list(map(Image.open, queries))
    arrays = np.stack(images)
    inputs = [queries, pd.DataFrame(map(str, queries)), [path.read_bytes() for path in queries], images, arrays]
    for X in [*inputs, arrays / 255, [image.convert("RGBA") for image in images]]:
        assert classifier.predict(X).tolist() == [row["label"] for row in rows]
        assert classifier.predict_confidence(X) == pytest.approx([row["confidence"] for row in rows], abs=0.02)
        assert classifier.predict_unknown(X).tolist() == [row["is_unknown"] for row in rows]
    classifier.save(tmp_path / "model")
    assert api.predict(tmp_path / "model", queries[0])[0]["label"] == rows[0]["label"]


@pytest.mark.parametrize(
    ("labels", "loaded_labels"),
    [
        ([10, 9, 100], [10, 9, 100]),
        ([0.5, -1.0, 2.0], [0.5, -1.0, 2.0]),
        (["cat", "Cat", "1"], ["cat", "Cat", "1"]),
        ([(1, 2), (0, 1), (3, 4)], ["(1, 2)", "(0, 1)", "(3, 4)"]),
        (list(Colour), list(map(str, Colour))),
    ],
)
def test_labels_keep_their_type(classifier, tmp_path, labels, loaded_labels):
    queries = make_images(1, start=50)
    assert classifier.fit(make_images(), repeat_labels(labels)).predict(queries).tolist() == labels
    probabilities = classifier.predict_proba(queries)
    assert classifier.classes_[probabilities.argmax(axis=1)].tolist() == labels
    assert probabilities.sum(axis=1) == pytest.approx(1)
    classifier.save(tmp_path / "model")
    assert api.FewShotClassifier.load(tmp_path / "model").predict(queries).tolist() == loaded_labels
    assert pickle.loads(pickle.dumps(classifier)).predict(queries).tolist() == labels


def test_partial_fit_matches_fit_and_keeps_classes_sorted(classifier, tmp_path):
    images, labels, queries = make_images(), repeat_labels([3, 2, 1]), make_images(1, start=50)
    expected = clone(classifier).fit(images, labels).predict_proba(queries)
    classifier.partial_fit(images[:4], labels[:4], classes=[1, 2, 3])
    classifier.partial_fit(images[4:8], labels[4:8]).save(tmp_path / "model")
    assert classifier.classes_.tolist() == [1, 2, 3]
    assert not classifier.predict_proba(queries)[:, 0].any()
    loaded = api.FewShotClassifier.load(tmp_path / "model").partial_fit(images[8:], labels[8:])
    np.testing.assert_allclose(loaded.predict_proba(queries), expected, atol=0.02)
    assert loaded.partial_fit(images[:1], [1]).summary_["moved"] == [{"path": "X[0]", "from": "3", "to": "1"}]
    loaded.save(tmp_path / "model")
    with pytest.raises(AuxbenchError, match="would remove the classes 1"):
        classifier.save(tmp_path / "model")


def test_cross_validation_loads_and_embeds_once(hub_model_directory, tmp_path, monkeypatch):
    embedded_counts, embed_pixels, embedders = [], ImageEmbedder.embed_pixels, []

    def count_and_embed(embedder, batch):
        embedded_counts.append(len(batch))
        embedders.append(embedder)
        return embed_pixels(embedder, batch)

    monkeypatch.setattr(ImageEmbedder, "embed_pixels", count_and_embed)
    classifier = api.FewShotClassifier(shutil.copytree(hub_model_directory, tmp_path / "backbone"))
    images, labels = make_images(6), repeat_labels(NAMES, 6)
    assert cross_val_score(classifier, images, labels, cv=3, error_score="raise").mean() > 0.8
    assert cross_val_predict(classifier, images, labels, cv=3, method="predict_proba").shape == (18, 3)
    assert sum(embedded_counts) == 18
    assert all(embedder is embedders[0] for embedder in embedders)


def test_classes_may_have_no_image_with_a_text_encoder(tmp_path):
    classifier = api.FewShotClassifier(save_tiny_siglip(tmp_path / "siglip")).fit([], [], classes=["dog", "cat"])
    assert classifier.predict_proba(make_images(1)).shape == (3, 2)
    assert classifier.partial_fit(make_images(1)[:1], ["beagle"]).classes_.tolist() == ["beagle", "cat", "dog"]


@pytest.mark.parametrize(
    ("X", "y", "expected_message"),
    [
        ("photo.jpg", [0], "sequence of images"),
        (np.zeros((2, 8, 3), np.uint8), [0, 1], "sequence of images"),
        (np.zeros((2, 3, 8, 8), np.uint8), [0, 1], r"shape \(3, 8, 8\)"),
        (np.full((2, 8, 8, 3), 200.0), [0, 1], "floats from 0 to 1"),
        (np.zeros((2, 8, 8, 3), np.uint8), [0], "2 images, but y has 1"),
        (np.zeros((2, 8, 8, 3), np.uint8), [0, np.nan], r"y\[1\] is nan"),
        (np.zeros((2, 8, 8, 3), np.uint8), [1, "1"], "same text"),
    ],
)
def test_invalid_input_raises_value_error(classifier, X, y, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        classifier.fit(X, y)


def test_unreadable_image_is_an_error_and_changes_nothing(classifier):
    with pytest.raises(NotFittedError):
        classifier.predict(make_images(1))
    classifier.fit(make_images(1), NAMES)
    for call in (classifier.predict, lambda X: classifier.partial_fit(X, ["yak"])):
        with pytest.raises(AuxbenchError, match=r"Cannot read X\[0\]"):
            call([b"junk"])
    assert classifier.classes_.tolist() == sorted(NAMES)


def test_importing_the_api_loads_neither_torch_nor_scikit_learn():
    script = "import sys, auxbench.api; print({'torch', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
