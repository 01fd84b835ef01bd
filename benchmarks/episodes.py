"""The speed and predictions of the baselines against easyfsl's, on the same episodes, cached features and options.

easyfsl leaves feature preprocessing to its caller, so it gets auxbench's, untimed. auxbench's time includes gathering
and preprocessing the features, but not pooling each feature map once.
"""

import shutil

import torch

from auxbench.config.evaluation import EvalConfig
from auxbench.model.evaluation.evaluator import Evaluator
from auxbench.model.methods import center_and_normalize, global_average_pool, pool_and_normalize
from auxbench.model.methods.pt_map import apply_power_transform
from auxbench.model.nn.device import Device
from benchmarks.harness import create_linked_workspace, format_row, measure_function, time_call
from benchmarks.scoring import open_cifar_fs

EPISODE_COUNT, REFERENCE_EPISODE_COUNT = 2000, 100
MIN_TOTAL_SECONDS = 3
TARGET_SPEEDUPS = {"protonet": 8, "tim": 5, "pt-map": 30, "simpleshot": "", "bd-cspn": "", "laplacianshot": ""}


def run_comparisons(workspace, temporary_directory):
    linked_workspace = create_linked_workspace(workspace, temporary_directory)
    shutil.copytree(workspace / "runs", linked_workspace / "runs")
    for method_name, target in TARGET_SPEEDUPS.items():
        actual = measure_function(time_predictions, linked_workspace, method_name, False).divide_by(EPISODE_COUNT)
        reference = measure_function(time_predictions, linked_workspace, method_name, True)
        reference = reference.divide_by(REFERENCE_EPISODE_COUNT)
        (predictions, labels), (reference_predictions, _) = actual.output, reference.output
        agreement = 100 * (predictions == reference_predictions).mean()
        accuracy, reference_accuracy = (
            100 * (predictions == labels).mean(),
            100 * (reference_predictions == labels).mean(),
        )
        check = f"{agreement:.2f}% agreement; accuracy {accuracy:.2f} / {reference_accuracy:.2f}"
        yield format_row(f"An episode of `{method_name}`", actual, "easyfsl", reference, target=target, check=check)


def create_reference(method_name):
    """Returns a function from a batch to its support and query vectors, and easyfsl's version of `method_name`."""
    from easyfsl import methods

    def apply_separately(transform):
        return lambda batch: (transform(batch.support), transform(batch.queries))

    tim = methods.TIM(fine_tuning_steps=100, fine_tuning_lr=1e-3, cross_entropy_weight=0.1, temperature=15)
    preprocess_batch, classifier = {
        "protonet": (apply_separately(global_average_pool), methods.PrototypicalNetworks()),
        "simpleshot": (center_and_normalize, methods.SimpleShot()),
        "bd-cspn": (center_and_normalize, methods.BDCSPN()),
        "laplacianshot": (center_and_normalize, methods.LaplacianShot()),
        "tim": (apply_separately(pool_and_normalize), tim),
        "pt-map": (apply_separately(apply_power_transform), methods.PTMAP(fine_tuning_steps=20)),
    }[method_name]
    classifier.compute_features = lambda features: features
    return preprocess_batch, classifier


def time_fastest_call(function, *arguments):
    """Repeats `time_call` for `MIN_TOTAL_SECONDS`, as one call may take milliseconds, and returns the fastest."""
    runs = [time_call(function, *arguments)]
    while sum(seconds for seconds, _ in runs) < MIN_TOTAL_SECONDS:
        runs.append(time_call(function, *arguments))
    return min(runs, key=lambda run: run[0])


def predict_with_auxbench(method, loader, features):
    return torch.cat([method(batch).argmax(dim=-1) for batch in loader.iterate_batches(method, features)])


def predict_with_easyfsl(classifier, support, queries):
    """Classifies `queries`, [episode, query, channel], by `support`, [episode, way, 1, channel]."""
    labels, predictions = torch.arange(support.shape[1]), []
    for episode_support, episode_queries in zip(support, queries, strict=True):
        classifier.process_support_set(episode_support.flatten(0, 1), labels)
        predictions.append(classifier(episode_queries).argmax(dim=-1))
    return torch.stack(predictions)


def time_predictions(workspace, method_name, is_reference):
    """Returns the seconds for all episodes, and the predictions and labels of those that the reference also runs."""
    (data, runs), device = open_cifar_fs(workspace), Device("cpu")
    config = EvalConfig(method=(method_name,), level=(0,), shots=(1,), setting="transductive", episodes=EPISODE_COUNT)
    [job] = Evaluator(data, runs, config).jobs
    backbone, loader, common_episodes = job.selection.model.backbone, job.loader, slice(REFERENCE_EPISODE_COUNT)
    with runs.open_features(backbone, data.shards, loader.list_indices(), device) as features, torch.no_grad():
        method = job.selection.load_method(features.channels, device)
        common_batch = loader.load_batch(method, features, common_episodes)  # also pools the feature maps
        if is_reference:
            preprocess_batch, classifier = create_reference(method_name)
            seconds, predictions = time_fastest_call(predict_with_easyfsl, classifier, *preprocess_batch(common_batch))
        else:
            seconds, predictions = time_fastest_call(predict_with_auxbench, method, loader, features)
    return seconds, (predictions[common_episodes].numpy(), loader.batch_labels[common_episodes])
