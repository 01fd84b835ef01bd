"""Recognizes image files by suffix or by signature, without importing a decoder."""

import re

SIGNATURE_BYTES = 64
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k"),
)
# Images that cannot be decoded. Most RAW files have a TIFF signature, but a TIFF decoder finds only their preview.
RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw", ".raw")
UNSUPPORTED_IMAGE_SUFFIXES = (*RAW_SUFFIXES, ".jxl", ".psd", ".svg", ".eps", ".exr", ".tga", ".pcx", ".qoi", ".dcm")

# The keys are Pillow's format names. The first match wins: an AVIF file also lists the generic HEIF brands.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF.{4}WEBP",
    "AVIF": rb".{4}ftyp(?:.{4})*?avi[fs]",
    "HEIF": rb".{4}ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"(?:II|MM)(?:[*+]\0|\0[*+])",
    "PPM": rb"P[1-6f]\s+[\d#]",
    "JPEG2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  \r\n\x87\n",
}
_SIGNATURE_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), signature) for name, signature in _SIGNATURES.items()), re.DOTALL
)


def detect_image_format(header: bytes) -> str | None:
    """Returns Pillow's name for the format of a file that starts with `header`, or None if it is not supported."""
    match = _SIGNATURE_PATTERN.match(header, 0, SIGNATURE_BYTES)
    return match.lastgroup if match else None


def has_image_signature(header: bytes) -> bool:
    """Returns whether `header`, the first `SIGNATURE_BYTES` bytes of a file, is that of a supported image format."""
    return detect_image_format(header) is not None
