"""`analyse`: how a trained mask changes the pseudo shots (Esfandiarpoor et al. 2020)."""

import math

import numpy as np
import torch
from torch import Tensor

from auxbench.config.evaluation import AnalysisConfig
from auxbench.episodes.class_sets import build_held_out_class_set
from auxbench.episodes.sampler import NO_INDEX, EpisodeClassSet, Episodes, EpisodeSampler
from auxbench.errors import AuxbenchError
from auxbench.model.analysis.masks import MaskRunner
from auxbench.model.analysis.results import MaskAnalysis, MaskExample
from auxbench.model.methods import EpisodeBatch
from auxbench.model.methods.masking import Masking
from auxbench.model.nn.device import Device
from auxbench.runtime.progress import Progress
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.storage.files import compute_fingerprint
from auxbench.taxonomy.wordnet import load_wordnet
from auxbench.workspace import Workspace

BIN_COUNT = 16
EXAMPLE_COUNT = 8


def analyse_mask(workspace: Workspace, config: AnalysisConfig) -> MaskAnalysis:
    """Measures the mask of `workspace` on those episodes of `config` that have all their pseudo shots."""
    data, device = BenchmarkData.open(workspace, config.dataset), Device(config.device)
    runner = MaskRunner(data, config.level, config.shots)
    class_set = build_held_out_class_set(data, config.split, config.level, config.ways)
    sampler = EpisodeSampler(class_set, runner.selection.get_episode_shape(config.ways, config.queries), config.seed)
    episodes = sampler.sample_episodes(0, config.episodes)
    episodes = episodes[np.flatnonzero((episodes.pseudo != NO_INDEX).all(axis=(1, 2)))]
    if len(episodes) < 2:
        raise AuxbenchError("Fewer than two episodes have all their pseudo shots. Lower --level, or raise --episodes.")
    information, masks = [], []
    with torch.no_grad(), Progress("Analysing", len(episodes), "episodes") as progress:
        for method, batch, batch_masks in runner.iterate_masks(class_set, episodes, device):
            with device.autocast():
                stages = _compute_stage_features(method, batch, batch_masks)
            information.append(torch.stack([_measure_stage(*stage) for stage in stages], dim=-1).cpu())
            masks.append(batch_masks[:, :, 0].cpu())
            progress.advance(len(batch_masks))
    metadata = {
        "dataset": data.benchmark.name,
        "episodes": len(episodes),
        "bins": BIN_COUNT,
        "checkpoint": runner.selection.model.method_checkpoint_name,
        **{name: getattr(config, name) for name in ("split", "level", "ways", "shots", "queries", "seed")},
    }
    stem = f"{data.benchmark.name}-level{config.level}-{config.shots}shot-{compute_fingerprint(metadata)[:8]}"
    examples = _select_examples(data, class_set, episodes, torch.cat(masks))
    return MaskAnalysis(stem, metadata, torch.cat(information).numpy(), examples)


def compute_mutual_information(first: Tensor, second: Tensor, bins: int = BIN_COUNT) -> Tensor:
    """Returns the mutual information, in bits, of `first` and `second` along their last dimension.

    It is estimated from a joint histogram, in which each tensor's own range is divided into `bins` bins.
    """

    def to_bin_indices(values: Tensor) -> Tensor:
        minimum, maximum = values.aminmax(dim=-1, keepdim=True)
        return ((values - minimum) / (maximum - minimum).clamp(min=1e-12) * bins).long().clamp(max=bins - 1)

    cells = to_bin_indices(first) * bins + to_bin_indices(second)
    counts = first.new_zeros(*cells.shape[:-1], bins**2).scatter_add_(-1, cells, first.new_ones(cells.shape))
    joint = (counts / cells.shape[-1]).unflatten(-1, (bins, bins))
    entropies = [torch.special.entr(p).sum(dim=-1) for p in (joint.sum(dim=-1), joint.sum(dim=-2), joint.flatten(-2))]
    information: Tensor = (entropies[0] + entropies[1] - entropies[2]) / math.log(2)
    return information


def _compute_stage_features(method: Masking, batch: EpisodeBatch, masks: Tensor) -> list[list[Tensor]]:
    """Returns the support, pseudo shots and queries: before the mask, after it, and after the transform."""
    masked = [batch.support, batch.pseudo * masks[:, :, None], batch.queries]
    return [[batch.support, batch.pseudo, batch.queries], masked, method.transform_groups(masked)]


def _measure_stage(support: Tensor, pseudo: Tensor, queries: Tensor) -> Tensor:
    """Returns [episode, pair]: the mean support with each pseudo shot, and the centroid with each of its queries."""
    support, pseudo = support.flatten(3), pseudo.flatten(3)
    queries = queries.flatten(2).unflatten(1, (support.shape[1], -1))
    centroids = torch.cat([support, pseudo], dim=2).mean(dim=2, keepdim=True)
    pairs = ((support.mean(dim=2, keepdim=True), pseudo), (centroids, queries))
    return torch.stack([compute_mutual_information(*pair).mean(dim=(1, 2)) for pair in pairs], dim=-1)


def _select_examples(
    data: BenchmarkData, class_set: EpisodeClassSet, episodes: Episodes, masks: Tensor
) -> list[MaskExample]:
    """Takes the first classes sampled, with their first support image and pseudo shot, to avoid cherry-picking."""
    first_occurrences = np.sort(np.unique(episodes.classes, return_index=True)[1])[:EXAMPLE_COUNT]
    wordnet = load_wordnet()
    titles = {target.name: wordnet.get_name(target.name) for target in data.benchmark.classes if target.is_synset}
    examples = []
    for episode, way in zip(*np.unravel_index(first_occurrences, episodes.classes.shape), strict=True):
        image_indices = np.array([episodes.support[episode, way, 0], episodes.pseudo[episode, way, 0]])
        name = class_set.classes[episodes.classes[episode, way]].name
        pseudo_wnid, _ = data.shards.read_source_names(image_indices)[int(image_indices[1])]
        support, pseudo_shot = data.shards.read_images(image_indices)
        mask = masks[episode, way].numpy()
        examples.append(MaskExample(titles.get(name, name), wordnet.get_name(pseudo_wnid), support, pseudo_shot, mask))
    return examples
