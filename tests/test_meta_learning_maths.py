"""The meta-learning methods and Conv-4, against direct implementations of their papers' equations."""

import copy
import math
from functools import partial

import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.func import vmap
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch
from auxbench.model.methods._pixels import EpisodePixels
from auxbench.model.nn.backbones.conv4 import Conv4
from auxbench.model.nn.support_statistics import embed_with_support_statistics
from auxbench.runtime.registry import BACKBONES, METHODS


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_batch(support, queries, **fields):
    """Returns one episode. `support` is [way, shot, ...] and `queries` is [query, ...], of vectors or of maps."""
    support, queries = (torch.as_tensor(values).float()[None] for values in (support, queries))
    if queries.ndim == 3:
        support, queries = support[..., None, None], queries[..., None, None]
    return EpisodeBatch(support, queries, support[:, :, :0], torch.zeros(1, support.shape[1], 0).bool(), **fields)


def test_conv4_equals_the_published_order_of_layers():
    backbone, images = Conv4(32, 1.0).to(memory_format=torch.channels_last), torch.randn(8, 3, 32, 32)
    expected = images
    for convolution in backbone.layers[::4]:
        maps = functional.batch_norm(
            functional.conv2d(expected, convolution.weight, padding=1), None, None, training=True
        )
        expected = functional.max_pool2d(maps.relu(), 2)
    assert expected.shape == (8, 64, 2, 2)
    torch.testing.assert_close(backbone(images), expected, atol=1e-3, rtol=1e-3)


def test_protonet_logits_are_scaled_negative_squared_distances():
    batch = make_batch([[[0, 0, 0, 0], [2, 0, 0, 0]], [[0, 3, 0, 0], [0, 5, 0, 0]]], [[1, 2, 0, 0]])
    assert METHODS.load("protonet-episodic")(4)(batch).flatten().tolist() == pytest.approx([-4 / 2, -5 / 2])


def test_matching_net_sums_attention_over_each_way():
    batch = make_batch([[[2, 0], [0, 1]], [[3, 4], [4, 3]]], [[5, 0]])  # the cosines are 1, 0, 0.6 and 0.8
    first, second = math.exp(10) + 1, math.exp(6) + math.exp(8)
    probabilities = METHODS.load("matching-net")(2)(batch).softmax(dim=-1)
    assert probabilities[0, 0, 0].item() == pytest.approx(first / (first + second))


def test_meta_baseline_averages_before_normalizing():
    batch = make_batch([[[6, 0], [0, 8]], [[0, 1], [0, 2]]], [[2, 0]])
    assert METHODS.load("meta-baseline")(2)(batch).flatten().tolist() == pytest.approx([6, 0])


def test_r2d2_equals_scikit_learn_ridge():
    support, queries = 5 * torch.randn(3, 2, 8), torch.randn(4, 8)
    append_one = partial(functional.pad, pad=(0, 1), value=1)
    ridge = Ridge(50, fit_intercept=False).fit(append_one(support.flatten(0, 1)), torch.eye(3)[[0, 0, 1, 1, 2, 2]])
    expected = 10 * torch.tensor(ridge.predict(append_one(queries))).float()
    torch.testing.assert_close(METHODS.load("r2d2")(8)(make_batch(support, queries))[0], expected)


def test_relation_net_scores_concatenated_pairs_with_a_squared_error():
    method, support, queries = (
        METHODS.load("relation-net")(4).eval(),
        torch.randn(2, 3, 4, 3, 3),
        torch.randn(1, 4, 3, 3),
    )
    nn.init.normal_(method.query_convolution.weight)
    filters = torch.cat([method.support_convolution.weight, method.query_convolution.weight], dim=1)
    pairs = torch.cat([support.mean(dim=1), queries.expand(2, -1, -1, -1)], dim=1)
    batch = make_batch(support, queries)
    torch.testing.assert_close(method(batch)[0], method.relation(functional.conv2d(pairs, filters, padding=1)).T)
    loss = method.compute_loss(batch, torch.tensor([[[0.75, 0.5]]]).logit(), torch.tensor([[0]]))
    assert loss.item() == pytest.approx(0.25**2 + 0.5**2)


