"""`fit --aux`: selects and embeds the pool classes that may be related to the labelled classes."""

import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from auxbench.config.common import MAX_NEIGHBOURS
from auxbench.errors import AuxbenchError
from auxbench.model.classifier.embedding import ImageEmbedder
from auxbench.model.classifier.images import ImageItem
from auxbench.runtime.progress import log
from auxbench.sources.class_source import normalize_class_name
from auxbench.sources.extraction import extract_deferred_sources
from auxbench.sources.scan import scan_sources
from auxbench.sources.tree import Directory, File
from auxbench.storage.remote_path import PathOrUrl
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.names import resolve_synsets
from auxbench.taxonomy.similarity.wordnet import WuPalmer

IMAGES_PER_POOL_CLASS = 20
MAX_UNRANKED_POOL_CLASSES = 500


def _compute_name_similarities(classes: Sequence[str], pool_classes: Sequence[str]) -> Tensor | None:
    """Compute Wu-Palmer similarities, [class, pool class], or return None if any name is not in WordNet."""
    concepts, pool_concepts = (
        [Concept(name, resolve_synsets(normalize_class_name(name)), False) for name in names]
        for names in (classes, pool_classes)
    )
    if not all(concept.wnids for concept in concepts + pool_concepts):
        return None
    return torch.from_numpy(WuPalmer([], None).score_pairs(concepts, pool_concepts)).float()


def select_pool_classes(classes: list[str], pool_classes: list[str]) -> list[str]:
    """Select the `pool_classes` nearest to `classes` in WordNet, or all of them if any name is not in WordNet.

    Raises:
        AuxbenchError: The pool cannot be ranked by name, and is too large to embed in full.
    """
    if (similarities := _compute_name_similarities(classes, pool_classes)) is not None:
        nearest_indices = similarities.argsort(dim=1, descending=True, stable=True)[:, :MAX_NEIGHBOURS]
        return [pool_classes[index] for index in nearest_indices.unique().tolist()]
    if len(pool_classes) > MAX_UNRANKED_POOL_CLASSES:
        raise AuxbenchError(
            f"Some class names are not in WordNet, so all {len(pool_classes):,} classes of --aux would have to be "
            "embedded. Name the class directories with nouns or wnids, or use a pool of at most "
            f"{MAX_UNRANKED_POOL_CLASSES} classes."
        )
    return pool_classes


def embed_pool(aux_paths: Sequence[PathOrUrl], classes: list[str], embedder: ImageEmbedder) -> dict[str, Tensor]:
    """Embed the first images of each pool class in `aux_paths` that may be related to `classes`, with `embedder`.

    Returns:
        The L2-normalized features, [image, channel], of each pool class by name.
    """
    source_index = scan_sources(aux_paths, "--aux")
    selected_sources = {name: source_index[name] for name in select_pool_classes(classes, sorted(source_index))}
    images: list[ImageItem] = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, sources in extract_deferred_sources(selected_sources, Path(temporary_directory)):
            contents = (content for source in sources for content in source.list_contents().values())
            image_contents = (
                content
                for content in contents
                if not isinstance(content, Directory) and (not isinstance(content, File) or content.is_image())
            )
            images += [(name, content) for content in islice(image_contents, IMAGES_PER_POOL_CLASS)]
        embedded = embedder.embed_images(images, "Embedding the pool")
    for file in embedded.unreadable_files:
        log.warning("Cannot read an image of the pool class %s: %s", file["path"], file["reason"])
    class_names = np.array([images[index][0] for index in embedded.indices])
    return {str(name): embedded.vectors[torch.from_numpy(class_names == name)] for name in np.unique(class_names)}
