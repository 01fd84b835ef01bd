"""The head of `fit` with few classes of unequal sizes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from auxbench.model.classifier.head_fitting import UNKNOWN_THRESHOLD, fit_head
from auxbench.model.classifier.prediction import apply_head
from auxbench.model.classifier.saved_model import Examples
from auxbench.model.classifier.unknown import DistancePrior, estimate_max_distance
from tests.test_heads import CHANNELS, CLASS_MEANS, sample_vectors

TASK_COUNT = 20


def make_examples(vectors, labels):
    return replace(Examples.create_empty(CHANNELS), vectors=vectors, labels=labels)


def predict_task(image_counts, seed):
    """Returns the recall of each class, and the fraction of its images that are flagged as unknown."""
    torch.manual_seed(seed)
    classes = range(len(image_counts))
    vectors, labels = sample_vectors(torch.tensor(image_counts), classes=classes)
    head = fit_head(make_examples(vectors, labels), len(classes), [CHANNELS], None, torch.arange(len(labels))).head
    queries, query_labels = sample_vectors(50, classes=classes)
    probabilities, unknown_probabilities = head.compute_probabilities(queries)
    outcomes = torch.stack([probabilities.argmax(dim=1) == query_labels, unknown_probabilities > UNKNOWN_THRESHOLD])
    return outcomes.view(2, len(classes), -1).float().mean(dim=2).numpy()


def test_class_with_one_image_does_not_take_the_images_of_a_larger_class():
    recalls, _ = np.mean([predict_task([1, 5], seed) for seed in range(TASK_COUNT)], axis=0)
    assert recalls.min() > 0.98


def test_class_with_one_image_is_not_flagged_by_the_limit_of_larger_classes():
    _, flagged_fractions = np.mean([predict_task([1, 30, 30, 30, 30], seed) for seed in range(TASK_COUNT)], axis=0)
    assert flagged_fractions.max() < 0.05


@pytest.mark.parametrize(("is_labelled", "expected"), [(False, True), (True, False)])
def test_blank_image_is_unknown_unless_one_is_labelled(is_labelled, expected):
    torch.manual_seed(0)
    vectors, labels = sample_vectors(2, classes=range(2))
    blank_vector = vectors[0] if is_labelled else CLASS_MEANS[0] + CLASS_MEANS[5]
    arguments = make_examples(vectors, labels), 2, [CHANNELS], None, torch.arange(4), DistancePrior(0, 3.0)
    for blank_vectors, is_unknown in ((None, False), (blank_vector[None], expected)):
        head = fit_head(*arguments, blank_vectors).head
        assert (
            apply_head(head, torch.cat([blank_vector[None], vectors])).is_unknown.tolist() == [is_unknown] + [False] * 4
        )


def test_distance_limit_widens_below_ten_classes():
    limits = [
        estimate_max_distance(CLASS_MEANS[:count], torch.eye(count), DistancePrior(0, 1.5)) for count in (2, 10, 40)
    ]
    assert limits == pytest.approx([1.83, 1.5, 1.5], abs=0.01)
