"""The `prior` method: its formula, its component selection and its related classes."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from auxbench.episodes.class_sets import build_held_out_class_set
from auxbench.episodes.related_classes import find_related_classes
from auxbench.model.methods import EpisodeBatch, FitData, RelatedClassFeatures, make_balanced_labels
from auxbench.model.methods.prior import Prior
from auxbench.model.methods.support_only import SupportOnly
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, SPLITS

CLASS_COUNT, IMAGES_PER_CLASS, CHANNELS, EPISODE_COUNT = 12, 40, 24, 300


def compute_accuracies(logits):
    return 100 * (logits.argmax(-1) == make_balanced_labels(logits)).double().mean(1)


def make_synthetic_episodes(seed, pool_is_related):
    """Generate noisy classes, each with a top-ranked pool class whose features match only if `pool_is_related`."""
    torch.manual_seed(seed)
    centres = torch.randn(2 * CLASS_COUNT, CHANNELS)
    images = functional.normalize(
        centres[:, None] + 1.6 * torch.randn(2 * CLASS_COUNT, IMAGES_PER_CLASS, CHANNELS), dim=-1
    )
    pool = 0.3 * torch.randn(CLASS_COUNT, CHANNELS)
    if pool_is_related:
        pool += centres[:CLASS_COUNT]
    classes = torch.rand(EPISODE_COUNT, CLASS_COUNT).argsort()[:, :5]
    image_indices = (
        classes[..., None] * IMAGES_PER_CLASS + torch.rand(EPISODE_COUNT, 5, IMAGES_PER_CLASS).argsort()[..., :15]
    )
    related_indices = (classes[..., None] + torch.arange(4)) % CLASS_COUNT
    similarity = torch.tensor([0.9, 0.6, 0.5, 0.4]).expand(related_indices.shape)
    related = RelatedClassFeatures(
        functional.normalize(pool),
        torch.ones(CLASS_COUNT, dtype=bool),
        related_indices,
        similarity,
        related_indices >= 0,
    )
    vectors, support, queries = (
        images[:CLASS_COUNT].flatten(0, 1),
        image_indices[..., :5],
        image_indices[..., 5:].flatten(1),
    )
    feature_maps = vectors[..., None, None]
    batches = {
        shots: EpisodeBatch(feature_maps[support[..., :shots]], feature_maps[queries], None, None, related)
        for shots in (1, 5)
    }
    baselines = {shots: compute_accuracies(SupportOnly(CHANNELS)(batch)) for shots, batch in batches.items()}
    return FitData(list(images[CLASS_COUNT:]), pool[:0], vectors, support, queries, related, baselines), batches


def test_related_pool_improves_accuracy_on_unseen_classes():
    method = Prior(CHANNELS)
    assert "pool" in method.fit(make_synthetic_episodes(0, pool_is_related=True)[0])[0]["kept"]
    fit_data, batches = make_synthetic_episodes(1, pool_is_related=True)
    baseline = fit_data.baselines[1].mean()
    gains = [
        compute_accuracies(ablation(batches[1])).mean() - baseline for ablation in method.build_ablations().values()
    ]
    assert gains[0] == gains[1] == pytest.approx(0, abs=2)
    assert gains[2] > 15
    assert torch.equal(method(batches[1]), method.build_ablations()["pool"](batches[1]))


def test_prior_equals_support_only_when_no_component_is_kept():
    method, (fit_data, batches) = Prior(CHANNELS), make_synthetic_episodes(0, pool_is_related=False)
    assert [fit["kept"] for fit in method.fit(fit_data)] == [[], []]
    for batch in batches.values():
        assert torch.equal(method(batch), SupportOnly(CHANNELS)(batch))


def test_logits_match_hand_computed_centroid():
    method = Prior(2)
    method.fits[0].shots.fill_(1)
    method.fits[0].parts.fill_(3)
    method.fits[0].weights[1] = torch.tensor([math.log(2), 0, 0, 0, math.log(4), math.log(8), 0])
    # Attention logits of log 2 and 0, with the extra logit of 0, give weights of 1/2 and 1/4.
    # The centroid is therefore (1, 0) + 2 (0, 1) + 2 (1, 0).
    related = RelatedClassFeatures(
        means=torch.tensor([[0, 0.5], [0.5, 0], [-1, -1]]),
        in_pool=torch.tensor([True, False, True]),
        class_indices=torch.tensor([[[0, 1, 2]]]),
        similarity=torch.tensor([[[1.0, 0, 9]]]),
        mask=torch.tensor([[[True, True, False]]]),
    )
    support, queries = torch.tensor([3.0, 0]).view(1, 1, 1, 2, 1, 1), torch.eye(2).view(1, 2, 2, 1, 1)
    logits = method(EpisodeBatch(support, queries, None, None, related))
    assert logits.flatten().tolist() == pytest.approx([30 / 13**0.5, 20 / 13**0.5])


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_related_classes_exclude_classes_pruned_by_the_episode(sharded_once, split, level):
    data = BenchmarkData.open(Workspace(sharded_once.workspace), None)
    classes = np.array([[0, 1], [2, 3], [4, 1]])
    class_set = build_held_out_class_set(data, split, level, 2)
    related = find_related_classes(data.neighbours, class_set, data.require_split("train"), level, classes)
    pruners = sharded_once.read_table(f"level-{level}").set_index("wnid").pruned_by
    for episode, related_indices in zip(classes, related.class_indices, strict=True):
        pruning_classes = {SPLITS[split][way] for way in episode} | set(SPLITS["test"] if split == "val" else ())
        for way in related_indices:
            names = {related.classes[index].name for index in way if index >= 0}
            assert not any(pruning_classes & set(pruners[wnid]) for wnid in names - set(SPLITS["train"]))
            # Carnivore is three hypernym edges above dalmatian (via dog and canine), and includes cheetah.
            if split == "test" or level == 3:
                assert ("cheetah" in names) == (level < 3 or "dalmatian" not in pruning_classes)


@pytest.mark.slow
def test_component_gains_sum_to_the_total_and_one_fit_covers_both_shot_counts(sharded):
    sharded("train", *SMOKE_TRAIN_ARGS, "--method", "prior")
    result = sharded("train", *SMOKE_TRAIN_ARGS, "--method", "prior", "--shots", 5)
    assert "already trained" in result.stderr.splitlines()[-1]
    for record in sharded.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "prior"):
        assert list(record["gain_by_part"]) == ["features", "training classes", "pool"]
        component_gains = [component["gain"] for component in record["gain_by_part"].values()]
        assert sum(component_gains) == pytest.approx(record["gain"], abs=1e-3)
    sharded("train", *SMOKE_TRAIN_ARGS, "--method", "prior", "--no-aux")
    assert [record["gain_ci95"] for record in sharded.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "prior")] == [0, 0]


@pytest.mark.slow
def test_latest_fit_is_selected_for_both_shot_counts(sharded):
    sharded("train", *SMOKE_TRAIN_ARGS, "--method", "prior", "--shots", 5)
    backbone_path, _ = sharded.run_json("train", *SMOKE_TRAIN_ARGS, "--method", "prior", "--seed", 1)
    records = sharded.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "prior")
    shots_and_matches = [(record["shots"], record["embedding"] in backbone_path) for record in records]
    assert shots_and_matches == [(1, True), (5, True)]
