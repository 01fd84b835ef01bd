"""`FewShotClassifier`: the classifier of `fit` and `predict`, with scikit-learn's interface."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from auxbench.config.classifier import DEFAULT_FIT_BACKBONE, FitConfig
from auxbench.config.parsing import parse_config
from auxbench.errors import AuxbenchError
from auxbench.model.classifier.estimator_inputs import (
    InputError,
    build_class_array,
    convert_images,
    convert_labels,
    get_class_name,
    get_label_type,
    parse_labels,
)
from auxbench.model.classifier.feature_cache import CachedFeatureSource, CheckpointDirectory, get_feature_source
from auxbench.model.classifier.fitting import build_model, check_class_count
from auxbench.model.classifier.images import ImageItem, ImagesByClass, check_all_readable
from auxbench.model.classifier.labels import LabelSet
from auxbench.model.classifier.overwriting import describe_lost_data
from auxbench.model.classifier.prediction import Predictions, classify_vectors
from auxbench.model.classifier.records import InspectedImages, inspect_images
from auxbench.model.classifier.saved_model import ClassifierModel, read_model_metadata
from auxbench.model.nn.device import Device
from auxbench.storage.files import lock_path

type Example = tuple[ImageItem, Any]  # an image and its label


class FewShotClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """An image classifier that learns from a few examples per class, with scikit-learn's interface.

    `X` is a sequence of paths, encoded bytes, PIL images or arrays of shape [height, width] or [height, width,
    channel], with integers from 0 to 255 or floats from 0 to 1. A label may be any hashable value. Backbones and
    features are cached within the process, so clones, as in `cross_val_score`, neither reload nor embed again.

    Args:
        backbone: `fast`, `accurate`, a Hugging Face model ID, a model directory or a checkpoint file.
        aux: Paths or URLs of auxiliary pools of other classes.
        device: `cpu`, `cuda` or `cuda:N`. Default: CUDA if it is available.

    Attributes:
        classes_: The labels in sorted order, which is that of the columns of `predict_proba`.
        summary_: What `fit --json` reports about the model: image counts, the leave-one-out estimate, conflicting
            labels and likely mislabelled images.
    """

    classes_: NDArray[Any]
    _model: ClassifierModel
    _features: CachedFeatureSource
    _pending_examples: Sequence[Example] = ()  # from `partial_fit`, while they are all of one class

    def __init__(
        self,
        backbone: Path | str = DEFAULT_FIT_BACKBONE,
        *,
        aux: Sequence[Path | str] | Path | str = (),
        device: str | None = None,
    ) -> None:
        self.backbone, self.aux, self.device = backbone, aux, device

    def fit(self, X: Any, y: Any, *, classes: Any = (), unlabelled: Any = None) -> Self:
        """Fit a new model on the images `X` with the labels `y`, and return this estimator.

        `classes` are further labels that have a name and no image, which needs a backbone with a text encoder. `X` and
        `y` may then be empty. `unlabelled` are images without labels, in any form that `X` accepts.

        Raises:
            ValueError: The images or labels are invalid.
            AuxbenchError: An image is unreadable, the backbone cannot be loaded, or there are under two classes.
        """
        named_labels = convert_labels(classes)
        self._update_model(None, _convert_examples(X, y, allows_empty=bool(named_labels)), named_labels, unlabelled)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, unlabelled: Any = None) -> Self:
        """Add the images `X` with the labels `y`, as `fit --add` does, and return this estimator.

        New labels may appear in any call, so `classes` is optional. One of `classes` that has no image yet gets a
        column of zeros in `predict_proba`. The estimator is not fitted until it has images of two classes.
        """
        declared_labels = convert_labels(getattr(self, "classes_", ()))
        declared_labels += convert_labels(() if classes is None else classes)
        previous = self._model if self.__sklearn_is_fitted__() else None
        examples = [*self._pending_examples, *_convert_examples(X, y)]
        if previous or unlabelled is not None or len({label for _, label in examples}) > 1:
            self._update_model(previous, examples, [], unlabelled, declared_labels)
        else:
            self.classes_ = build_class_array([*declared_labels, examples[0][1]])
            self._pending_examples = examples
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the label of the nearest class for each image of `X`, even if `predict_unknown` flags it."""
        indices = self._classify_images(X).label.numpy()
        labels: NDArray[Any] = self.classes_[self._get_columns()[indices]]
        return labels

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the probabilities, [image, class], given that each image of `X` is of some class. Rows sum to 1."""
        model_probabilities = self._classify_images(X).probabilities.double().numpy()
        probabilities = np.zeros((len(model_probabilities), len(self.classes_)))
        probabilities[:, self._get_columns()] = model_probabilities / model_probabilities.sum(axis=1, keepdims=True)
        return probabilities

    def predict_unknown(self, X: Any) -> NDArray[np.bool_]:
        """Return whether each image of `X` is probably of none of the classes, as `is_unknown` of `predict` does."""
        return self._classify_images(X).is_unknown.numpy()

    def predict_confidence(self, X: Any) -> NDArray[np.float64]:
        """Return the probability that the label of each image of `X` is right, allowing for images of no class."""
        return self._classify_images(X).confidence.double().numpy()

    @property
    def summary_(self) -> dict[str, Any]:
        """The summary of the last fit."""
        check_is_fitted(self)
        return self._model.summary

    def save(self, directory: Path | str, *, overwrite: bool = False) -> None:
        """Write the model to `directory`, where `load` and every command can read it.

        Raises:
            AuxbenchError: `directory` has a model with data that this one lacks, and `overwrite` is false.
        """
        check_is_fitted(self)
        directory, model = Path(directory), self._model
        with lock_path(directory / ".lock"):
            if not overwrite and read_model_metadata(directory):
                # Labels that were corrected in this estimator supersede those of the saved model.
                corrected_digests = {record.digest for record in model.records if record.is_edited}
                saved_model = ClassifierModel.load(directory)
                saved_records = [record for record in saved_model.records if record.digest not in corrected_digests]
                saved_model = replace(saved_model, records=saved_records)
                contents = model.classes, model.records, model.unlabelled_digests, model.pool_classes
                if losses := describe_lost_data(saved_model, *contents):
                    raise AuxbenchError(
                        f"Overwriting the model in {directory} would remove {'; '.join(losses)}. Pass overwrite=True "
                        "to discard that, or use a different directory."
                    )
            model.save(directory)

    @classmethod
    def load(cls, directory: Path | str, *, device: str | None = None) -> Self:
        """Return a fitted estimator on `device` for the model in `directory`, which `save` or `auxbench fit` wrote.

        Labels that were strings, integers, floats or booleans keep their type. Any others become strings.
        """
        model = ClassifierModel.load(Path(directory).absolute())
        estimator = cls(model.backbones.name, device=device)
        estimator._attach_model(model, None)
        estimator.classes_ = build_class_array(parse_labels(model.classes, model.label_type))
        return estimator

    def _attach_model(self, model: ClassifierModel, directory: CheckpointDirectory | None) -> None:
        self._model = model
        self._features = CachedFeatureSource(model.backbones, Device(self._parse_options().device), directory)

    def _parse_options(self) -> FitConfig:
        """Validate the parameters with the config of `fit`, whose source is irrelevant here."""
        return parse_config(FitConfig, {"folder": ".", **self.get_params()})

    def _update_model(
        self,
        previous: ClassifierModel | None,
        examples: list[Example],
        named_labels: list[Any],
        unlabelled: Any,
        declared_labels: Sequence[Any] = (),
    ) -> None:
        config, image_labels = self._parse_options(), [label for _, label in examples]
        classes = build_class_array([*declared_labels, *image_labels, *named_labels])
        names_by_label = {label: get_class_name(label) for label in classes.tolist()}  # 1 and 1.0 are one label
        used_labels = {*image_labels, *named_labels}
        images_by_class: ImagesByClass = {name: [] for label, name in names_by_label.items() if label in used_labels}
        for image, label in examples:
            images_by_class[names_by_label[label]].append(image)

        crop_size = previous.backbones.digest_crop_size if previous else None
        labelled = _inspect_readable_images(images_by_class, crop_size)
        unlabelled_images = [] if unlabelled is None else convert_images(unlabelled)
        labels = LabelSet(previous.classes, previous.records) if previous else LabelSet()
        labels.add_images(list(images_by_class), labelled.records, is_edit=previous is not None)
        check_class_count(labels.classes)
        features = (
            self._features if previous else get_feature_source(config.backbone or DEFAULT_FIT_BACKBONE, config.device)
        )
        model = build_model(
            features,
            labels,
            labelled.images,
            previous=previous,
            is_edit=previous is not None,
            unlabelled=_inspect_readable_images({"": unlabelled_images}, crop_size).images,
            aux=config.aux if not previous or labels.classes != previous.classes else (),
        )
        self._model, self._features = replace(model, label_type=get_label_type(classes.tolist())), features
        self.classes_, self._pending_examples = classes, ()

    def _classify_images(self, X: Any) -> Predictions:
        check_is_fitted(self)
        return classify_vectors(self._model.head, self._features.embed_images(convert_images(X), "Predicting"))

    def _get_columns(self) -> NDArray[np.int64]:
        """Return the index in `classes_` of each class of the model."""
        columns_by_name = {get_class_name(label): column for column, label in enumerate(self.classes_.tolist())}
        return np.array([columns_by_name[name] for name in self._model.classes])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Replace the model by its files, because the backbone's temporary directory ends with this process."""
        state = {key: value for key, value in super().__getstate__().items() if key not in ("_model", "_features")}
        if self.__sklearn_is_fitted__():
            directory = CheckpointDirectory()
            self._model.save(directory.path)
            state["_model_files"] = {path.name: path.read_bytes() for path in directory.path.iterdir()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        model_files = state.pop("_model_files", None)
        super().__setstate__(state)
        if model_files:
            directory = CheckpointDirectory()
            for name, data in model_files.items():
                (directory.path / name).write_bytes(data)
            self._attach_model(ClassifierModel.load(directory.path), directory)


def _convert_examples(X: Any, y: Any, allows_empty: bool = False) -> list[Example]:
    labels = convert_labels(y)
    images = [] if allows_empty and not len(X) else convert_images(X)
    if len(images) != len(labels):
        raise InputError(f"X has {len(images):,} images, but y has {len(labels):,} labels.")
    return list(zip(images, labels, strict=True))


def _inspect_readable_images(images_by_class: ImagesByClass, crop_size: int | None) -> InspectedImages:
    """Inspect `images_by_class`. No image may be skipped, because a program would not notice that."""
    inspected = inspect_images(images_by_class, crop_size)
    check_all_readable(inspected.unreadable_files)
    return inspected
