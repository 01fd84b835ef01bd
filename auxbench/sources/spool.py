"""Temporary files of images, which give random access to a class whose rows are spread over a sequential source."""

import io
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, override

from auxbench.sources.class_source import ClassSource, ImageContent
from auxbench.sources.tree import File
from auxbench.storage.files import wrap_write_errors
from auxbench.storage.image_formats import SIGNATURE_BYTES, has_image_signature

_RECORD_HEADER = struct.Struct("<IQ")  # the lengths of the name and of the image that follow it


def append_image(spool_path: Path, name: str, data: bytes) -> None:
    """Appends the encoded image `data`, called `name`, to the file at `spool_path`."""
    encoded_name = name.encode()
    with wrap_write_errors(spool_path), spool_path.open("ab") as stream:
        stream.writelines([_RECORD_HEADER.pack(len(encoded_name), len(data)), encoded_name, data])


@dataclass(frozen=True)
class _SpooledImage(File):
    spool_path: Path
    offset: int
    length: int

    @property
    @override
    def size(self) -> int:
        return self.length

    @property
    @override
    def location(self) -> Path:
        return self.spool_path / self.name

    @override
    def open(self) -> IO[bytes]:
        with self.spool_path.open("rb") as stream:
            stream.seek(self.offset)
            return io.BytesIO(stream.read(self.length))

    @override
    def get_change_key(self) -> object:
        return None

    @override
    def is_image(self) -> bool:
        return True


@dataclass(frozen=True)
class SpooledClass(ClassSource):
    """A class whose images `append_image` wrote to `spool_path`."""

    spool_path: Path

    @override
    def list_contents(self) -> dict[str, ImageContent]:
        contents: dict[str, ImageContent] = {}
        with self.spool_path.open("rb", buffering=1024) as stream:
            while record_header := stream.read(_RECORD_HEADER.size):
                name_length, length = _RECORD_HEADER.unpack(record_header)
                name, offset = stream.read(name_length).decode(), stream.tell()
                header = stream.read(min(length, SIGNATURE_BYTES))
                # Given as bytes, an invalid row counts as an unreadable image. As a file, its name would decide that.
                is_valid = has_image_signature(header)
                contents[name] = _SpooledImage(name, self.spool_path, offset, length) if is_valid else header
                stream.seek(offset + length)
        return contents

    @override
    def release_files(self) -> None:
        self.spool_path.unlink(missing_ok=True)
