"""Methods, backbones, layers and augmentation, against reference formulas and published sizes."""

import pytest
import torch

from auxbench.model.methods import EpisodeBatch
from auxbench.model.nn.device import Device
from auxbench.model.nn.layers import DropBlock
from auxbench.model.nn.transforms import augment_pixels, normalize_pixels
from auxbench.model.training.muon import orthogonalize_matrix
from auxbench.runtime.registry import BACKBONES, METHODS


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_random_batch(episodes=3, has_pseudo_shots=True):
    shape = (8, 2, 2)
    pseudo_shot_mask = torch.full((episodes, 4, 3), has_pseudo_shots)
    pseudo = torch.randn(episodes, 4, 3, *shape) * has_pseudo_shots
    return EpisodeBatch(
        torch.randn(episodes, 4, 2, *shape), torch.randn(episodes, 12, *shape), pseudo, pseudo_shot_mask
    )


def test_support_only_and_basic_match_hand_computed_logits():
    def make_feature_maps(values):
        return torch.tensor(values)[None, ..., None, None]

    batch = EpisodeBatch(
        support=make_feature_maps([[[3.0, 0.0]], [[0.0, 1.0]]]),
        queries=make_feature_maps([[2.0, 0.0]]),
        pseudo=make_feature_maps([[[0.0, 1.0], [0.0, 3.0]], [[1.0, -1.0], [0.0, 0.0]]]),
        present=torch.tensor([[[True, True], [True, False]]]),
    )
    assert METHODS.load("support-only")(2)(batch).flatten().tolist() == pytest.approx([1, 0])
    assert METHODS.load("basic")(2)(batch).flatten().tolist() == pytest.approx([3 / 5, 1])


@pytest.mark.parametrize("has_pseudo_shots", [True, False])
def test_masking_matches_the_published_formula(has_pseudo_shots):
    method, batch = METHODS.load("masking")(8).eval(), make_random_batch(1, has_pseudo_shots)
    g, t, centroids = method.transform, method.masker, []  # the paper's notation
    for support, pseudo in zip(batch.support[0], batch.pseudo[0], strict=True):
        mask = torch.sigmoid(t(torch.cat([support.mean(0), pseudo.mean(0)])[None]))
        assert mask.shape == (1, 1, 2, 2)
        members = [g(support), g(pseudo * mask)] if has_pseudo_shots else [g(support)]
        centroids.append(torch.cat(members).mean(0).flatten())
    expected = 10 * torch.cosine_similarity(g(batch.queries[0]).flatten(1)[:, None], torch.stack(centroids), dim=-1)
    torch.testing.assert_close(method(batch)[0], expected, atol=1e-4, rtol=1e-4)


def test_ms_kmeans_matches_reference():
    method, batch = METHODS.load("ms-kmeans")(8), make_random_batch(1)
    batch = EpisodeBatch(batch.support / 4, batch.queries, batch.pseudo / 4, batch.present)
    batch.present[0, 1, 1:], batch.pseudo[0, 1, 1:] = False, 0
    for weight in method.gate.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    support, unlabelled = batch.support[0].flatten(2), batch.pseudo[batch.present].flatten(1)
    distances = torch.stack([(unlabelled - shots.mean(0)).square().sum(1) for shots in support])
    centroids = []
    for shots, distance, assignment in zip(support, distances, (-distances).softmax(0), strict=True):
        relative = distance / distance.mean()
        z_scores = (relative - relative.mean()) / relative.std(correction=0)
        moments = [relative.var(correction=0), z_scores.pow(3).mean(), z_scores.pow(4).mean() - 3]
        threshold, slope = method.gate(torch.stack([relative.min(), relative.max(), *moments])).exp()
        weights = assignment * torch.sigmoid(slope * (threshold - relative))
        centroids.append((shots.sum(0) + weights @ unlabelled) / (len(shots) + weights.sum()))
    expected = 10 * torch.cosine_similarity(batch.queries[0].flatten(1)[:, None], torch.stack(centroids), dim=-1)
    torch.testing.assert_close(method(batch)[0], expected, atol=1e-4, rtol=1e-4)


