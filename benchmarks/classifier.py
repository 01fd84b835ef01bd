"""Measures the head of `fit` against its baselines, and prints the tables of docs/classifier-accuracy.md.

    python -m benchmarks.classifier ROOT

ROOT holds a clone of each repository in `classifier_features.IMAGE_SETS`. Features are cached in ROOT/features.
"""

import sys
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional

from auxbench.model.classifier.embedding import BACKBONES_BY_PRESET, DISTANCE_PRIORS, SECONDARY_NORM
from auxbench.model.classifier.head_fitting import UNKNOWN_THRESHOLD, fit_head
from auxbench.model.classifier.saved_model import Examples
from auxbench.numerics.intervals import compute_mean_and_ci95
from benchmarks.classifier_features import IMAGE_SETS, load_features

ACCURACY_SETS = [name for name in IMAGE_SETS if name != "Caltech"]
SPLIT_COUNTS = {1: 10, 4: 10, 16: 5}  # by shots
OPTION_SHOTS, OPTION_SPLIT_COUNT = (1, 4), 10
BLOCK_SIZES = {"accurate": [768, 384, 384], "fast": [384, 384]}
CALIBRATION_BIN_COUNT = 10
BASELINE, ACCURATE, FAST = "DINOv2-small + LR", "`fit`", "`fit --backbone fast`"


def convert_vectors(vectors, preset):
    """Returns the vectors of `preset`, given those of `accurate`, which include its blocks."""
    _, dinov2, texture = vectors.split(BLOCK_SIZES["accurate"], dim=-1)
    return vectors if preset == "accurate" else torch.cat([dinov2 / SECONDARY_NORM, texture], dim=-1)


def flatten_classes(vectors):
    """Returns `vectors`, [class, image, channel], as [image, channel], and their labels."""
    return vectors.flatten(0, 1), torch.arange(len(vectors)).repeat_interleave(vectors.shape[1])


def shuffle_images(vectors, seed):
    generator = np.random.default_rng(seed)
    return torch.stack([images[generator.permutation(len(images))] for images in vectors])


def fit_classifier(support, text, preset="accurate", **extra_examples):
    vectors, labels = flatten_classes(convert_vectors(support, preset))
    examples = replace(Examples.create_empty(vectors.shape[1]), vectors=vectors, labels=labels, **extra_examples)
    distance_prior = DISTANCE_PRIORS[BACKBONES_BY_PRESET[preset]]
    return fit_head(examples, len(support), BLOCK_SIZES[preset], text, torch.arange(len(labels)), distance_prior).head


def score_head(head, queries, other_images):
    """Returns metrics in percent, and each confidence bin's summed error as a percentage of the query count."""
    vectors, labels = flatten_classes(queries)
    probabilities, unknown = head.compute_probabilities(vectors)
    confidences, is_correct = probabilities.amax(dim=1) * (1 - unknown), (probabilities.argmax(dim=1) == labels).float()
    bins = (confidences * CALIBRATION_BIN_COUNT).long().clamp(max=CALIBRATION_BIN_COUNT - 1)
    metrics = {
        "accuracy": is_correct.mean(),
        "known": (unknown > UNKNOWN_THRESHOLD).float().mean(),
        "other": (head.compute_probabilities(other_images)[1] > UNKNOWN_THRESHOLD).float().mean(),
        "bin_errors": torch.zeros(CALIBRATION_BIN_COUNT).index_add(0, bins, confidences - is_correct) / len(labels),
    }
    return {key: 100 * value.numpy() for key, value in metrics.items()}


def score_logistic_regression(vectors, shots):
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*flatten_classes(vectors[:, :shots]))
    return {"accuracy": 100 * model.score(*flatten_classes(vectors[:, shots:]))}


def score_cosine(queries, directions):
    vectors, labels = flatten_classes(queries)
    predictions = (vectors @ functional.normalize(directions, dim=1).T).argmax(dim=1)
    return {"accuracy": 100 * float((predictions == labels).float().mean())}


def sample_unrelated_images(root, name):
    """Returns two images of each class of the other sets, [class, image, channel]."""
    return torch.cat([load_features(root, other)["accurate"][:, :2] for other in ACCURACY_SETS if other != name])


def compare_classifiers(features, unrelated, shots, seed):
    """Returns the metrics of each classifier on one split in which all classes compete."""
    vectors, cropped = (shuffle_images(features[key], seed) for key in ("accurate", "cropped"))
    siglip, names = vectors[..., : BLOCK_SIZES["accurate"][0]], features["names"]
    results = {
        BASELINE: score_logistic_regression(cropped, shots),
        "DINOv2-small + nearest centroid": score_cosine(cropped[:, shots:], cropped[:, :shots].mean(dim=1)),
        "SigLIP 2 + LR": score_logistic_regression(siglip, shots),
        "SigLIP 2, zero-shot": score_cosine(siglip[:, shots:], names),
        "`accurate` features + LR": score_logistic_regression(vectors, shots),
        "`fast` features + LR": score_logistic_regression(convert_vectors(vectors, "fast"), shots),
    }
    for label, preset, text in (
        (FAST, "fast", None),
        (ACCURATE, "accurate", names),
        ("`fit`, no names", "accurate", None),
        ("`fit`, `part-17` names", "accurate", features["part_names"]),
        ("`fit`, shuffled names", "accurate", names[np.random.default_rng(seed).permutation(len(names))]),
        (
            "`fit`, half `part-17` names",
            "accurate",
            names.where(torch.arange(len(names))[:, None] % 2 > 0, features["part_names"]),
        ),
    ):
        queries, other_images = (convert_vectors(values, preset) for values in (vectors[:, shots:], unrelated))
        results[label] = score_head(
            fit_classifier(vectors[:, :shots], text, preset), queries, other_images.flatten(0, 1)
        )
    return results


