"""Encodes USTAR members with the same bytes as webdataset's `TarWriter`, but several times faster."""

import tarfile

_NAME, _SIZE, _CHECKSUM = slice(0, 100), slice(124, 135), slice(148, 154)


def _build_template() -> bytes:
    member = tarfile.TarInfo()
    member.mode, member.uname, member.gname = 0o444, "bigdata", "bigdata"
    return member.tobuf(tarfile.USTAR_FORMAT)


_TEMPLATE = _build_template()
_TEMPLATE_CHECKSUM = int(_TEMPLATE[_CHECKSUM], 8) - sum(_TEMPLATE[_SIZE])


def encode_member(name: str, data: bytes) -> bytes:
    """Returns the header, `data` and padding of the member `name`, which is ASCII and has at most 100 characters."""
    header, encoded_name, size = bytearray(_TEMPLATE), name.encode("ascii"), b"%011o" % len(data)
    header[_NAME], header[_SIZE] = encoded_name.ljust(_NAME.stop, b"\0"), size
    header[_CHECKSUM] = b"%06o" % (_TEMPLATE_CHECKSUM + sum(encoded_name) + sum(size))
    return b"".join((header, data, bytes(-len(data) % tarfile.BLOCKSIZE)))


def encode_trailer(offset: int) -> bytes:
    """Returns the bytes that end an archive whose members take `offset` bytes."""
    marker_size = 2 * tarfile.BLOCKSIZE
    return bytes(marker_size + -(offset + marker_size) % tarfile.RECORDSIZE)
