"""Determines which split of a source each image is in, from the names of its directories and files."""

import re
from collections.abc import Collection, Sequence

from auxbench.sources.class_source import ClassDirectory, ClassSource, ClassTar, ClassTree, ListedImages
from auxbench.sources.walk import parse_split_name

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?|dev|eval(?:uation)?)|(?P<test>test(?:ing)?))"
    r"(?=set|data|[^a-z]|$)"
)


def find_split_word(name: str) -> str | None:
    """Returns the split that a word in `name` denotes, as in `train_labels.csv`, or None unless there is only one."""
    splits = {match.lastgroup for match in _SPLIT_WORD.finditer(name.lower())}
    return splits.pop() if len(splits) == 1 else None


def parse_sibling_splits(names: Collection[str]) -> dict[str, str]:
    """Returns the split of each of `names`, the entries of one directory, that denotes one.

    A longer name counts only next to one that differs from it in the split alone, so `seg_train` and `seg_test` are
    splits, but `steam_train` and `test_tube` are not.
    """
    splits = {name: split for name in names if (split := parse_split_name(name))}
    splits_by_pattern: dict[str, dict[str, str]] = {}
    for name in names:
        if split := find_split_word(name):
            pattern = re.sub(r"[\W_\d]+", "", _SPLIT_WORD.sub("", name.lower()))
            splits_by_pattern.setdefault(pattern, {})[name] = split
    for similar_names in splits_by_pattern.values():
        if {"train"} < set(similar_names.values()):
            splits |= similar_names
    return splits


def assign_splits(images: Sequence[tuple[ClassSource, str]]) -> list[str | None]:
    """Returns the split of each of `images`, a source and a name in it, or None for an image that is in no split."""
    locations = [_list_location_parts(source, name) for source, name in images]
    names_by_parent: dict[tuple[str, ...], set[str]] = {}
    for parts in set(locations):
        for depth, name in enumerate(parts):
            names_by_parent.setdefault(parts[:depth], set()).add(name)
    splits_by_parent = {parent: parse_sibling_splits(names) for parent, names in names_by_parent.items()}

    def find_split(parts: tuple[str, ...]) -> str | None:
        # The innermost name decides, because an archive called `train` may wrap all the splits.
        splits = [split for depth, name in enumerate(parts) if (split := splits_by_parent[parts[:depth]].get(name))]
        return splits[-1] if splits else None

    splits_by_location = {parts: find_split(parts) for parts in set(locations)}
    return [
        (source.splits.get(name) if isinstance(source, ListedImages) else None) or splits_by_location[parts]
        for (source, name), parts in zip(images, locations, strict=True)
    ]


def _list_location_parts(source: ClassSource, name: str) -> tuple[str, ...]:
    """Returns the path components above the image `name`, except that of its class, which may be called `train`."""
    parts = source.relative_path.split("/")
    if isinstance(source, ClassDirectory | ClassTree | ClassTar):
        parts = source.relative_path.removesuffix("/images").split("/")[:-1]
    directories = name.split("/")[:-1]
    if isinstance(source, ClassTree):  # `cat/train/1.png`, but not `books/novel/1.png`
        directories = [directory for directory in directories[:1] if find_split_word(directory)]
    # A numeric directory is a row of a Parquet file or an array.
    return *parts, *(directory for directory in directories if directory != source.label and not directory.isdecimal())