def compare_options(features, unrelated_pool, shots, seed):
    """Returns the metrics of each option on half of the classes. The other half is the pool, or is unknown."""
    vectors = shuffle_images(features["accurate"], seed)
    classes, other_classes = torch.from_numpy(np.random.default_rng(seed).permutation(len(vectors))).chunk(2)
    count = 2 * vectors.shape[1] // 5
    support, unlabelled, queries = vectors[classes].tensor_split([shots, shots + count], dim=1)
    other_images, other_labels = flatten_classes(vectors[other_classes])
    options = {
        ACCURATE: {},
        "`--aux`, other classes of the set": {"pool": other_images, "pool_labels": other_labels},
        "`--aux`, another set": dict(zip(("pool", "pool_labels"), flatten_classes(unrelated_pool), strict=True)),
        "`--unlabelled`": {"unlabelled": unlabelled.flatten(0, 1)},
        "`--unlabelled`, half of other classes": {
            "unlabelled": torch.cat([unlabelled, vectors[other_classes, :count]]).flatten(0, 1)
        },
    }
    return {
        label: score_head(fit_classifier(support, features["names"][classes], **extra), queries, other_images)
        for label, extra in options.items()
    }


def measure_set(root, name):
    """Returns lists of metrics, one for each split, by experiment, row label, set and shots."""
    features, results = load_features(root, name), defaultdict(list)
    unrelated_pool = load_features(root, "Cars" if name == "Caltech" else "Caltech")["accurate"][:20, :10]
    experiments = [("options", compare_options, unrelated_pool, dict.fromkeys(OPTION_SHOTS, OPTION_SPLIT_COUNT))]
    if name in ACCURACY_SETS:
        experiments.append(("classifiers", compare_classifiers, sample_unrelated_images(root, name), SPLIT_COUNTS))
    for experiment, compare, unrelated, split_counts in experiments:
        for shots, split_count in split_counts.items():
            for seed in range(split_count):
                for label, metrics in compare(features, unrelated, shots, seed).items():
                    results[experiment, label, name, shots].append(metrics)
    return results


def print_table(title, header, rows):
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (header, ["---"] * len(header), *rows)]
    print(f"\n{title}\n", *lines, sep="\n")


def print_tables(results):
    def collect(experiment, label, name, shots, metric="accuracy"):
        return np.array([metrics[metric] for metrics in results[experiment, label, name, shots]])

    def list_labels(experiment):
        return list(dict.fromkeys(key[1] for key in results if key[0] == experiment))

    def format_gain(experiment, label, baseline, names, shots):
        gains = [collect(experiment, label, name, shots) - collect(experiment, baseline, name, shots) for name in names]
        return "{:+.1f} ± {:.1f}".format(*compute_mean_and_ci95(np.mean(gains, axis=0)))

    def format_flagging(experiment, label, name, shots):
        other, known, errors = (
            collect(experiment, label, name, shots, key) for key in ("other", "known", "bin_errors")
        )
        return f"{other.mean():.0f} / {known.mean():.1f} / {abs(errors.mean(axis=0)).sum():.1f}"

    labels = list_labels("classifiers")
    for shots in SPLIT_COUNTS:
        rows = []
        for label in labels:
            values = [collect("classifiers", label, name, shots) for name in ACCURACY_SETS]
            cells = ["{:.1f} ± {:.1f}".format(*compute_mean_and_ci95(accuracies)) for accuracies in values]
            rows.append([label, *cells, f"{100 - np.mean(values):.1f}"])
        print_table(f"Accuracy at {shots} shots", ["Classifier", *ACCURACY_SETS, "Mean error"], rows)
    pairs = [(ACCURATE, label) for label in (BASELINE, "SigLIP 2 + LR", "`accurate` features + LR")]
    pairs += [(FAST, label) for label in (BASELINE, "`fast` features + LR")]
    pairs += [(label, "`fit`, no names") for label in labels if label.endswith("names") and "no names" not in label]
    rows = [
        [*pair, shots, *(format_gain("classifiers", *pair, [name], shots) for name in ACCURACY_SETS)]
        for pair in pairs
        for shots in SPLIT_COUNTS
    ]
    print_table("Paired differences, A - B", ["A", "B", "Shots", *ACCURACY_SETS], rows)
    for experiment, head_labels, names, shot_counts in (
        ("classifiers", [ACCURATE, FAST], ACCURACY_SETS, SPLIT_COUNTS),
        ("options", [ACCURATE, "`--unlabelled`", "`--aux`, other classes of the set"], IMAGE_SETS, OPTION_SHOTS),
    ):
        rows = [
            [label, shots, *(format_flagging(experiment, label, name, shots) for name in names)]
            for label in head_labels
            for shots in shot_counts
        ]
        title = f"Other images flagged / known images flagged / calibration error ({experiment})"
        print_table(title, ["Classifier", "Shots", *names], rows)
    rows = [
        [label, shots, *(format_gain("options", label, ACCURATE, names, shots) for names in set_groups)]
        for set_groups in [[*([name] for name in ACCURACY_SETS), ACCURACY_SETS]]
        for label in list_labels("options")[1:]
        for shots in OPTION_SHOTS
    ]
    print_table("Gain of each option", ["Option", "Shots", *ACCURACY_SETS, "Mean"], rows)


def main(root):
    warnings.filterwarnings("ignore", "The number of unique classes")  # from scikit-learn, at 1 shot
    print_tables({key: value for name in IMAGE_SETS for key, value in measure_set(Path(root), name).items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
