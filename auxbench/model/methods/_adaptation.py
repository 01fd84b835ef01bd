"""Test-time adaptation (Zhao et al. 2021): a copy of the backbone is fine-tuned on each episode's images."""

import copy
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from auxbench.model.methods import EpisodeBatch, EpisodeImages, cosines, global_average_pool
from auxbench.model.nn.transforms import augment_pixels, normalize_pixels

UNLABELLED_BATCH_SIZE = 100
INFERENCE_BATCH_SIZE = 256
CONTRASTIVE_TEMPERATURE, DISTILLATION_TEMPERATURE = 0.07, 4.0


def compute_contrastive_loss(views: Tensor) -> Tensor:
    """Compute the NT-Xent loss of `views`, [2 * N, channel], in which rows `i` and `i + N` are a positive pair."""
    view_count = len(views)
    logits = cosines(views[None], views[None])[0] / CONTRASTIVE_TEMPERATURE
    indices = torch.arange(view_count, device=views.device)
    logits = logits.masked_fill(indices[:, None] == indices, -torch.inf)
    return functional.cross_entropy(logits, indices.roll(view_count // 2))


def compute_distillation_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Compute KL(teacher || student) from the softened `student_logits` and `teacher_logits`, both [image, class]."""
    student_log_probabilities, teacher_log_probabilities = (
        (logits / DISTILLATION_TEMPERATURE).log_softmax(dim=-1) for logits in (student_logits, teacher_logits)
    )
    return functional.kl_div(
        student_log_probabilities, teacher_log_probabilities, reduction="batchmean", log_target=True
    )


def adapt_batch(batch: EpisodeBatch, base_weights: Tensor, scale: Tensor, options: Mapping[str, float]) -> EpisodeBatch:
    """Recompute each episode's features with a copy of the backbone that is fine-tuned on that episode.

    Args:
        batch: Episodes that have `images` and `unlabelled`.
        base_weights: The cosine classifier's weights, [base class, channel].
        scale: The cosine classifier's logit scale.
        options: The step count, learning rate and loss weights, under the option names of `s2i`.

    Returns:
        `batch` with new support, query and unlabelled feature maps, pooled to 1x1.
    """
    assert batch.images
    assert batch.unlabelled is not None
    images = batch.images
    pixel_groups = [images.support, images.queries]
    if not batch.is_transductive:
        pixel_groups.append(images.unlabelled)
    teacher_centroids = batch.average_support(global_average_pool(batch.support))
    support_pixels, targets = batch.flatten_support(images.support)
    flat_images, labels = replace(images, support=support_pixels), targets.argmax(dim=1)
    teacher_features = zip(teacher_centroids, global_average_pool(batch.unlabelled), strict=True)
    episode_features = []
    for episode, (centroids, unlabelled) in enumerate(teacher_features):
        with images.seed_episode(episode):
            student = _train_student(
                flat_images, episode, labels, centroids, unlabelled, base_weights.detach(), scale.detach(), options
            )
        episode_features.append([_extract_features(student, pixels[episode]) for pixels in pixel_groups])
    feature_maps = [torch.stack(group)[..., None, None] for group in zip(*episode_features, strict=True)]
    # In a transductive batch the last group is the queries, so `unlabelled is queries` still holds.
    return replace(batch, support=feature_maps[0], queries=feature_maps[1], unlabelled=feature_maps[-1])


def _train_student(
    images: EpisodeImages,
    episode: int,
    labels: Tensor,
    centroids: Tensor,
    unlabelled: Tensor,
    base_weights: Tensor,
    scale: Tensor,
    options: Mapping[str, float],
) -> nn.Module:
    """Fine-tune a copy of the backbone on `episode`.

    `images.support` is [episode, image, ...], and `labels` gives each image's way. `centroids` and `unlabelled` are
    from the teacher's cached features, so the teacher needs no forward pass.
    """
    student = copy.deepcopy(images.backbone).train()
    for layer in student.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()
    optimizer = torch.optim.SGD(
        student.parameters(), lr=options["adaptation-rate"], momentum=0.9, nesterov=True, foreach=True
    )
    ways, support_count = len(centroids), len(labels)
    class_weights = torch.cat([centroids, base_weights])
    teacher_logits = scale * cosines(unlabelled[None], base_weights[None])[0]
    for _ in range(int(options["adaptation-steps"])):
        # Each unlabelled image appears twice, to give two augmented views.
        indices = torch.randperm(len(unlabelled), device=labels.device)[:UNLABELLED_BATCH_SIZE].repeat(2)
        pixels = torch.cat([images.support[episode], images.unlabelled[episode, indices]])
        with torch.enable_grad():
            features = global_average_pool(student(augment_pixels(pixels)))
            logits = scale * cosines(features[None], class_weights[None])[0]
            loss = (
                options["support-weight"] * functional.cross_entropy(logits[:support_count], labels)
                + options["contrast-weight"] * compute_contrastive_loss(features[support_count:])
                + options["distillation-weight"]
                * compute_distillation_loss(logits[support_count:, ways:], teacher_logits[indices])
            )
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        torch.clear_autocast_cache()  # otherwise the next step would reuse the bfloat16 copies of the old weights
    return student.eval()


def _extract_features(backbone: nn.Module, pixels: Tensor) -> Tensor:
    """Map `pixels`, [..., height, width, RGB], to pooled features, [..., channel]."""
    batches = pixels.flatten(end_dim=-4).split(INFERENCE_BATCH_SIZE)
    features = [global_average_pool(backbone(normalize_pixels(batch))) for batch in batches]
    return torch.cat(features).view(*pixels.shape[:-3], -1)
