"""The types that layout detectors receive and yield.

A `ClassSource` gives random access to one class's images. A `SequentialArchive` must be extracted to get class sources.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, override

import numpy as np
from numpy.typing import NDArray

from auxbench.sources.archives import list_tar_members
from auxbench.sources.tree import Directory, File, filter_images, has_image_below, iterate_files, list_change_keys

type ImageContent = File | bytes | NDArray[np.uint8]  # an image file, its bytes, or [height, width, 3] RGB pixels
type ScanItem = ClassSource | SequentialArchive

WNID = re.compile(r"n\d{8}(?![^\W_])", re.IGNORECASE | re.ASCII)
UNLABELLED = ""  # the label under which an archive counts its images that have no class


def fold_class_name(label: str) -> str:
    """Returns `label` without the differences that a reader ignores: case, Unicode form and word separators."""
    label = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", label).casefold())
    return re.sub(r"[\s_\u2010-]+", "_", label.strip().replace("\u2019", "'"))


def normalize_class_name(label: str) -> str:
    """Returns the canonical spelling of `label`.

    `Aquarium Fish`, `aquarium-fish` and `002.Aquarium_fish` all become `aquarium_fish`. A label that starts with a
    wnid, such as `n02085620-Chihuahua`, becomes that wnid.
    """
    name = re.sub(r"^\d+\._?(?=[^\W\d])", "", fold_class_name(label))
    return wnid[0] if (wnid := WNID.match(name)) else name


@dataclass(frozen=True)
class ScanOptions:
    """Options that a scan passes to every layout detector.

    Attributes:
        worker_count: Number of processes that a layout may use to index a source, or None for one per CPU core.
        label_column: The column of a table that the user selected with `PATH#COLUMN`, if any.
        class_names: The normalized names of the benchmark's classes, which select a label column by default.
        is_classifier: Whether the scan is for `fit`. Its labels need not be in WordNet, so they may be numbers, and
            each top-level directory is one class with all the images below it.
        allows_single_class: Whether a lone top-level directory is a class for `fit`, and not a wrapper of the classes.
        allows_empty_classes: Whether a source may have no image at all, if it has empty class directories.
        label_table: The table that the user named with `--labels`, which replaces any other labels.
    """

    worker_count: int | None = None
    label_column: str | None = None
    class_names: frozenset[str] = frozenset()
    is_classifier: bool = False
    allows_single_class: bool = False
    allows_empty_classes: bool = False
    label_table: File | None = None


@dataclass(frozen=True)
class ClassSource(ABC):
    """The images of one class at one location in a source.

    Attributes:
        label: The class name as the source spells it.
        relative_path: The location of the images, relative to the source root.
    """

    label: str
    relative_path: str

    @abstractmethod
    def list_contents(self) -> Mapping[str, ImageContent | Directory]:
        """Returns the entries by name, in an order that depends only on the source."""

    def get_change_key(self) -> object:
        """Returns JSON data that changes whenever an image does, without reading any image."""
        return list_change_keys(self.list_contents())

    def count_images(self) -> int:
        """Counts the in-memory images and the image files."""
        contents = self.list_contents().values()
        image_files = filter_images(content for content in contents if isinstance(content, File))
        return sum(1 for _ in image_files) + sum(not isinstance(content, File | Directory) for content in contents)

    def list_used_paths(self) -> Collection[str]:
        """Returns the paths of the files and whole directories that the class is read from, relative to the root."""
        return [self.relative_path]

    def get_count_key(self) -> object:
        """Returns JSON data that changes whenever the image count may have, or None if counting is cheap."""
        return None

    def has_image(self) -> bool:
        """Returns whether there is at least one image."""
        return self.count_images() > 0

    def release_files(self) -> None:  # noqa: B027
        """Deletes any temporary files. Called once the class has been sharded or counted."""


@dataclass(frozen=True)
class ListedImages(ClassSource):
    """A class defined by `images`, an explicit mapping from image name to content.

    `label_paths` are the files that define the mapping, relative to the source root. `splits` has the split of each
    image to which those files assign one.
    """

    images: Mapping[str, ImageContent]
    label_paths: tuple[str, ...] = ()
    splits: Mapping[str, str] = field(default_factory=dict)

    @override
    def list_used_paths(self) -> Collection[str]:
        return [*self.label_paths, *(join_relative_path(self.relative_path, name) for name in self.images)]

    @override
    def list_contents(self) -> Mapping[str, ImageContent]:
        return self.images


@dataclass(frozen=True)
class ClassDirectory(ClassSource):
    """A class whose images are the files in `directory`."""

    directory: Directory

    @override
    def list_contents(self) -> Mapping[str, File | Directory]:
        return self.directory.list_entries()

    @override
    def get_change_key(self) -> object:
        return self.directory.get_change_key()

    @override
    def get_count_key(self) -> object:
        return self.directory.get_count_key()

    @override
    def has_image(self) -> bool:
        return self.directory.has_image()


@dataclass(frozen=True)
class ClassTree(ClassSource):
    """A class whose images are the files in `directory` and in all its subdirectories."""

    directory: Directory

    @override
    def list_contents(self) -> Mapping[str, File | Directory]:
        return dict(iterate_files(self.directory))

    @override
    def has_image(self) -> bool:
        return has_image_below(self.directory)


@dataclass(frozen=True)
class ClassTar(ClassSource):
    """A class whose images are the members of the uncompressed tar `file`."""

    file: File

    @override
    def list_contents(self) -> Mapping[str, File]:
        return dict(sorted(list_tar_members(self.file).items()))

    @override
    def get_change_key(self) -> object:
        return self.file.get_change_key()

    @override
    def get_count_key(self) -> object:
        return self.file.get_change_key()


@dataclass(frozen=True)
class SequentialArchive(ABC):
    """Data without random access, such as a pickle or a compressed tar.

    Attributes:
        relative_path: The location of the archive, relative to the source root.
        files: The data file, followed by any files that label it.
        extra_split: For images that are not part of the data set itself, their split, such as `base-val`. Such an
            archive is read only on request.
        is_data_set: Whether such an archive in another directory, with the same classes, is a different data set.
    """

    relative_path: str
    files: tuple[File, ...]
    extra_split: str | None = None

    is_data_set: ClassVar[bool] = False

    @abstractmethod
    def extract_classes(
        self, class_names: Collection[str] | None, scratch_directory: Path
    ) -> Iterator[list[ClassSource]]:
        """Yields one list for each class, with all of that class's sources.

        Args:
            class_names: Normalized names of the required classes, or None for all. Others may be yielded too.
            scratch_directory: An existing directory for temporary files.
        """

    def count_images(self, scratch_directory: Path) -> Counter[str]:
        """Counts the images of each label, using `scratch_directory` for temporary files."""
        groups = self.extract_classes(None, scratch_directory)
        return Counter({sources[0].label: sum(map(count_and_release, sources)) for sources in groups})

    def is_expensive_to_scan(self) -> bool:
        """Returns whether a separate pass, only to list the classes, would take too long."""
        return False

    def get_change_key(self) -> object:
        """Returns JSON data that changes whenever one of the files does."""
        return [file.get_change_key() for file in self.files]

    def get_count_key(self) -> object:
        """Returns JSON data that changes whenever the result of `count_images` may have."""
        return self.get_change_key()

    def list_used_paths(self) -> Collection[str]:
        """Returns the paths of `files`, relative to the source root."""
        return [join_relative_path(self.relative_path.rpartition("/")[0], file.name) for file in self.files]


def count_and_release(source: ClassSource) -> int:
    """Returns the image count of `source`, and deletes its temporary files."""
    image_count = source.count_images()
    source.release_files()
    return image_count


@dataclass(frozen=True)
class DeferredClassSource(ClassSource):
    """A placeholder for a class's sources in an archive that has not been extracted yet.

    Attributes:
        archive: The archive to extract.
        image_count: The number of images, or None if the archive was not scanned and may not contain the class.
    """

    archive: SequentialArchive
    image_count: int | None

    @override
    def list_contents(self) -> Mapping[str, ImageContent]:
        raise RuntimeError(f"{self.relative_path} has not been extracted. Call extract_deferred_sources() first.")

    @override
    def get_change_key(self) -> object:
        return self.archive.get_change_key()

    @override
    def count_images(self) -> int:
        return self.image_count or 0

    @override
    def has_image(self) -> bool:
        return self.image_count != 0


def join_relative_path(parent: str, name: str) -> str:
    """Joins `name` to the relative path `parent`, which is empty for the source root."""
    return f"{parent}/{name}" if parent else name