def test_feat_equals_explicit_attention_and_contrastive_loss():
    method, support, queries = METHODS.load("feat")(4).eval(), torch.randn(2, 2, 4), torch.randn(4, 4)
    labels = torch.tensor([1, 0, 0, 1])
    nn.init.normal_(method.attention.out_proj.weight)

    def adapt_set(vectors):
        query, key, value = (vectors @ weight.T for weight in method.attention.in_proj_weight.chunk(3))
        attended = (query @ key.T / 2).softmax(dim=-1) @ value @ method.attention.out_proj.weight.T
        return functional.layer_norm(vectors + attended, (4,))

    batch, expected = make_batch(support, queries), -(torch.cdist(queries, adapt_set(support.mean(dim=1))) ** 2) / 64
    torch.testing.assert_close(method(batch)[0], expected)
    classes = [torch.cat([support[way], queries[labels == way]]) for way in (0, 1)]
    centroids = torch.stack([adapt_set(vectors).mean(dim=0) for vectors in classes])
    class_logits = -(torch.cdist(torch.cat(classes), centroids) ** 2) / 64
    contrastive_loss = functional.cross_entropy(class_logits, torch.arange(8) // 4)
    loss = method.compute_loss(batch, expected[None], labels[None])
    torch.testing.assert_close(loss, functional.cross_entropy(expected, labels) + 0.1 * contrastive_loss)


def run_reference_maml(parameters, support, queries, is_second_order):
    """Returns the query logits of a convolution, batch norm and tanh, after three steps on 3 ways of 2 shots."""

    def compute_logits(weights, images):
        filters, scale, shift, head, bias = weights
        support_maps, maps = functional.conv2d(support, filters), functional.conv2d(images, filters)
        variance, mean = torch.var_mean(support_maps, (0, 2, 3), correction=0, keepdim=True)
        maps = (maps - mean) / (variance + 1e-5).sqrt() * scale[:, None, None] + shift[:, None, None]
        return functional.linear(maps.tanh().flatten(1), head, bias)

    weights = [*parameters, torch.zeros(3, 16, requires_grad=True), torch.zeros(3, requires_grad=True)]
    for _ in range(3):
        loss = functional.cross_entropy(compute_logits(weights, support), torch.arange(6) // 2)
        gradients = torch.autograd.grad(loss, weights, create_graph=is_second_order)
        weights = [weight - 0.5 * gradient for weight, gradient in zip(weights, gradients, strict=True)]
    return compute_logits(weights, queries)


@pytest.mark.parametrize("name", ["maml", "fomaml"])
@pytest.mark.parametrize("is_vectorized", [False, True], ids=["loop", "vmap"])
def test_maml_logits_and_meta_gradients_equal_plain_autograd(name, is_vectorized):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh())
    method, initial_state = METHODS.load(name)(4), copy.deepcopy(backbone.state_dict())
    method.options = {"inner-steps": 3, "inner-rate": 0.5}
    support, queries, parameters = torch.randn(2, 6, 3, 4, 4), torch.randn(2, 5, 3, 4, 4), list(backbone.parameters())
    if is_vectorized:  # as on a GPU
        logits = vmap(partial(method.classify_episode, backbone, torch.eye(3)[torch.arange(6) // 2]))(support, queries)
    else:
        pixels = EpisodePixels(backbone, support.unflatten(1, (3, 2)), queries)
        logits = method(make_batch(torch.zeros(3, 2, 4), torch.zeros(5, 4), extra_inputs={"pixels": pixels}))
    episodes = zip(support, queries, strict=True)
    expected = torch.stack([run_reference_maml(parameters, *episode, name == "maml") for episode in episodes])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(values.square().sum(), parameters) for values in (logits, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(backbone.state_dict(), initial_state, atol=0, rtol=0)


@pytest.mark.parametrize("backbone_name", BACKBONES.list_names())
def test_vectorized_maml_trains_every_backbone_in_bfloat16(backbone_name):
    backbone, method = BACKBONES.load(backbone_name)(16, 0.05), METHODS.load("maml")(16)
    method.options["inner-steps"] = 2
    classify = vmap(partial(method.classify_episode, backbone, torch.eye(2)), randomness="different")
    with torch.autocast("cpu", torch.bfloat16):
        logits = classify(torch.randn(2, 2, 3, 16, 16), torch.randn(2, 1, 3, 16, 16))
    logits[..., 0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in backbone.parameters())


def test_support_statistics_apply_to_batch_norm_of_vectors_without_parameters():
    support, queries = torch.tensor([[0.0], [4.0]]), torch.tensor([[6.0]])  # the support has mean 2 and deviation 2
    outputs = embed_with_support_statistics(nn.BatchNorm1d(1, affine=False), {}, support, queries)
    assert outputs.item() == pytest.approx(2, abs=1e-4)
