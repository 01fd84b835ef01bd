"""The baseline methods and the components of `s2i`, against reference implementations on one episode."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from auxbench.model.evaluation.metrics import compute_group_accuracies
from auxbench.model.inference import Predictions
from auxbench.model.methods import EpisodeBatch
from auxbench.model.methods._adaptation import compute_contrastive_loss, compute_distillation_loss
from auxbench.model.methods._clustering import SinkhornAssignment
from auxbench.runtime.registry import METHODS

WAYS, SHOTS, CHANNELS = 3, 2, 6


@pytest.fixture
def episode():
    torch.manual_seed(0)
    support, queries = torch.rand(WAYS, SHOTS, CHANNELS), torch.rand(9, CHANNELS)
    feature_maps, empty = queries[None, ..., None, None], torch.zeros(1, WAYS, 0)
    batch = EpisodeBatch(support[None, ..., None, None], feature_maps, empty, empty, unlabelled=feature_maps)
    return support, queries, replace(batch, feature_mean=torch.full((CHANNELS,), 0.4))


def compute_logits(name, batch, **options):
    method = METHODS.load(name)(CHANNELS)
    method.options |= {key.replace("_", "-"): value for key, value in options.items()}
    return method(batch)[0].detach()


def l2_normalize(vectors):
    return normalize(vectors, dim=-1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def run_sinkhorn(vectors, centroids):
    plan = (-10 * torch.cdist(vectors, centroids).square()).double().exp()
    for _ in range(300):
        plan = plan / plan.sum(1, keepdim=True)
        plan = plan * len(vectors) / len(centroids) / plan.sum(0)
    return plan.float()


def test_nearest_centroid_methods_match_reference(episode):
    support, queries, batch = episode
    assert_close(compute_logits("protonet", batch), -torch.cdist(queries, support.mean(1)).square())
    distances = torch.cdist(l2_normalize(queries - 0.4), l2_normalize(support - 0.4).mean(1))
    assert_close(compute_logits("simpleshot", batch), -distances.square())
    assignments = (-torch.cdist(queries, support.mean(1)).square()).softmax(1)
    means = torch.stack(
        [
            (support[way].sum(0) + assignments[:, way] @ queries) / (SHOTS + assignments[:, way].sum())
            for way in range(WAYS)
        ]
    )
    assert_close(compute_logits("soft-kmeans", batch), -torch.cdist(queries, means).square())


def test_logistic_converges_to_the_regularized_optimum(episode):
    support, queries, batch = episode
    layer = torch.nn.Linear(CHANNELS, WAYS).double()
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        labels = torch.arange(WAYS).repeat_interleave(SHOTS)
        loss = 5 * cross_entropy(layer(l2_normalize(support).flatten(0, 1).double()), labels, reduction="sum")
        loss = loss + layer.weight.square().sum() / 2
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    expected = layer(l2_normalize(queries).double()).softmax(1).float().detach()
    assert_close(compute_logits("logistic", batch, c=5).softmax(1), expected)


def test_bd_cspn_and_laplacianshot_match_reference(episode):
    support, queries, batch = episode
    support, queries = l2_normalize(support - 0.4), l2_normalize(queries - 0.4)
    shifted = queries + support.mean((0, 1)) - queries.mean(0)
    initial_centroids, centroids = l2_normalize(support.mean(1)), []
    for way in range(WAYS):
        members = torch.cat([support[way], shifted[(l2_normalize(shifted) @ initial_centroids.T).argmax(1) == way]])
        centroids.append((l2_normalize(members) @ initial_centroids[way]).softmax(0) @ members)
    assert_close(compute_logits("bd-cspn", batch), queries @ l2_normalize(torch.stack(centroids)).T)
    unary_logits = -torch.cdist(queries, torch.stack(centroids)).square()
    neighbours = torch.cdist(queries, queries).argsort(1)[:, 1:3]
    expected = unary_logits + 0.7 * unary_logits.softmax(1)[neighbours].sum(1)
    assert_close(compute_logits("laplacianshot", batch, laplacian_steps=1), expected)


def test_tim_increases_mutual_information_between_queries_and_labels(episode):
    def compute_mutual_information(steps):
        probabilities = compute_logits("tim", episode[2], tim_steps=steps).softmax(1)
        return torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean()

    initial, default, converged = map(compute_mutual_information, (0, 100, 1000))
    assert initial < default < converged <= math.log(WAYS)


def test_pt_map_and_sinkhorn_assignment_match_reference(episode):
    support, queries, batch = episode
    support, queries = l2_normalize((support + 1e-6).sqrt()), l2_normalize((queries + 1e-6).sqrt())
    support, queries = l2_normalize(support - support.mean((0, 1))), l2_normalize(queries - queries.mean(0))
    plan = run_sinkhorn(queries, centroids := support.mean(1))
    assert_close(SinkhornAssignment(queries[None], 10)(centroids[None])[0], plan)
    centroids = 0.8 * centroids + 0.2 * (support.sum(1) + plan.T @ queries) / (SHOTS + 3)
    assert_close(compute_logits("pt-map", batch, refinement_steps=1).exp(), run_sinkhorn(queries, centroids))


def test_session_logits_are_adjusted_for_the_training_class_prior(episode):
    method, batch = METHODS.load("meta-inc")(CHANNELS, 60), replace(episode[2], base=torch.ones(1, 60, dtype=bool))
    shift = (method(replace(batch, is_session=True)) - method(batch))[0].detach()
    # Meta-training has 15 queries per way and 75 / 55 per base class, a ratio of 11.
    assert_close(shift, torch.tensor([-math.log(11)] * WAYS + [0] * 60).expand_as(shift))
    method.options["even-classes"] = 0
    assert torch.equal(method(replace(batch, is_session=True)), method(batch))


def test_unmasked_base_classes_compete_for_unlabelled_images(episode):
    support, queries, batch = episode
    method = METHODS.load("s2i")(CHANNELS, 3)
    method.options |= {"adaptation-steps": 0, "refinement-steps": 2}
    method.base.data, centroids = torch.rand(3, CHANNELS), support.mean(1)

    def compute_joint_logits():
        return 10 * l2_normalize(queries) @ l2_normalize(torch.cat([centroids, method.base.data[:2]])).T

    for _ in range(2):
        assignments = compute_joint_logits().softmax(1)[:, :WAYS]
        means = (support.sum(1) + assignments.T @ queries) / (SHOTS + assignments.sum(0))[:, None]
        centroids = 0.8 * centroids + 0.2 * means
    actual = method(replace(batch, base=torch.tensor([[True, True, False]]), has_distractors=True))[0].detach()
    assert_close(actual[:, :-1], compute_joint_logits())
    assert (actual[:, -1] == -math.inf).all()


def test_s2i_balances_assignments_only_without_distractors(episode):
    batch = episode[2]
    assert_close(compute_logits("s2i", batch, adaptation_steps=0).exp().sum(0), torch.full((WAYS,), 3.0))
    unbalanced_logits = compute_logits("s2i", batch, adaptation_steps=0, sinkhorn=0)
    assert_close(compute_logits("s2i", replace(batch, has_distractors=True), adaptation_steps=0), unbalanced_logits)
    assert_close(
        compute_logits("s2i", batch, adaptation_steps=0, sinkhorn=0, refinement_steps=0),
        compute_logits("meta-inc", batch),
    )


def test_adaptation_losses_match_hand_computed_values():
    views = torch.tensor([[1.0, 0], [0, 2], [3, 0], [0, 1]])
    assert float(compute_contrastive_loss(views)) == pytest.approx(math.log(1 + 2 * math.exp(-1 / 0.07)), abs=1e-6)
    assert float(compute_contrastive_loss(views[[0, 2, 1, 3]])) == pytest.approx(math.log(2 + math.exp(1 / 0.07)))
    teacher = torch.tensor([[4 * math.log(3), 0]])
    assert float(compute_distillation_loss(torch.zeros(1, 2), teacher)) == pytest.approx(
        0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    )


def test_base_and_novel_group_metrics():
    rows = ([1, 0, 0, 0, 1, 0], [1, 1, 1, 0, 1, 0], [1, 1, 1, 1, 0, 0])
    predictions = Predictions(np.zeros((1, 6), int), *(np.array([row], dtype=bool) for row in rows))
    assert {key: float(value[0]) for key, value in compute_group_accuracies(predictions).items()} == {
        "acc_base_base": 50,
        "acc_novel_novel": 75,
        "acc_base_all": 50,
        "acc_novel_all": 25,
        "delta": -25,
    }


def test_ms_kmeans_treats_unlabelled_images_as_pseudo_shots():
    torch.manual_seed(0)
    method, (support, extra_features) = METHODS.load("ms-kmeans")(8), torch.randn(2, 1, 3, 2, 8, 1, 1)
    queries, pseudo_shot_mask = torch.randn(1, 5, 8, 1, 1), torch.ones(1, 3, 2, dtype=torch.bool)
    unlabelled = EpisodeBatch(
        support, queries, extra_features[:, :, :0], pseudo_shot_mask[..., :0], unlabelled=extra_features.flatten(1, 2)
    )
    assert_close(method(unlabelled), method(EpisodeBatch(support, queries, extra_features, pseudo_shot_mask)))
