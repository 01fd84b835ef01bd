"""alpha-TIM, against worked values and a direct implementation of the published objective."""

import math

import pytest
import torch
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch
from auxbench.model.methods.alpha_tim import AlphaTim, compute_tsallis_entropy


@pytest.mark.parametrize(("alpha", "expected"), [(2, 0.625), (3, 0.421875), (1, 1.5 * math.log(2))])
def test_tsallis_entropy_matches_worked_values(alpha, expected):
    assert compute_tsallis_entropy(torch.tensor([[0.5, 0.25, 0.25]]).log(), alpha).item() == pytest.approx(expected)


def fit_one_episode(support, queries, alpha, options):
    ways, shots = support.shape[:2]
    weights = support.mean(dim=1).requires_grad_()
    optimizer = torch.optim.Adam([weights], options["tim-rate"])

    def compute_logits(vectors):
        return -options["tim-scale"] / 2 * (vectors[:, None] - weights).square().sum(dim=-1)

    for _ in range(options["tim-steps"]):
        probabilities = compute_logits(queries).softmax(dim=1)
        information = (probabilities.pow(alpha).sum(dim=1).mean() - probabilities.mean(dim=0).pow(alpha).sum()) / (
            alpha - 1
        )
        labels = torch.arange(ways).repeat_interleave(shots)
        optimizer.zero_grad()
        (functional.cross_entropy(compute_logits(support.flatten(0, 1)), labels) - information).backward()
        optimizer.step()
    return compute_logits(queries).detach().softmax(dim=1)


@pytest.mark.parametrize(("shots", "option"), [(1, "alpha"), (5, "alpha-many-shots")])
def test_probabilities_equal_those_of_the_published_objective(shots, option):
    generator = torch.Generator().manual_seed(0)
    support = functional.normalize(torch.rand(2, 3, shots, 6, generator=generator), dim=-1)
    queries = functional.normalize(torch.rand(2, 9, 6, generator=generator), dim=-1)
    maps = queries[..., None, None]
    method = AlphaTim(6)
    method.options["tim-steps"] = 30
    probabilities = method(EpisodeBatch(support[..., None, None], maps, maps, maps, unlabelled=maps)).softmax(dim=-1)
    for episode in range(2):
        expected = fit_one_episode(support[episode], queries[episode], method.options[option], method.options)
        torch.testing.assert_close(probabilities[episode], expected, atol=1e-4, rtol=1e-3)
