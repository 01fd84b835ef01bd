"""Ren's tieredImageNet: `<split>_labels.pkl` with `<split>_images_png.pkl` or `<split>_images.npz`.

The copy on Zenodo has the same files, each with a prefix.
"""

import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import override

import numpy as np

from auxbench.datasets.tables import read_class_rows
from auxbench.sources.archives import check_decompressed_size
from auxbench.sources.class_source import ClassSource, ImageContent, ScanOptions, SequentialArchive, join_relative_path
from auxbench.sources.pickles import (
    decode_text,
    group_by_class,
    load_byte_arrays,
    load_pickle,
    raise_missing_class_names,
    validate_rgb_images,
    wrap_pickle_errors,
)
from auxbench.sources.tree import Directory
from auxbench.storage.files import wrap_read_errors

CLASS_LIST_FILES = ("class_names.txt", "synsets.txt")
ZENODO_PREFIX = "tiered-imagenet-"


class TieredSplit(SequentialArchive):
    """One split. `files` is the images, the labels, and the two `CLASS_LIST_FILES` if both exist."""

    @override
    def count_images(self, scratch_directory: Path) -> Counter[str]:
        return Counter(self._read_image_wnids())

    @override
    def extract_classes(
        self, class_names: Collection[str] | None, scratch_directory: Path
    ) -> Iterator[list[ClassSource]]:
        wnids = self._read_image_wnids()
        with wrap_pickle_errors(self.files[0]):
            yield from group_by_class(self.relative_path, self._load_images(), wnids)

    def _load_images(self) -> Sequence[ImageContent] | np.ndarray:
        file = self.files[0]
        if not file.name.endswith(".npz"):
            return load_byte_arrays(file)
        with wrap_read_errors(file.location, "Download it again.", zipfile.BadZipFile), file.open() as stream:
            arrays = np.load(stream, allow_pickle=False)
            check_decompressed_size("images", arrays.zip.getinfo("images.npy").file_size, file)
            return validate_rgb_images(arrays["images"])[..., ::-1]  # stored as BGR

    def _read_image_wnids(self) -> list[str]:
        _, labels_file, *class_lists = self.files
        content = load_pickle(labels_file)
        with wrap_pickle_errors(labels_file):
            if "label_specific_str" not in content:
                raise_missing_class_names(labels_file, "it has only numeric labels, whose order was never published")
            if not class_lists:
                raise_missing_class_names(
                    labels_file, f"its labels require {' and '.join(CLASS_LIST_FILES)} in the same directory"
                )
            names_file, synsets_file = class_lists
            name_wnid_pairs = list(zip(names_file.read_lines(), synsets_file.read_lines(), strict=True))
            labels = content["label_specific"]
            label_names = {label: decode_text(content["label_specific_str"][label]).strip() for label in set(labels)}
            wnids = {label: self._resolve_wnid(name, name_wnid_pairs) for label, name in label_names.items()}
            return [wnids[label] for label in labels]

    def _resolve_wnid(self, class_name: str, name_wnid_pairs: list[tuple[str, str]]) -> str:
        labels_file = self.files[1]
        wnids = {wnid for name, wnid in name_wnid_pairs if name == class_name}
        if len(wnids) > 1:  # ILSVRC has two classes called `crane`, so keep the one in this file's split
            file_name = labels_file.name.removeprefix(ZENODO_PREFIX)
            wnids &= {row["name"] for row in read_class_rows("tiered") if file_name.startswith(row["split"])}
        if len(wnids) != 1:
            raise_missing_class_names(labels_file, f"{CLASS_LIST_FILES[0]} does not map {class_name!r} to one wnid")
        return wnids.pop()


def detect_layout(directory: Directory, relative_path: str, options: ScanOptions) -> Iterator[SequentialArchive]:
    """Yields each tieredImageNet split in `directory`, which is at `relative_path`. Ignores `options`."""
    files = {name.removeprefix(ZENODO_PREFIX): file for name, file in directory.list_files().items()}
    class_lists = [files[name] for name in CLASS_LIST_FILES] if files.keys() >= set(CLASS_LIST_FILES) else []
    for name, file in files.items():
        split, _, suffix = name.partition("_images")
        if suffix not in ("_png.pkl", ".npz") or (suffix == ".npz" and f"{split}_images_png.pkl" in files):
            continue
        if split.startswith("train_") and "train_labels.pkl" in files:  # incremental subsets of the same images
            continue
        labels_name = f"{split}_labels.pkl"
        if labels_name not in files:
            raise_missing_class_names(file, f"{labels_name} is not in the same directory")
        yield TieredSplit(join_relative_path(relative_path, file.name), (file, files[labels_name], *class_lists))
