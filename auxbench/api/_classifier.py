"""Classifiers for a user's own images."""

from collections.abc import Sequence
from pathlib import Path

from auxbench.api._options import JsonObject, document_options
from auxbench.config.classifier import ExportConfig, FitConfig, PredictConfig, ScoreConfig
from auxbench.config.common import DEFAULT_MAX_SKIPPED
from auxbench.config.parsing import parse_config
lazy from auxbench.model.classifier.commands import fit as fit_model
lazy from auxbench.model.classifier.onnx_export import export_model
lazy from auxbench.model.classifier.prediction import iterate_predictions
lazy from auxbench.report.score_page import score_and_write_page


@document_options(FitConfig)
def fit(
    folder: Path | str | None = None,
    out: Path | str = "model",
    *,
    labels: Path | str | None = None,
    class_name: Sequence[str] | str = (),
    add: bool = False,
    remove: Sequence[str] | str = (),
    rename: Sequence[str] | str = (),
    overwrite: bool = False,
    backbone: Path | str | None = None,
    aux: Sequence[Path | str] | Path | str = (),
    unlabelled: Path | str | None = None,
    max_skipped: float = DEFAULT_MAX_SKIPPED,
    device: str | None = None,
) -> JsonObject:
    """Fits a classifier to labelled images or edits one, saves it, and returns a summary."""
    return fit_model(parse_config(FitConfig, locals()))


@document_options(PredictConfig)
def predict(model: Path | str, *paths: Path | str, top_k: int = 1, device: str | None = None) -> list[JsonObject]:
    """Classifies images with a model from `fit`, and returns one prediction per readable image."""
    config = parse_config(PredictConfig, locals())
    return [row for rows in iterate_predictions(config) for row in rows]


@document_options(ScoreConfig)
def score(
    model: Path | str,
    directory: Path | str,
    *,
    labels: Path | str | None = None,
    out: Path | str | None = None,
    device: str | None = None,
) -> JsonObject:
    """Returns the accuracy, per-class metrics, confusions and mistakes of a model from `fit` on labelled images."""
    return score_and_write_page(parse_config(ScoreConfig, locals()))


@document_options(ExportConfig)
def export(model: Path | str, out: Path | str = "model.onnx") -> JsonObject:
    """Writes a model from `fit` as an ONNX file that has been checked against `predict`, and returns a summary."""
    return export_model(parse_config(ExportConfig, locals()))
