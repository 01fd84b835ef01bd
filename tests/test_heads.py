"""The closed-form heads, their blend, and the head of `fit`, on synthetic vectors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.linear_model import Ridge
from torch.nn import functional

from auxbench.model.classifier.embedding import TEXTURE_NORM, EmbeddingRule, ImageEmbedder
from auxbench.model.classifier.head_fitting import UNKNOWN_THRESHOLD, fit_head
from auxbench.model.classifier.saved_model import Examples
from auxbench.model.methods import EpisodeBatch
from auxbench.model.methods._linear import fit_lda, fit_ridge
from auxbench.model.nn.device import Device
from auxbench.model.runs.importing import import_backbone
from auxbench.runtime.registry import METHODS

CLASS_COUNT, CHANNELS = 10, 64
LABELS = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2, 3])
CLASS_MEANS = functional.normalize(torch.randn(40, CHANNELS, generator=torch.Generator().manual_seed(0)), dim=1)
for_dual_and_primal = pytest.mark.parametrize("channels", [30, 4])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(1)


def sample_vectors(shots, noise=1.0, classes=range(CLASS_COUNT), nuisance=0.0):
    """Returns unit vectors and labels. `nuisance` is the standard deviation of extra noise in the first 3 channels."""
    labels = torch.tensor(classes).repeat_interleave(shots)
    vectors = CLASS_MEANS[labels] + noise * torch.randn(len(labels), CHANNELS) / CHANNELS**0.5
    vectors[:, :3] += nuisance * torch.randn(len(labels), 3)
    return functional.normalize(vectors, dim=1), labels


def fit_vectors(vectors, labels, text=None, groups=None, block_sizes=(CHANNELS,), **extra_examples):
    examples = replace(Examples.create_empty(vectors.shape[1]), vectors=vectors, labels=labels, **extra_examples)
    return fit_head(examples, CLASS_COUNT, block_sizes, text, torch.arange(len(labels)) if groups is None else groups)


def compute_accuracy(fitted, vectors, labels):
    return float((fitted.head.compute_probabilities(vectors)[0].argmax(dim=1) == labels).float().mean())


def make_batch(channels, shots=3):
    support, queries = (functional.normalize(torch.randn(2, *shape, channels), dim=-1) for shape in ([4, shots], [5]))
    return EpisodeBatch(support[..., None, None], queries[..., None, None], torch.empty(0), torch.empty(0))


@for_dual_and_primal
def test_ridge_matches_scikit_learn(channels):
    batch, method = make_batch(channels), METHODS.load("ridge")(channels)
    method.options["regularization"] = 0.7
    reference = Ridge(alpha=0.7).fit(batch.support[1].reshape(12, channels), np.eye(4).repeat(3, axis=0))
    assert method(batch)[1].numpy() == pytest.approx(reference.predict(batch.queries[1].flatten(1)), abs=1e-5)


@for_dual_and_primal
def test_lda_projects_whitened_queries_on_whitened_class_means(channels):
    vectors, queries, nuisance = (torch.randn(count, channels).double() for count in (len(LABELS), 5, 3))

    def compute_expected_scores(is_kept, inputs):
        labels, kept = LABELS[is_kept], vectors[is_kept]
        means = torch.stack([kept[label == labels].mean(dim=0) for label in range(4)])
        residuals = torch.cat([kept - means[labels], nuisance])
        eigenvalues, axes = torch.linalg.eigh(torch.eye(channels) + residuals.T @ residuals / 2)
        image_weights = LABELS.bincount().double().rsqrt()[labels]
        centre = image_weights @ kept / image_weights.sum()
        whitened_inputs, whitened_means = ((rows - centre) @ axes / eigenvalues**0.5 for rows in (inputs, means))
        return whitened_inputs @ functional.normalize(whitened_means).T

    fit = fit_lda(vectors, functional.one_hot(LABELS).double(), torch.tensor(2.0), nuisance, hold_out=True)
    indices = torch.arange(len(LABELS))
    torch.testing.assert_close(fit.compute_scores(queries), compute_expected_scores(indices >= 0, queries))
    for index in indices[:-1]:  # the last image is alone in its class
        torch.testing.assert_close(
            fit.held_out_scores[index], compute_expected_scores(indices != index, vectors[index])
        )


@for_dual_and_primal
def test_held_out_ridge_scores_equal_those_of_a_refit(channels):
    vectors, nuisance = torch.randn(len(LABELS), channels).double(), torch.randn(3, channels).double()
    targets, penalty = functional.one_hot(LABELS).double(), torch.tensor(0.5)
    held_out_scores = fit_ridge(vectors, targets, penalty, nuisance, hold_out=True).held_out_scores
    for index in range(len(LABELS) - 1):  # the last image is alone in its class
        is_kept = torch.arange(len(LABELS)) != index
        expected = fit_ridge(vectors[is_kept], targets[is_kept], penalty, nuisance).compute_scores(vectors[index])
        torch.testing.assert_close(held_out_scores[index], expected[0])


def test_blend_text_gives_the_probabilities_of_fit():
    (vectors, labels), (queries, _), text = sample_vectors(3, 2), sample_vectors(1, 2), CLASS_MEANS[:CLASS_COUNT]
    support = vectors.view(1, CLASS_COUNT, 3, CHANNELS, 1, 1)
    batch = EpisodeBatch(support, queries[None, ..., None, None], torch.empty(0), torch.empty(0), text=text[None])
    expected, _ = fit_vectors(vectors, labels, text).head.compute_probabilities(queries)
    torch.testing.assert_close(
        METHODS.load("blend-text")(CHANNELS)(batch)[0].softmax(dim=1), expected, atol=1e-4, rtol=0
    )


def test_leave_one_out_selects_the_informative_block():
    def add_noise_block(vectors, labels):
        return torch.cat([vectors, 2 * functional.normalize(torch.randn_like(vectors))], dim=1), labels

    support, queries = (add_noise_block(*sample_vectors(shots)) for shots in (8, 30))
    accuracy = compute_accuracy(fit_vectors(*support, block_sizes=[CHANNELS, CHANNELS]), *queries)
    assert accuracy > 0.95
    assert accuracy > compute_accuracy(fit_vectors(*support, block_sizes=[2 * CHANNELS]), *queries)


def test_names_help_if_they_agree_and_are_ignored_otherwise():
    support, queries = sample_vectors(1, 2), sample_vectors(30, 2)
    baseline, named = fit_vectors(*support), fit_vectors(*support, CLASS_MEANS[:CLASS_COUNT])
    assert compute_accuracy(named, *queries) > compute_accuracy(baseline, *queries) + 0.2
    assert named.name_weight > 0.5
    for text in (CLASS_MEANS[-CLASS_COUNT:], CLASS_MEANS[:CLASS_COUNT].roll(1, dims=0)):
        fitted = fit_vectors(*support, text)
        assert fitted.name_weight == 0
        torch.testing.assert_close(fitted.head.class_weights, baseline.head.class_weights)


@pytest.mark.parametrize("labelled_class_count", [0, 1, 8])
def test_classes_without_images_are_recognized_beside_meaningless_names(labelled_class_count):
    vectors, labels = sample_vectors(3, 0.5)
    text = CLASS_MEANS[:CLASS_COUNT].clone()
    text[:labelled_class_count] = CLASS_MEANS[20 : 20 + labelled_class_count]
    fitted = fit_vectors(vectors[labels < labelled_class_count], labels[labels < labelled_class_count], text)
    queries, query_labels = sample_vectors(20, 0.5)
    probabilities, _ = fitted.head.compute_probabilities(queries)
    torch.testing.assert_close(probabilities.sum(dim=1), torch.ones(len(queries)))
    assert (probabilities.argmax(dim=1) == query_labels)[query_labels >= labelled_class_count].float().mean() > 0.9
    assert compute_accuracy(fitted, queries, query_labels) > 0.6


def test_images_of_other_classes_are_unknown():
    head = fit_vectors(*sample_vectors(8, 0.6)).head
    known, other = (sample_vectors(30, 0.6, classes)[0] for classes in (range(10), range(10, 40)))
    assert (head.compute_probabilities(known)[1] > UNKNOWN_THRESHOLD).float().mean() < 0.05
    assert (head.compute_probabilities(other)[1] > UNKNOWN_THRESHOLD).float().mean() > 0.95


def test_near_duplicates_do_not_change_the_held_out_predictions():
    vectors, labels = sample_vectors(3, 3)
    vectors, labels = vectors[2:], labels[2:]  # class 0 has one image
    expected = fit_vectors(vectors, labels)
    fitted = fit_vectors(torch.cat([vectors, vectors + 1e-3]), labels.repeat(2), groups=torch.arange(28).repeat(2))
    assert fitted.held_out_indices.tolist() == list(range(1, 28))
    torch.testing.assert_close(fitted.held_out_probabilities, expected.held_out_probabilities)


def test_pool_reveals_nuisance_directions():
    support, queries = (sample_vectors(shots, 0.7, nuisance=0.8) for shots in (1, 30))
    pool, pool_labels = sample_vectors(10, 0.7, range(10, 40), nuisance=0.8)
    fitted = fit_vectors(*support, pool=pool, pool_labels=pool_labels)
    assert compute_accuracy(fitted, *queries) > compute_accuracy(fit_vectors(*support), *queries) + 0.1


def test_unlabelled_images_raise_accuracy():
    support, queries, (unlabelled, _) = (sample_vectors(shots, 1.3) for shots in (1, 30, 20))
    fitted = fit_vectors(*support, unlabelled=unlabelled)
    assert compute_accuracy(fitted, *queries) > compute_accuracy(fit_vectors(*support), *queries) + 0.05


@pytest.mark.parametrize("shots", [1, 3])
def test_identical_vectors_give_uniform_probabilities(shots):
    vectors = CLASS_MEANS[:1].expand(CLASS_COUNT * shots, -1)
    fitted = fit_vectors(vectors, torch.arange(CLASS_COUNT).repeat(shots), CLASS_MEANS[:CLASS_COUNT])
    probabilities, unknown = fitted.head.compute_probabilities(vectors[:1])
    assert probabilities[0].tolist() == pytest.approx([1 / CLASS_COUNT] * CLASS_COUNT, abs=0.01)
    assert unknown < UNKNOWN_THRESHOLD and fitted.held_out_probabilities.isfinite().all()


@pytest.mark.slow
def test_whole_image_vectors_cover_the_edges_and_match_transformers(tmp_path):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=3, num_attention_heads=2, image_size=28)
    (model := transformers.Dinov2Model(config).eval()).save_pretrained(tmp_path / "dinov2")
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}}
    transformers.BitImageProcessorPil(**sizes, do_normalize=False).save_pretrained(tmp_path / "dinov2")
    checkpoint, device = import_backbone(str(tmp_path / "dinov2"), tmp_path, "backbone"), Device("cpu")
    device.bfloat16 = False
    panoramas = np.full((2, 40, 200, 3), 128, dtype=np.uint8)
    panoramas[1, :20, :40] = 255

    def embed_panoramas(rule):
        embedder = ImageEmbedder.load([checkpoint], rule, device)
        return embedder.embed_pixels([embedder.prepare_pixels(pixels)[0] for pixels in panoramas])

    torch.testing.assert_close(*embed_panoramas(EmbeddingRule.CENTRE_CROP))
    squares = np.stack([Image.fromarray(pixels).resize((28, 28), Image.Resampling.BICUBIC) for pixels in panoramas])
    outputs = model(torch.from_numpy(squares).permute(0, 3, 1, 2) / 255, output_hidden_states=True)
    texture = functional.layer_norm(outputs.hidden_states[2][:, 1:], [16]).std(dim=1)
    expected = torch.cat([functional.normalize(outputs.pooler_output), TEXTURE_NORM * functional.normalize(texture)], 1)
    torch.testing.assert_close(embed_panoramas(EmbeddingRule.WHOLE_IMAGE), expected, atol=1e-3, rtol=0)
    assert not torch.allclose(*expected, atol=0.01)
