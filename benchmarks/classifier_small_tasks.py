"""Measures the head of `fit` on 2 to 5 classes of unequal sizes, from the features of `benchmarks.classifier`.

python -m benchmarks.classifier_small_tasks ROOT
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from auxbench.model.classifier.embedding import BACKBONES_BY_PRESET, DISTANCE_PRIORS
from auxbench.model.classifier.head_fitting import fit_head
from auxbench.model.classifier.saved_model import Examples
from auxbench.numerics.intervals import compute_mean_and_ci95
from benchmarks.classifier import (
    ACCURACY_SETS,
    ACCURATE,
    BLOCK_SIZES,
    print_table,
    sample_unrelated_images,
    score_cosine,
    score_head,
    shuffle_images,
)
from benchmarks.classifier_features import load_features

IMAGE_COUNTS = ((1, 1), (1, 5), (5, 5), (1, 3, 5), (1, 2, 3, 5, 5))
BASELINE = "DINOv2-small + nearest centroid"  # standardized LR is far weaker with so few images
MAX_SHOTS, TASKS_PER_SET = 5, 40


def score_task(features, unrelated, image_counts, seed):
    """Returns the metrics of `fit`, and the accuracy of the baseline, on random classes with `image_counts`."""
    classes = np.random.default_rng(seed).permutation(len(features["names"]))[: len(image_counts)]
    vectors, cropped = (shuffle_images(features[key][classes], seed) for key in ("accurate", "cropped"))
    is_support = torch.arange(vectors.shape[1]) < torch.tensor(image_counts)[:, None]
    labels = is_support.nonzero()[:, 0]
    examples = replace(Examples.create_empty(vectors.shape[2]), vectors=vectors[is_support], labels=labels)
    text, groups = features["names"][classes], torch.arange(len(labels))
    distance_prior = DISTANCE_PRIORS[BACKBONES_BY_PRESET["accurate"]]
    head = fit_head(examples, len(classes), BLOCK_SIZES["accurate"], text, groups, distance_prior).head
    baseline = score_cosine(cropped[:, MAX_SHOTS:], (cropped * is_support[..., None]).sum(dim=1))
    return score_head(head, vectors[:, MAX_SHOTS:], unrelated) | {"baseline": baseline["accuracy"]}


def main(root):
    image_sets = [
        (load_features(root, name), sample_unrelated_images(root, name).flatten(0, 1)) for name in ACCURACY_SETS
    ]
    rows = []
    for image_counts in IMAGE_COUNTS:
        tasks = [score_task(*tensors, image_counts, seed) for tensors in image_sets for seed in range(TASKS_PER_SET)]
        metrics = {key: np.array([task[key] for task in tasks]) for key in tasks[0]}
        accuracies = [
            "{:.1f} ± {:.1f}".format(*compute_mean_and_ci95(metrics[key])) for key in ("baseline", "accuracy")
        ]
        values = metrics["other"].mean(), metrics["known"].mean(), abs(metrics["bin_errors"].mean(axis=0)).sum()
        rows.append([", ".join(map(str, image_counts)), *accuracies, *(f"{value:.1f}" for value in values)])
    header = ["Images per class", BASELINE, ACCURATE, "Other images flagged", "Known flagged", "Calibration error"]
    print_table("Small tasks", header, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
