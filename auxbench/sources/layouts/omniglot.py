"""Omniglot: `<alphabet>/characterNN/` directories, or its two zip files side by side.

Every alphabet has a `character01`, so a class is named `<alphabet>_characterNN`. The layout applies only if the
benchmark has classes with such names, so that it never renames the classes of another source.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import override

from auxbench.sources.archives import open_archive
from auxbench.sources.class_source import (
    ClassDirectory,
    ClassSource,
    ScanOptions,
    join_relative_path,
    normalize_class_name,
)
from auxbench.sources.tree import Directory

_PART_NAMES = ("images_background", "images_evaluation")


@dataclass(frozen=True)
class _ZippedCharacter(ClassDirectory):
    """A character's directory inside the zip file at `archive_path`, relative to the source root."""

    archive_path: str

    @override
    def list_used_paths(self) -> Collection[str]:
        return [self.archive_path]


def detect_layout(directory: Directory, relative_path: str, options: ScanOptions) -> Iterator[ClassSource]:
    """Yields the characters in `directory`, which is at `relative_path`, if they are among `options.class_names`."""
    if not any("_character" in name for name in options.class_names):
        return
    yield from _iterate_characters(directory, relative_path, options)
    if not directory.list_directories().keys().isdisjoint(_PART_NAMES):  # extracted; the scan descends into them
        return
    for part_name in _PART_NAMES:
        file = directory.list_files().get(f"{part_name}.zip")
        if file and (archive := open_archive(file)) and (part := archive.find_directory(part_name)):
            archive_path = join_relative_path(relative_path, file.name)
            for name, alphabet in part.list_directories().items():
                alphabet_path = join_relative_path(relative_path, f"{part_name}/{name}")
                for source in _iterate_characters(alphabet, alphabet_path, options):
                    yield _ZippedCharacter(source.label, source.relative_path, source.directory, archive_path)


def _iterate_characters(alphabet: Directory, relative_path: str, options: ScanOptions) -> Iterator[ClassDirectory]:
    for name, character in alphabet.list_directories().items():
        if (
            name.startswith("character")
            and normalize_class_name(label := f"{alphabet.name}_{name}") in options.class_names
        ):
            yield ClassDirectory(label, join_relative_path(relative_path, name), character)
