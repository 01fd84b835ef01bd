"""Finds the images of a benchmark's target classes in the `--images` source."""

import re
from dataclasses import dataclass

from auxbench.benchmark.target_classes import TargetClass
from auxbench.datasets.specs import get_dataset_spec
from auxbench.datasets.tables import read_mini_ranks
from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.sources.class_source import WNID, ClassSource, normalize_class_name
from auxbench.sources.scan import SourceIndex, scan_sources
from auxbench.storage.remote_path import PathOrUrl

ILSVRC_CLASS_COUNT = 1000
ILSVRC_MAX_IMAGES_PER_CLASS = 1300
_ILSVRC_HINT = (
    "This benchmark is a subset of ILSVRC-2012, and ImageNet-22k has other files. Pass the ILSVRC-2012 training set as "
    "--images."
)


def find_target_sources(
    images: PathOrUrl, classes: list[TargetClass], dataset: str, *, worker_count: int | None = None
) -> SourceIndex:
    """Returns the class sources of each target class, by class name.

    A class is matched by its name or, if it has exactly one synset, by its wnid. Split directories in the source are
    ignored, because the benchmark defines the splits.

    Args:
        images: The `--images` source.
        classes: The target classes.
        dataset: The data set name.
        worker_count: The number of worker processes for indexing the source, or None for the default.

    Raises:
        AuxbenchError: A class is missing or has no images, two classes match the same images, or `dataset` is a subset
            of ILSVRC-2012 and the source has more classes than ILSVRC-2012.
    """
    # A name is normalized again, because the release that stored it may have folded fewer spellings.
    aliases = {
        target.name: [normalize_class_name(target.name), *(target.wnids if len(target.wnids) == 1 else ())]
        for target in classes
    }
    all_keys = {key for keys in aliases.values() for key in keys}
    expected_wnids = set(filter(WNID.fullmatch, all_keys))
    source_index = scan_sources([images], "--images", expected_wnids, worker_count=worker_count, class_names=all_keys)
    is_ilsvrc_subset = get_dataset_spec(dataset).ilsvrc_subset is not None
    if is_ilsvrc_subset and sum(bool(WNID.fullmatch(key)) for key in source_index) > ILSVRC_CLASS_COUNT:
        raise AuxbenchError(
            f"--images {images} has {len(source_index):,} classes, but ILSVRC-2012 has {ILSVRC_CLASS_COUNT:,}. "
            f"{_ILSVRC_HINT}"
        )
    sources_by_key = source_index | _index_by_full_label(source_index)
    keys_by_name = {name: next((key for key in keys if key in sources_by_key), name) for name, keys in aliases.items()}
    names_by_key: dict[str, str] = {}
    for name, key in keys_by_name.items():
        if (first_name := names_by_key.setdefault(key, name)) != name:
            raise AuxbenchError(
                f"Classes {first_name} and {name} both match {key} in --images {images}. Remove one from --classes, "
                "or create a directory named after each class."
            )
    sources_by_name = {name: sources_by_key.get(key, []) for name, key in keys_by_name.items()}
    if missing_names := [name for name, sources in sources_by_name.items() if not sources]:
        detail = f" It contains {format_truncated_list(source_index, 4)}."
        raise make_missing_classes_error(images, missing_names, dataset, detail)
    empty_names = [
        name for name, sources in sources_by_name.items() if not any(source.has_image() for source in sources)
    ]
    if empty_names:
        raise AuxbenchError(
            f"--images {images} has no image of {format_truncated_list(empty_names)}. Add images of these classes."
        )
    return SourceIndex(sources_by_name, source_index.unused_entries)


def _index_by_full_label(source_index: SourceIndex) -> dict[str, list[ClassSource]]:
    """Groups the sources by normalized label, because a class list may keep an affix such as that of `00_apple`."""
    sources_by_label: dict[str, list[ClassSource]] = {}
    for sources in source_index.values():
        for source in sources:
            sources_by_label.setdefault(normalize_class_name(source.label), []).append(source)
    return {label: source_index.get(label, sources) for label, sources in sources_by_label.items()}


def make_missing_classes_error(
    images: PathOrUrl, missing_names: list[str], dataset: str, detail: str = ""
) -> AuxbenchError:
    """Returns the error for the classes `missing_names` of `dataset` that are not in the source `images`.

    `detail` is an optional extra sentence, with a leading space.
    """
    hint = f"Pass a directory or archive that contains all of {dataset}"
    if get_dataset_spec(dataset).allows_custom_classes:
        hint += ", or another --dataset name for custom classes"
    return AuxbenchError(
        f"--images {images} lacks {len(missing_names):,} of the classes of {dataset}: "
        f"{format_truncated_list(missing_names)}.{detail} {hint}."
    )


@dataclass(frozen=True)
class IlsvrcSubset:
    """The files of one ILSVRC-2012 class that belong to a benchmark.

    Attributes:
        wnid: The class.
        ranks: The 1-based ranks of the files, sorted by file number (miniImageNet), or None for all (tieredImageNet).
    """

    wnid: str
    ranks: list[int] | None

    def select_files(self, file_names: list[str]) -> list[str]:
        """Returns those `file_names` that belong to the benchmark.

        Only ILSVRC training files are named `<wnid>_<number>`. If there are none, the source is assumed to be the
        subset already, and all `file_names` are returned.

        Raises:
            AuxbenchError: The number of training files is impossible for ILSVRC-2012.
        """
        pattern = re.compile(rf"(?:^|/){self.wnid}_(\d+)\.\w+$", re.IGNORECASE)
        numbered_files = sorted((int(match[1]), name) for name in file_names if (match := pattern.search(name)))
        train_files = [name for _, name in numbered_files]
        if not train_files:
            return file_names
        ranks = self.ranks if self.ranks and len(train_files) > len(self.ranks) else range(1, len(train_files) + 1)
        if not ranks[-1] <= len(train_files) <= ILSVRC_MAX_IMAGES_PER_CLASS:
            raise AuxbenchError(
                f"Class {self.wnid} has {len(train_files):,} files, which does not match ILSVRC-2012. {_ILSVRC_HINT}"
            )
        return [train_files[rank - 1] for rank in ranks]


def build_ilsvrc_subsets(dataset: str, classes: list[TargetClass]) -> dict[str, IlsvrcSubset]:
    """Returns the subset of each of `classes` by name, or an empty dict if `dataset` is not from ILSVRC-2012."""
    subset_type = get_dataset_spec(dataset).ilsvrc_subset
    if subset_type is None:
        return {}
    ranks = read_mini_ranks() if subset_type == "ranked" else {}
    return {target.name: IlsvrcSubset(target.name, ranks.get(target.name)) for target in classes}
