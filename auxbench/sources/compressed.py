"""Reads a gzipped tar in a single sequential pass.

ImageNet's per-class tars are yielded as they are reached, so only a few are on disk at a time. All other required
members are copied to one uncompressed tar in the scratch directory, which is then scanned like any other source.
"""

import gzip
import shutil
import tarfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, override

from auxbench.runtime.progress import Progress
from auxbench.sources.archives import (
    build_directory_tree,
    iterate_members,
    list_first_paths,
    list_tar_members,
    open_tar,
    split_member_path,
    wrap_archive_errors,
)
from auxbench.sources.class_source import (
    WNID,
    ClassSource,
    ClassTar,
    ScanOptions,
    SequentialArchive,
    count_and_release,
    normalize_class_name,
)
from auxbench.sources.discovery import find_classes
from auxbench.sources.tree import Directory, DiskFile, File, has_image_suffix
from auxbench.sources.unused import list_unused_entries, log_unused_entries


@dataclass(frozen=True)
class _TemporaryClassTar(ClassTar):
    @override
    def release_files(self) -> None:
        Path(str(self.file.location)).unlink(missing_ok=True)


@dataclass(frozen=True)
class _MemberReader:
    """Attributes only read errors to `archive`, so that a failed write during a copy is reported as a write error."""

    archive: File
    stream: IO[bytes]

    def read(self, size: int = -1, /) -> bytes:
        with wrap_archive_errors(self.archive):
            return self.stream.read(size)


def _find_wnid(parts: list[str]) -> str | None:
    """Returns the innermost of the path components `parts` that is a wnid, ignoring a `.tar` suffix on the last."""
    names = [*parts[:-1], parts[-1].removesuffix(".tar")]
    return next((name.lower() for name in reversed(names) if WNID.fullmatch(name)), None)


@dataclass(frozen=True, kw_only=True)
class CompressedTar(SequentialArchive):
    """A gzipped tar, whose contents are scanned with `options`."""

    options: ScanOptions

    @override
    def is_expensive_to_scan(self) -> bool:
        return any(map(_find_wnid, list_first_paths(self.files[0], count=1)))

    @override
    def get_change_key(self) -> object:
        file_keys = super().get_change_key()
        return [file_keys, self.options.label_column] if self.options.label_column else file_keys

    @override
    def get_count_key(self) -> object:
        key = [self.get_change_key(), self.options.is_classifier]
        table = self.options.label_table
        return [*key, str(table.location), table.get_change_key()] if table else key

    def unpack_files(self, scratch_directory: Path) -> Directory:
        """Decompresses the whole archive into `scratch_directory`, and returns its contents."""
        tar_path = scratch_directory / "all.tar"
        with tarfile.open(tar_path, "w") as archive:
            for member, _, reader in self._iterate_members():
                archive.addfile(member, reader)
        return self._list_copy(tar_path)

    @override
    def extract_classes(
        self, class_names: Collection[str] | None, scratch_directory: Path
    ) -> Iterator[list[ClassSource]]:
        def should_extract(wnid: str, file_name: str) -> bool:
            return class_names is None or wnid in class_names

        remaining_names = set(class_names or ())
        for sources in self._extract_members(should_extract, scratch_directory):
            yield sources
            remaining_names.discard(normalize_class_name(sources[0].label))
            if class_names and not remaining_names:
                return

    @override
    def count_images(self, scratch_directory: Path) -> Counter[str]:
        counts: Counter[str] = Counter()

        def count_or_extract(wnid: str, file_name: str) -> bool:
            """Counts a file with an image suffix by its name alone. Any other must be extracted to be counted."""
            counts[wnid] += has_image_suffix(file_name)
            return not has_image_suffix(file_name)

        for sources in self._extract_members(count_or_extract, scratch_directory):
            counts[sources[0].label] += sum(map(count_and_release, sources))
        return counts

    def _extract_members(
        self, should_extract: Callable[[str, str], bool], scratch_directory: Path
    ) -> Iterator[list[ClassSource]]:
        """Yields each class's sources. `should_extract(wnid, file_name)` filters the members of ImageNet classes."""
        remainder_path = scratch_directory / "rest.tar"
        with tarfile.open(remainder_path, "w") as remainder:
            for member, parts, reader in self._iterate_members():
                wnid = _find_wnid(parts)
                if wnid and not should_extract(wnid, parts[-1]):
                    continue
                if wnid and parts[-1] == f"{wnid}.tar" and member.isfile():
                    class_tar_path = scratch_directory / f"{member.offset}-{wnid}.tar"
                    with class_tar_path.open("wb") as stream:
                        shutil.copyfileobj(reader, stream, 1 << 20)
                    yield [_TemporaryClassTar(wnid, "/".join(parts), DiskFile.from_path(class_tar_path))]
                else:
                    remainder.addfile(member, reader)
                    remainder.members.clear()  # type: ignore[attr-defined]
        yield from self._scan_remainder(remainder_path, scratch_directory)

    def _list_copy(self, tar_path: Path) -> Directory:
        return build_directory_tree(self.files[0].name, list_tar_members(DiskFile.from_path(tar_path)).items())

    def _scan_remainder(self, remainder_path: Path, scratch_directory: Path) -> Iterator[list[ClassSource]]:
        root = self._list_copy(remainder_path)
        items = find_classes(root, self.options)
        log_unused_entries(self.files[0].location, list_unused_entries(root, items))
        sources_by_name: dict[str, list[ClassSource]] = {}
        for item in items:
            if isinstance(item, ClassSource):
                sources_by_name.setdefault(normalize_class_name(item.label), []).append(item)
            elif not item.extra_split:
                for sources in item.extract_classes(None, scratch_directory):
                    sources_by_name.setdefault(normalize_class_name(sources[0].label), []).extend(sources)
        yield from sources_by_name.values()

    def _iterate_members(self) -> Iterator[tuple[tarfile.TarInfo, list[str], _MemberReader]]:
        file = self.files[0]
        with (
            wrap_archive_errors(file),
            file.open() as compressed,
            gzip.open(compressed) as decompressed,
            open_tar(decompressed) as archive,
            Progress(f"Reading {file.name}", file.size, "bytes") as progress,
        ):
            for member in iterate_members(archive, file):
                if (member.isfile() or member.islnk() or member.issym()) and (parts := split_member_path(member.name)):
                    yield member, parts, _MemberReader(file, tarfile.ExFileObject(archive, member))
                progress.advance(compressed.tell() - progress.done)
            decompressed.read(1 << 20)  # gzip verifies its CRC only at the end of the stream