def test_orthogonalization_equalizes_singular_values_and_preserves_singular_vectors():
    matrix = torch.randn(40, 6) @ torch.diag(torch.tensor([20.0, 10, 5, 3, 2, 1]))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalize_matrix(matrix) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.3


def test_resnet_lite_is_flip_equivariant_in_eval_mode():
    backbone, images = BACKBONES.load("resnet-lite")(84, 1.0).eval(), torch.randn(2, 3, 84, 84)
    assert backbone(images).shape == (2, 256, 2, 2)
    torch.testing.assert_close(backbone(images), backbone(images.flip(-1)).flip(-1))


@pytest.mark.parametrize("name", BACKBONES.list_names())
def test_every_backbone_parameter_receives_a_gradient(name):
    backbone = BACKBONES.load(name)(32, 0.2)
    feature_maps = backbone(torch.randn(4, 3, 32, 32))
    feature_maps.square().mean().backward()
    assert feature_maps.shape[:2] == (4, backbone.channels)
    assert all(weight.grad.abs().sum() > 0 for weight in backbone.parameters())


@pytest.mark.parametrize(("image_size", "map_size"), [(84, 5), (32, 2)])
def test_resnet12_has_the_published_output_shape_and_parameter_count(image_size, map_size):
    backbone = BACKBONES.load("resnet12")(image_size, 1.0).eval()
    assert backbone(torch.zeros(1, 3, image_size, image_size)).shape == (1, 640, map_size, map_size)
    widths = [(3, 64), (64, 160), (160, 320), (320, 640)]
    assert sum(weight.numel() for weight in backbone.parameters()) == sum(
        10 * in_channels * out_channels + 18 * out_channels**2 + 8 * out_channels
        for in_channels, out_channels in widths
    )


@pytest.mark.parametrize(
    ("name", "image_size", "shape", "parameter_count"),
    [
        ("resnet12-512", 84, (512, 5, 5), 7_996_800),
        ("resnet18", 224, (512, 7, 7), 11_689_512 - 513_000),  # torchvision's count, minus the classifier head
        ("resnet20", 32, (64, 8, 8), 272_474 - 650),
    ],
)
def test_incremental_backbones_have_the_published_sizes(name, image_size, shape, parameter_count):
    backbone = BACKBONES.load(name)(image_size, 1.0).eval()
    assert backbone(torch.zeros(1, 3, image_size, image_size)).shape[1:] == shape
    assert sum(weight.numel() for weight in backbone.parameters()) == parameter_count


def test_dropblock_zeroes_square_blocks_at_the_drop_rate():
    layer, ones = DropBlock(0.1, 5), torch.ones(64, 32, 10, 10)
    dropped = layer(ones)
    zeros = (dropped == 0).float()
    assert (zeros.mean().item(), dropped.mean().item()) == pytest.approx((0.1, 1), abs=0.015)
    assert zeros.sum(dim=(2, 3)).unique()[:2].tolist() == [0, 25]
    assert torch.equal(layer.eval()(ones), ones)


def test_crop_flip_and_colour_jitter_are_sampled_per_image():
    pixels = torch.full((2000, 32, 32, 3), 100, dtype=torch.uint8)
    pixels[:, 10, 8] = 160
    images = augment_pixels(pixels)
    assert images.is_contiguous(memory_format=torch.channels_last)
    brightest_indices = images[:, 0].flatten(1).argmax(dim=1)
    assert set((brightest_indices // 32).tolist()) == set(range(6, 15))
    assert set((brightest_indices % 32).tolist()) == {*range(4, 13), *range(19, 28)}
    centre_values = images[:, 0, 16, 16] * 64 + 127.5
    assert (centre_values.min().item(), centre_values.mean().item(), centre_values.max().item()) == pytest.approx(
        (57, 100, 148), abs=6
    )


def test_bfloat16_features_agree_with_float32():
    backbone, images = BACKBONES.load("resnet12")(32, 0.4), normalize_pixels(torch.randint(256, (16, 32, 32, 3)))
    Device("cpu").move_module(backbone.eval())
    with torch.no_grad():
        expected = backbone(images)
        with torch.autocast("cpu", torch.bfloat16):
            actual = backbone(images).float()
    assert torch.cosine_similarity(expected.flatten(1), actual.flatten(1)).min() > 0.999
