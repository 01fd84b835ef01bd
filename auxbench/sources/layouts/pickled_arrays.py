"""One pickled dict for each split: Gidaris's and Ren's miniImageNet, CIFAR-FS and FC100."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, override

from auxbench.datasets.specs import FEW_SHOT_DATASETS, get_dataset_spec
from auxbench.datasets.tables import read_class_rows
from auxbench.sources.class_source import ClassSource, ListedImages, ScanOptions, SequentialArchive, join_relative_path
from auxbench.sources.pickles import (
    decode_text,
    group_by_class,
    load_pickle,
    raise_missing_class_names,
    validate_rgb_images,
    wrap_pickle_errors,
)
from auxbench.sources.tree import Directory

_SPLIT_FILE = re.compile(r"(.*[_-])?(train|val|validation|test)\.(pickle|pkl)", re.IGNORECASE)
_EXTRA_SPLIT_FILE = re.compile("train_phase_(val|test)")  # Gidaris's images in addition to miniImageNet's 60,000


class PickledSplit(SequentialArchive):
    """One split's pickle, with the keys `image_data` and `class_dict` (Ren) or `data` and `labels` (the others)."""

    @override
    def extract_classes(
        self, class_names: Collection[str] | None, scratch_directory: Path
    ) -> Iterator[list[ClassSource]]:
        content = load_pickle(self.files[0])
        with wrap_pickle_errors(self.files[0]):
            if "class_dict" in content:
                images = validate_rgb_images(content["image_data"])
                for label, image_indices in content["class_dict"].items():
                    class_images = {f"{index:06d}": images[index] for index in sorted(image_indices)}
                    yield [ListedImages(decode_text(label), self.relative_path, class_images)]
            else:
                images = validate_rgb_images(content["data"])
                label_names = self._resolve_label_names(content)
                labels = [label_names[label] for label in content["labels"]]
                yield from group_by_class(self.relative_path, images, labels)

    def _resolve_label_names(self, content: dict[str, Any]) -> dict[int, str]:
        labels = set(map(int, content["labels"]))
        inverted_pairs = [(label, name) for name, label in content.get("catname2label", {}).items()]
        for pairs in (content.get("label2catname", {}).items(), inverted_pairs):
            label_names = {int(label): decode_text(name) for label, name in pairs}
            if labels <= label_names.keys():
                return label_names
        if content["data"].shape[1:3] == (32, 32):
            # A label set that equals a published split's is too unlikely by chance, so these are CIFAR-100 labels.
            for label_names in _iterate_cifar_splits():
                if labels == label_names.keys():
                    return label_names
        raise_missing_class_names(
            self.files[0], "it has only numeric labels, and they are not the CIFAR-100 labels of a published split"
        )


def _iterate_cifar_splits() -> Iterator[dict[int, str]]:
    """Yields the class names, by CIFAR-100 label, of each split of each few-shot data set based on CIFAR-100."""
    for dataset in FEW_SHOT_DATASETS:
        if get_dataset_spec(dataset).is_cifar100:
            class_rows = sorted(read_class_rows(dataset), key=lambda row: row["name"])
            for split in ("train", "val", "test"):
                yield {label: row["name"] for label, row in enumerate(class_rows) if row["split"] == split}


def detect_layout(directory: Directory, relative_path: str, options: ScanOptions) -> Iterator[SequentialArchive]:
    """Yields an archive for each split pickle in `directory`, which is at `relative_path`. Ignores `options`."""
    files = [file for name, file in directory.list_files().items() if _SPLIT_FILE.fullmatch(name)]
    if not files:
        return
    if directory.has_class_directories():
        return  # the subdirectories are the classes, and the pickles are something else
    for file in files:
        match = _EXTRA_SPLIT_FILE.search(file.name)
        extra_split = f"base-{match[1]}" if match else None
        yield PickledSplit(join_relative_path(relative_path, file.name), (file,), extra_split)
