"""Evaluation."""

from typing import Any

from auxbench.api._options import AcceptOptions, JsonObject, WorkspaceLike, open_workspace
from auxbench.config.evaluation import AnalysisConfig, EvalConfig, ImageDatasetConfig
from auxbench.config.parsing import parse_config
from auxbench.errors import UsageError
from auxbench.model.analysis import mask_statistics
from auxbench.model.evaluation import evaluator
from auxbench.model.image_dataset import ImageDataset
from auxbench.report.figures import write_figures
from auxbench.workspace import Workspace


@AcceptOptions(EvalConfig)
def evaluate(workspace: Workspace, config: EvalConfig) -> list[JsonObject]:
    """Evaluates trained methods on reproducible episodes, and returns one record per method, level and shot count."""
    return evaluator.evaluate(workspace, config)


def evaluate_model(workspace: WorkspaceLike, module: Any, /, **options: Any) -> list[JsonObject]:
    """Evaluates the features of any network, and returns one record per method, level and shot count.

    Args:
        workspace: The workspace directory, or a `Workspace`.
        module: A `torch.nn.Module` that maps images, [image, RGB, height, width] from 0 to 1, to features of shape
            [image, channel] or [image, channel, height, width]. It runs in evaluation mode on its own device.
        options: The keywords of `evaluate`. `label` names the module in tables.
    """
    if module is None:
        raise UsageError("module must be an instance of torch.nn.Module, not None.")
    return evaluator.evaluate(open_workspace(workspace), parse_config(EvalConfig, options), module)


@AcceptOptions(ImageDatasetConfig)
def image_dataset(workspace: Workspace, config: ImageDatasetConfig) -> ImageDataset:
    """Returns a PyTorch dataset of (image, label) pairs in index order. By default it has only the training classes."""
    return ImageDataset(workspace, config)


@AcceptOptions(AnalysisConfig)
def analyse(workspace: Workspace, config: AnalysisConfig) -> JsonObject:
    """Plots a trained mask's mutual information and its overlays on images, and returns a summary."""
    return write_figures(mask_statistics.analyse_mask(workspace, config), config.get_output_directory(workspace.root))
