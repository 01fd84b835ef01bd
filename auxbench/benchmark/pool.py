"""The pool's classes and image counts, from the packaged counts of a release or from `--aux` sources."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from auxbench.config.benchmark import DEFAULT_MIN_IMAGES
from auxbench.datasets.tables import read_release_counts
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.sources.counts import count_images
from auxbench.sources.scan import SourceIndex, scan_sources
from auxbench.storage.remote_path import PathOrUrl
from auxbench.taxonomy.names import format_unknown_names, resolve_synsets
from auxbench.taxonomy.wordnet import load_wordnet

LARGE_POOL_CLASS_COUNT = 5000


@dataclass(frozen=True)
class Pool:
    """The classes of the auxiliary data. The field names are hashed into the benchmark fingerprint.

    Attributes:
        counts: The image count of each class, by wnid.
        named: The senses of each class that its source names by a word instead of a wnid, selected sense first.
    """

    counts: dict[str, int]
    named: dict[str, list[str]] = field(default_factory=dict)

    def get_default_min_images(self) -> int:
        """Returns the default of `--min-images`, which is higher for a pool of the size of ImageNet-22k."""
        small_pool_default, large_pool_default = DEFAULT_MIN_IMAGES
        return large_pool_default if len(self.counts) > LARGE_POOL_CLASS_COUNT else small_pool_default

    def drop_small_classes(self, min_images: int) -> Pool:
        """Returns a sorted pool of the classes with at least `min_images` images. Raises if there are none."""
        counts = {wnid: self.counts[wnid] for wnid in sorted(self.counts) if self.counts[wnid] >= min_images}
        if not counts:
            max_count = max(self.counts.values())
            raise AuxbenchError(
                f"No pool class has at least {min_images:,} images; the largest has {max_count:,}. Lower --min-images."
            )
        return Pool(counts, {name: senses for name, senses in sorted(self.named.items()) if senses[0] in counts})


def scan_pool(aux: Sequence[PathOrUrl]) -> Pool:
    """Counts the images of each class in the sources `aux`, and merges classes that resolve to the same wnid.

    Raises:
        AuxbenchError: A class name is not in WordNet.
    """
    source_index = scan_sources(aux, "--aux")
    counts_by_name = {name: count for name, count in count_images(source_index, aux).items() if count}
    senses_by_name = {name: _rank_senses(name) for name in counts_by_name}
    if unknown_names := [name for name, senses in senses_by_name.items() if not senses]:
        raise AuxbenchError(
            f"These classes in --aux {format_truncated_list(aux)} are not in WordNet 3.0:\n"
            f"{format_unknown_names(unknown_names)}\nRename each to a noun or a wnid, or remove it from the source."
        )
    counts_by_wnid: dict[str, int] = {}
    for name, count in counts_by_name.items():
        wnid = senses_by_name[name][0]
        counts_by_wnid[wnid] = counts_by_wnid.get(wnid, 0) + count
    return Pool(counts_by_wnid, {name: senses for name, senses in senses_by_name.items() if name not in load_wordnet()})


def _rank_senses(name: str) -> list[str]:
    """Returns the physical senses of `name`: first those that are ImageNet classes, then by frequency."""
    return sorted(
        load_wordnet().filter_physical_senses(resolve_synsets(name)),
        key=lambda wnid: wnid not in read_release_counts("fall11"),
    )


def list_pruning_senses(senses_by_name: dict[str, list[str]], prune_ancestors: bool) -> list[list[str]]:
    """Returns the senses by which each pool class in `senses_by_name`, as in `Pool.named`, is pruned.

    With `prune_ancestors`, these include the senses that are not physical, such as the sport `basketball`. Without it,
    the levels stay those of release 0.2.0.
    """
    return [[*senses, *(resolve_synsets(name) if prune_ancestors else ())] for name, senses in senses_by_name.items()]


def find_pool_sources(
    aux: Sequence[PathOrUrl],
    wnids: Collection[str],
    senses_by_name: dict[str, list[str]],
    *,
    worker_count: int | None = None,
) -> SourceIndex:
    """Returns the class sources of each pool class, by wnid.

    Args:
        aux: The `--aux` sources.
        wnids: The classes that an archive is assumed to contain if it is too expensive to scan.
        senses_by_name: The senses of each class that is named by a word, as in `Pool.named`.
        worker_count: The number of worker processes for indexing a source, or None for the default.
    """
    source_index = scan_sources(aux, "--aux", wnids, worker_count=worker_count)
    sources_by_wnid = SourceIndex(unused_entries=source_index.unused_entries)
    for name, sources in sorted(source_index.items()):
        wnid = senses_by_name[name][0] if name in senses_by_name else name
        sources_by_wnid.setdefault(wnid, []).extend(sources)
    return sources_by_wnid
