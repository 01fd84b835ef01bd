"""Derives class names from the labels of a source, and rejects labels that would merge different classes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from auxbench.errors import AuxbenchError
from auxbench.sources.class_source import (
    WNID,
    ClassDirectory,
    ClassSource,
    ClassTar,
    DeferredClassSource,
    ScanOptions,
    fold_class_name,
    normalize_class_name,
)
from auxbench.sources.walk import parse_split_name

_INDEX_PREFIX = re.compile(r"\d+_(?=[^\W\d])")
_WNID_SUFFIX = re.compile(r"_\(?(n\d{8})\)?$", re.ASCII)


def derive_class_names(labels: Collection[str]) -> dict[str, str]:
    """Returns the class name of each of `labels`, which are all the labels of one source.

    A name is the normalized label, except that `cap_n02954340` becomes its wnid, and `00_apple` becomes `apple`. A
    number is an index only if most labels have one, and it is kept where it distinguishes classes, as in `1_star`.
    """
    names = {label: normalize_class_name(label) for label in labels}
    distinct_names = set(names.values())
    unprefixed = {name: name[match.end() :] for name in distinct_names if (match := _INDEX_PREFIX.match(name))}
    if 2 * len(unprefixed) > len(distinct_names):
        counts = Counter(unprefixed.get(name, name) for name in distinct_names)
        names = {
            label: normalize_class_name(unprefixed[name]) if counts[unprefixed.get(name, "")] == 1 else name
            for label, name in names.items()
        }
    return {label: match[1] if (match := _WNID_SUFFIX.search(name)) else name for label, name in names.items()}


def check_name_collisions(root_name: str, sources: Iterable[ClassSource], options: ScanOptions) -> None:
    """Raises AuxbenchError if `sources` would merge two classes, or two data sets, of the source `root_name`.

    With `options.is_classifier`, labels are not normalized, so fewer of them collide.
    """
    first_locations: dict[str, tuple[list[str], str]] = {}
    first_labels: dict[tuple[str, ...], str] = {}
    for source in sources:
        parents = source.relative_path.removesuffix("/images").split("/")[:-1]
        class_name = (fold_class_name if options.is_classifier else normalize_class_name)(source.label)
        first_label = first_labels.setdefault((*parents, class_name), source.label)
        if fold_class_name(first_label) != fold_class_name(source.label) and not WNID.match(class_name):
            raise AuxbenchError(
                f"{root_name} has both {first_label} and {source.label}, which normalize to the same class name "
                f"{class_name!r}. Merge them, or prefix each with its wnid, as in n02012849-crane."
            )
        if isinstance(source, DeferredClassSource) and source.archive.is_data_set:
            parents = next(iter(source.archive.list_used_paths())).split("/")[:-1]
        elif not isinstance(source, ClassDirectory | ClassTar):
            continue
        branch = [name for name in parents if not parse_split_name(name)]
        first_branch, first_path = first_locations.setdefault(class_name, (branch, source.relative_path))
        if branch != first_branch:
            raise AuxbenchError(
                f"{root_name} has the class {source.label} in both {first_path} and {source.relative_path}, so it "
                "appears to contain several data sets. Pass the directory of one, or repeat --aux to merge them."
            )
