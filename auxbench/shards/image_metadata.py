"""Removes the metadata from image files, because Pillow rejects a whole file for invalid or oversized metadata."""

import re
import struct
import zlib

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff]")
_JPEG_START_OF_SCAN = 0xDA
_PNG_TRANSPARENCY_LENGTHS = {0: [2], 2: [6], 3: range(257)}  # by colour type
_HEIF_METADATA_ITEM = re.compile(rb"(infe(?:\x02.{7}|\x03.{9}))(?:Exif|mime)", re.DOTALL)
# The tags that define the size, layout, compression and colours of the pixels.
_TIFF_PIXEL_TAGS = {
    *(256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 292, 293, 317, 320, 322, 323, 324, 325, 332, 338, 339),
    *(347, *range(512, 522), 529, 530, 531, 532, 32997, 32998),
}
_TIFF_ORIENTATION_TAG = 274
_TIFF_BYTE_STRING_TAGS = (700, 34675)  # XMP, which may contain the orientation, and the ICC profile


def strip_tiff_tags(data: bytes) -> bytes:
    """Returns the TIFF `data` without those tags of its first page that do not affect the image.

    Pillow stops reading tags at the first invalid one, so it could silently miss a predictor or a palette.
    """
    byte_order = "<" if data.startswith(b"II") else ">"
    is_big_tiff = b"+" in data[2:4]
    offset_type, count_type = ("Q", "Q") if is_big_tiff else ("I", "H")
    count_struct, entry_struct = struct.Struct(byte_order + count_type), struct.Struct(f"{byte_order}HH2{offset_type}")
    [start] = struct.unpack_from(byte_order + offset_type, data, 8 if is_big_tiff else 4)
    [entry_count] = count_struct.unpack_from(data, start)
    entries = []
    for index in range(min(entry_count, 0xFFFF)):
        offset = start + count_struct.size + index * entry_struct.size
        if offset + entry_struct.size > len(data):
            break
        tag, field_type, count, value = entry_struct.unpack_from(data, offset)
        if (
            tag in _TIFF_PIXEL_TAGS
            or (tag == _TIFF_ORIENTATION_TAG and field_type in (3, 4) and count == 1)  # SHORT or LONG
            or (tag in _TIFF_BYTE_STRING_TAGS and field_type in (1, 7) and 8 < count <= len(data) - value)  # bytes
        ):
            entries.append(data[offset : offset + entry_struct.size])
    # The new table ends with a null offset to the next page. It overwrites the old one, so other offsets stay valid.
    table = count_struct.pack(len(entries)) + b"".join(entries) + struct.pack(offset_type, 0)
    return b"".join((memoryview(data)[:start], table, memoryview(data)[start + len(table) :]))


def strip_metadata(data: bytes, image_format: str) -> tuple[bytes, bytes]:
    """Returns the file `data` with only what its pixels depend on, and the removed EXIF block, which may be empty."""
    match image_format:
        case "JPEG":
            return _strip_jpeg(data)
        case "PNG":
            return _strip_png(data)
        case "WEBP":
            return _strip_webp(data)
        case "AVIF" | "HEIF":  # decoders ignore an item of unknown type, and renaming it keeps all offsets valid
            return _HEIF_METADATA_ITEM.sub(rb"\1skip", data), b""
    return data, b""


def _strip_jpeg(data: bytes) -> tuple[bytes, bytes]:
    output, exif, offset = bytearray(data[:2]), b"", 2
    while match := _JPEG_MARKER.search(data, offset):
        start, marker = match.start(), match[0][1]
        if marker == _JPEG_START_OF_SCAN:
            output += data[start:]
            break
        offset = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        payload = data[start + 4 : offset]
        defines_colour_space = payload.startswith((b"JFIF\0", b"Adobe")) and len(payload) >= 12
        if marker < 0xE0 or defines_colour_space:  # application segments and comments start at 0xE0
            output += data[start:offset]
        elif payload.startswith(b"Exif\0"):
            exif = exif or payload
    return bytes(output), exif


def _strip_png(data: bytes) -> tuple[bytes, bytes]:
    output, exif, offset = bytearray(data[:8]), b"", 8
    while offset < len(data):
        chunk = data[offset : offset + 12 + int.from_bytes(data[offset : offset + 4])]
        offset += len(chunk)
        chunk_type, payload = chunk[4:8], chunk[8:-4]
        is_valid_transparency = (
            chunk_type == b"tRNS"
            and len(payload) in _PNG_TRANSPARENCY_LENGTHS.get(data[25], [])
            and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        )
        if chunk_type in (b"IHDR", b"PLTE", b"IDAT", b"IEND") or is_valid_transparency:
            output += chunk
        elif chunk_type == b"eXIf":
            exif = payload
    return bytes(output), exif


def _strip_webp(data: bytes) -> tuple[bytes, bytes]:
    output, exif, offset = bytearray(b"WEBP"), b"", 12
    while offset < len(data):
        length = int.from_bytes(data[offset + 4 : offset + 8], "little")
        chunk = data[offset : offset + 8 + length + length % 2]
        offset += len(chunk)
        if chunk.startswith((b"VP8", b"ALPH", b"ANIM", b"ANMF")):
            output += chunk
        elif chunk.startswith(b"EXIF"):
            exif = chunk[8:]
    return b"RIFF" + len(output).to_bytes(4, "little") + output, exif
