"""The two CIFAR-100 distributions: the pickles `train`, `test` and `meta`, or `train.bin` and `test.bin`."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import override

import numpy as np

from auxbench.sources.class_source import ClassSource, ScanOptions, SequentialArchive, join_relative_path
from auxbench.sources.pickles import decode_text, group_by_class, load_pickle, validate_rgb_images, wrap_pickle_errors
from auxbench.sources.tree import Directory

RECORD_BYTES = 2 + 3 * 32 * 32  # the coarse label, the fine label and three colour planes


def _convert_planes_to_images(planes: np.ndarray) -> np.ndarray:
    """Converts [N, 3072] colour planes to [N, 32, 32, 3] images."""
    return validate_rgb_images(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))


class PythonBatch(SequentialArchive):
    """One split of the Python distribution. `files` is the split's pickle and `meta`."""

    @override
    def extract_classes(
        self, class_names: Collection[str] | None, scratch_directory: Path
    ) -> Iterator[list[ClassSource]]:
        batch, metadata = map(load_pickle, self.files)
        with wrap_pickle_errors(self.files[0]):
            labels = [decode_text(metadata["fine_label_names"][label]) for label in batch["fine_labels"]]
            # Names include the array index, by which the published session lists identify support images.
            image_names = [f"{index:06d}/{decode_text(name)}" for index, name in enumerate(batch.get("filenames", []))]
            yield from group_by_class(self.relative_path, _convert_planes_to_images(batch["data"]), labels, image_names)


class BinaryBatch(SequentialArchive):
    """One split of the binary distribution. `files` is the split's records and `fine_label_names.txt`."""

    @override
    def extract_classes(
        self, class_names: Collection[str] | None, scratch_directory: Path
    ) -> Iterator[list[ClassSource]]:
        records_file, label_names_file = self.files
        with wrap_pickle_errors(records_file):
            records = np.frombuffer(records_file.read(), np.uint8).reshape(-1, RECORD_BYTES)
            label_names = label_names_file.read_lines()
            labels = [label_names[label] for label in records[:, 1]]
            yield from group_by_class(self.relative_path, _convert_planes_to_images(records[:, 2:]), labels)


def detect_layout(directory: Directory, relative_path: str, options: ScanOptions) -> Iterator[SequentialArchive]:
    """Yields an archive for each CIFAR-100 split in `directory`, which is at `relative_path`. Ignores `options`."""
    files = directory.list_files()
    for batch_class, labels_name, suffix in ((PythonBatch, "meta", ""), (BinaryBatch, "fine_label_names.txt", ".bin")):
        if labels_name in files:
            for name in (f"train{suffix}", f"test{suffix}"):
                if name in files:
                    yield batch_class(join_relative_path(relative_path, name), (files[name], files[labels_name]))
            return
