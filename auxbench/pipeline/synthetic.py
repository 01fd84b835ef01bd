"""Generates synthetic images for a benchmark and its pool. Classes that are close in WordNet look similar."""

from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from auxbench.benchmark.target_classes import load_standard_classes
from auxbench.config.benchmark import RELEASES
from auxbench.datasets.specs import get_dataset_spec
from auxbench.datasets.tables import read_release_counts
from auxbench.numerics.rng import make_key
from auxbench.runtime.progress import Progress
from auxbench.storage.files import write_atomically
from auxbench.taxonomy.concepts import Subtrees
from auxbench.taxonomy.wordnet import load_wordnet
from auxbench.workspace import Workspace

POOL_CLASSES_PER_TARGET = 2
LATENT_SIZE = 12  # two RGB colours, and six shape and texture parameters
ROOT_WNID = "n00001740"  # entity


def get_synthetic_directories(workspace: Workspace, dataset: str) -> tuple[Path, Path]:
    """Returns the directories in `workspace` for the synthetic images of `dataset` and of its pool, in that order."""
    directory = workspace.root / "data" / f"drawn-{dataset}"
    return directory / "images", directory / "pool"


def generate_synthetic_sources(workspace: Workspace, dataset: str, images_per_class: int = 30) -> None:
    """Writes synthetic images for each class of a data set and for related pool classes. Existing files are kept.

    Args:
        workspace: The workspace to write to.
        dataset: The standard data set that supplies the class names and the image size.
        images_per_class: Number of images in each class.
    """
    images_directory, pool_directory = get_synthetic_directories(workspace, dataset)
    release = Subtrees(list(read_release_counts(RELEASES[0])))
    wnid_by_directory: dict[Path, str] = {}
    for target in load_standard_classes(dataset):
        senses = load_wordnet().filter_physical_senses(target.wnids)
        wnid = max(senses, key=lambda sense: len(release.list_members(sense)))
        wnid_by_directory[images_directory / target.name] = wnid
        for pool_wnid in _find_related_classes(release, wnid):
            wnid_by_directory[pool_directory / pool_wnid] = pool_wnid
    image_size = get_dataset_spec(dataset).image_size
    with Progress("Generating images", len(wnid_by_directory), "classes") as progress:
        for class_directory, wnid in wnid_by_directory.items():
            rng = _make_rng(class_directory.name, "images")
            latents = _compute_class_latent(wnid) + rng.normal(0, 0.35, (images_per_class, LATENT_SIZE))
            for index, pixels in enumerate(_render_images(latents, image_size, rng)):
                if not (path := class_directory / f"drawn-{index:03d}.png").exists():
                    with write_atomically(path) as temporary_path:
                        Image.fromarray(pixels).save(temporary_path, "PNG", compress_level=1)
            progress.advance()


def _find_related_classes(release: Subtrees, wnid: str) -> list[str]:
    """Returns the classes of `release` that are nearest to `wnid`, other than its ancestors and descendants."""
    distances = load_wordnet().get_ancestor_distances(wnid)
    nearest_first = (
        release.pool[index]
        for ancestor in sorted(distances, key=distances.__getitem__)
        for index in release.list_members(ancestor)
    )
    related = (
        candidate
        for candidate in nearest_first
        if candidate not in distances and wnid not in load_wordnet().get_ancestor_distances(candidate)
    )
    return list(islice(related, POOL_CLASSES_PER_TARGET))


def _make_rng(*labels: str) -> np.random.Generator:
    return np.random.default_rng(make_key(*labels))


def _compute_class_latent(wnid: str) -> NDArray[np.float64]:
    """Returns a `(LATENT_SIZE,)` sum of one random vector per ancestor, so related classes share most terms."""
    ancestors = load_wordnet().get_ancestor_distances(wnid)
    total = np.sum([_make_rng(ancestor).normal(size=LATENT_SIZE) for ancestor in sorted(ancestors)], axis=0)
    root_term = _make_rng(ROOT_WNID).normal(size=LATENT_SIZE)  # common to all classes, so it would only add a bias
    latent: NDArray[np.float64] = (total - root_term) / np.sqrt(len(ancestors))
    return latent


def _render_images(latents: NDArray[np.float64], size: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Renders `(count, LATENT_SIZE)` latents as `(count, size, size, 3)` images.

    Each image is a lobed shape with two-colour stripes, at a random offset on a 4x4 grid of random colours.
    """
    count = len(latents)
    colours = 127 + 120 * np.tanh(latents[:, :6].reshape(count, 2, 1, 1, 3))
    frequency, tilt, stretch, three_lobes, five_lobes, stripe_width = np.tanh(latents[:, 6:]).T[..., None, None]
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j][:, None] - rng.uniform(-0.3, 0.3, (2, count, 1, 1))
    angle = np.arctan2(y, x)
    radius = 0.6 + 0.15 * three_lobes * np.cos(3 * angle) + 0.15 * five_lobes * np.cos(5 * angle)
    shape_mask = np.hypot(x * (1 + 0.3 * stretch), y * (1 - 0.3 * stretch)) < radius
    stripe_phase = (14 + 8 * frequency) * (np.abs(x) * np.cos(tilt * 1.5) + y * np.sin(tilt * 1.5))
    stripe_mask = np.sin(stripe_phase) > 0.7 * stripe_width
    cell_size = -(-size // 4)
    background = rng.uniform(40, 215, (count, 4, 4, 3)).repeat(cell_size, 1).repeat(cell_size, 2)
    foreground = np.where(stripe_mask[..., None], colours[:, 0], colours[:, 1])
    return np.where(shape_mask[..., None], foreground, background[:, :size, :size]).astype(np.uint8)
