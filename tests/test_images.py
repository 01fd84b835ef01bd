"""Reading source images: formats, metadata, sample ranges, size limits and skipped files."""

import errno
import io
import os
import random
import struct
import subprocess
import sys
import zipfile
import zlib
from dataclasses import dataclass
from itertools import product

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from auxbench.errors import AuxbenchError
from auxbench.shards.images import UnusableImageError, decode_image, prepare_image
from auxbench.shards.jobs import ShardJob
from auxbench.shards.skipped import SkippedImageStats
from auxbench.shards.source_images import is_unread_image, iterate_source_images
from auxbench.sources.archives import list_zip_members
from auxbench.sources.class_source import ClassDirectory, ListedImages
from auxbench.sources.tree import DiskDirectory, DiskFile
from auxbench.storage.image_formats import has_image_signature
from tests.helpers import IMAGES_PER_CLASS, encode_image, make_image, write_files

SIZE = 32
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000"]
EXIF_FORMATS = ["JPEG", "PNG", "WEBP"]
IMAGE = make_image("any")
PIXELS = np.asarray(IMAGE)
ROTATED_PIXELS = np.rot90(PIXELS, -1)  # EXIF orientation 6
GRADIENT = np.linspace(0, 255, SIZE * SIZE).round().reshape(SIZE, SIZE)
COLOUR_GRADIENT = np.dstack([GRADIENT, GRADIENT.T, 255 - GRADIENT])


def encode_file(image_format, image=IMAGE, **options):
    if image_format == "HEIF":
        pillow_heif.from_pillow(image).save(stream := io.BytesIO(), quality=90, **options)
        return stream.getvalue()
    return encode_image(
        image, image_format, **({"quality": 95} if image_format in (*EXIF_FORMATS, "AVIF") else {}), **options
    )


def encode_tiff(samples, **options):
    tifffile.imwrite(stream := io.BytesIO(), samples, **{"photometric": "rgb" if samples.ndim == 3 else None} | options)
    return stream.getvalue()


def make_exif(*entries):
    """Returns an EXIF block with orientation 6 and the (tag, type, count, 4-byte value) `entries`."""
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in [(274, 3, 1, b"\6"), *entries])
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries) + 1) + fields + bytes(4)


def make_png_chunk(chunk_type, payload):
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


def read_pixels(data):
    return decode_image(prepare_image(data, SIZE).encoded)


def assert_decodes_to(data, expected, max_mean_error=3):
    expected = np.atleast_3d(expected).astype(float)
    assert np.abs(read_pixels(data) - expected).mean() <= max_mean_error


def read_class(source):
    job = ShardJob(directory=None, split="train", name="a", label=0, sources=[source], image_size=SIZE)
    skipped_files = []
    return [name for name, _ in iterate_source_images(job, skipped_files)], dict(skipped_files)


@pytest.mark.parametrize("image_format", FORMATS)
def test_each_format_is_recognized_and_decoded_unless_truncated(image_format):
    data = encode_file(image_format)
    assert has_image_signature(data[:64])
    assert_decodes_to(data, PIXELS)
    with pytest.raises(UnusableImageError):
        read_pixels(data[: len(data) * 9 // 10])


@pytest.mark.parametrize("header", [b"", b"BMW models\n" * 6, b"P1 is a label", b"\0\0\0\x18ftypmp42", b"RIFF1234WAVE"])
def test_other_files_have_no_image_signature(header):
    assert not has_image_signature(header)


@pytest.mark.parametrize("image_format", [*EXIF_FORMATS, "AVIF", "HEIF", "TIFF"])
def test_orientation_is_applied_once(image_format):
    assert_decodes_to(encode_file(image_format, exif=make_exif()), ROTATED_PIXELS)


@pytest.mark.parametrize("image_format", EXIF_FORMATS)
def test_invalid_exif_does_not_block_the_pixels(image_format):
    assert_decodes_to(encode_file(image_format, exif=make_exif((282, 2, 3, b"72"))), ROTATED_PIXELS)
    assert_decodes_to(encode_file(image_format, exif=b"Exif\0\0invalid header"), PIXELS)


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
def test_invalid_exif_item_does_not_block_the_pixels(image_format):
    (exif := Image.Exif())[271] = "camera"
    data = encode_file(image_format, exif=exif.tobytes())
    assert b"MM\0*" in data
    assert_decodes_to(data.replace(b"MM\0*", b"junk"), PIXELS)


@pytest.mark.parametrize(
    "chunk",
    [
        make_png_chunk(b"zTXt", b"comment\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))),
        make_png_chunk(b"iCCP", b"profile\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))),
        make_png_chunk(b"pHYs", bytes(9))[:-4] + bytes(4),
        make_png_chunk(b"sRGB", b""),
        make_png_chunk(b"tRNS", b"x"),
    ],
    ids=lambda chunk: chunk[4:8].decode(),
)
@pytest.mark.parametrize("offset", [33, -12], ids=["before_pixels", "after_pixels"])
def test_invalid_png_chunk_does_not_block_the_pixels_or_the_orientation(chunk, offset):
    for options, expected in [({}, PIXELS), ({"exif": make_exif()}, ROTATED_PIXELS)]:
        data = encode_file("PNG", **options)
        assert_decodes_to(data[:offset] + chunk + data[offset:], expected, 0)


@pytest.mark.parametrize("segment", [b"\xe0\0\x06JFIF", b"\xee\0\x07Adobe", b"\xe2\0\x0eICC_PROFILE\0"])
def test_truncated_jpeg_segment_does_not_block_the_pixels(segment):
    assert_decodes_to(b"\xff\xd8\xff" + segment + encode_file("JPEG", exif=make_exif())[2:], ROTATED_PIXELS)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_without_an_end_marker_is_read(progressive):
    assert_decodes_to(encode_file("JPEG", progressive=progressive)[:-2], PIXELS)


def test_webp_with_truncated_metadata_is_read():
    assert_decodes_to(encode_file("WEBP", xmp=b"x" * 100)[:-50], PIXELS)


@pytest.mark.parametrize("expected", [GRADIENT, COLOUR_GRADIENT], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("dtype", "scale", "offset", "options"),
    [
        *[("uint16", scale, 0, {}) for scale in (1, 4, 16, 64, 257)],
        ("uint16", 4, 0, {"bitspersample": 10}),
        ("uint16", 16, 0, {"bitspersample": 12}),
        ("uint16", 16, 0, {"compression": "lzw", "byteorder": ">"}),
        ("uint16", 16, 0, {"bigtiff": True, "tile": (16, 16)}),
        ("int16", 10, -1000, {}),
        ("uint32", 0x01010101, 0, {}),
        *[(dtype, 1 / 255, 0, {}) for dtype in ("float16", "float32", "float64")],
        *[("float32", scale, 0, {}) for scale in (1e-6, 0.02, 1, 16, 1e6)],
        ("float32", 2 / 255, -1, {}),
    ],
)
def test_tiff_samples_are_scaled_to_8_bits(expected, dtype, scale, offset, options):
    assert_decodes_to(encode_tiff((expected * scale + offset).astype(dtype), **options), expected, 1)


@pytest.mark.parametrize("expected", [GRADIENT, COLOUR_GRADIENT], ids=["grey", "colour"])
@pytest.mark.parametrize("scale", [4, 16, 257])
def test_16_bit_png_samples_are_scaled_to_8_bits(expected, scale):
    assert_decodes_to(bytes(imagecodecs.png_encode((expected * scale).astype(np.uint16))), expected, 0)


def test_dark_images_are_not_brightened():
    dark = GRADIENT // 8
    assert_decodes_to(encode_tiff((dark * 257).astype(np.uint16)), dark, 0)
    assert_decodes_to(encode_tiff((dark * 16).astype(np.uint16), bitspersample=12), dark, 0)
    assert_decodes_to(encode_tiff((dark / 255).astype(np.float32)), dark, 0)


def test_tiff_layout_tags_are_applied():
    samples = (COLOUR_GRADIENT / 255).astype(np.float32)
    assert_decodes_to(encode_tiff(samples.transpose(2, 0, 1), planarconfig="separate"), COLOUR_GRADIENT, 0)
    assert_decodes_to(encode_tiff(samples, extratags=[(274, "H", 1, 6)]), np.rot90(COLOUR_GRADIENT, -1), 0)
    assert_decodes_to(encode_tiff(np.dstack([samples, 0 * samples[..., 0]]), extrasamples=[2]), 255, 0)
    assert_decodes_to(encode_tiff((GRADIENT * 257).astype(np.uint16), photometric="miniswhite"), 255 - GRADIENT, 0)
    assert_decodes_to(encode_tiff(np.where(GRADIENT, GRADIENT / 255, np.nan)), GRADIENT, 0)


@pytest.mark.parametrize(("image_format", "mode"), [("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "LAB"), ("TIFF", "P")])
def test_colour_modes_are_converted(image_format, mode):
    assert_decodes_to(encode_file(image_format, IMAGE.convert(mode, palette=Image.Palette.ADAPTIVE)), PIXELS)


@pytest.mark.parametrize("mode", ["RGB", "P", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}])
def test_invalid_tiff_tag_does_not_change_the_pixels(mode, options):
    image = IMAGE.convert(mode)
    data = encode_file("TIFF", image, description="text", **options)
    offset = data.index(struct.pack("<HHI", 270, 2, 5))
    for tag, field_type, count in product([270, 274, 282, 700, 34665, 34675], [2, 3, 7, 99], [3, 2**28]):
        entry = struct.pack("<HHII", tag, field_type, count, 2**31)
        assert_decodes_to(data[:offset] + entry + data[offset + 12 :], image.convert("RGB"), 0)


def test_only_a_profile_far_from_srgb_is_applied():
    def make_profile(primaries, gamma):
        return imagecodecs.cms_profile("rgb", whitepoint=[0.3127, 0.329, 1], primaries=primaries, gamma=gamma)

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    display_p3 = make_profile([0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1], 2.2)
    for profile in (srgb, display_p3, imagecodecs.cms_profile("adobergb"), b"invalid"):
        assert_decodes_to(encode_file("PNG", icc_profile=profile), PIXELS, 0)
    linear = make_profile([0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1], 1.0)
    assert_decodes_to(encode_file("PNG", icc_profile=linear), 255 * (1.055 * (PIXELS / 255) ** (1 / 2.4) - 0.055), 1)


@pytest.mark.slow
def test_200_megapixel_jpeg_is_read_in_bounded_memory(tmp_path):
    IMAGE.convert("L").resize((16384, 12288), Image.Resampling.NEAREST).save(path := tmp_path / "photo.jpg")
    script = (
        "import sys, psutil; from auxbench.shards.images import prepare_image; process = psutil.Process();"
        "before = process.memory_info().rss; image = prepare_image(open(sys.argv[1], 'rb').read(), 32);"
        "assert process.memory_info().rss - before < 100 << 20; assert 'pillow_heif' not in sys.modules;"
        "sys.stdout.buffer.write(image.encoded)"
    )
    encoded = subprocess.run([sys.executable, "-c", script, path], check=True, stdout=subprocess.PIPE).stdout
    assert_decodes_to(encoded, IMAGE.convert("L").resize((SIZE, SIZE), box=(4, 0, 28, 32)), 4)


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_decompression_bombs_are_refused(side):
    png, jpeg = encode_file("PNG"), encode_file("JPEG")
    header = make_png_chunk(b"IHDR", struct.pack(">II", side, side) + png[24:29])
    for data in (
        png[:8] + header + png[33:],
        png[:8] + header + make_png_chunk(b"sRGB", b"") + png[33:],
        jpeg.replace(struct.pack(">BHH", 8, SIZE, SIZE), struct.pack(">BHH", 8, side, side), 1),
        encode_tiff(COLOUR_GRADIENT).replace(struct.pack("<HII", 4, 1, SIZE), struct.pack("<HII", 4, 1, side)),
    ):
        with pytest.raises(UnusableImageError, match="limit of"):
            read_pixels(data)


@pytest.mark.parametrize("image_format", EXIF_FORMATS)
def test_random_exif_tags_never_block_the_pixels(image_format):
    generator = random.Random(0)
    tags = [256, 271, 282, 283, 296, 700, 34665, 34853, 37500, 40965]
    for _ in range(100):
        entries = [
            (tag, generator.randrange(15), generator.choice([0, 1, 3, 2**31]), generator.choice([b"\x08", b"\xff" * 4]))
            for tag in generator.sample(tags, 3)
        ]
        assert_decodes_to(encode_file(image_format, exif=make_exif(*entries)), ROTATED_PIXELS)


@pytest.mark.parametrize("image_format", [*FORMATS, "float TIFF"])
def test_a_randomly_corrupted_file_is_either_decoded_or_skipped(image_format):
    generator = random.Random(0)
    if image_format == "float TIFF":
        original = encode_tiff(COLOUR_GRADIENT.astype(np.float32), compression="lzw")
    else:
        original = encode_file(image_format, exif=make_exif())
    for _ in range(100):
        data = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            offset = generator.randrange(min(len(data), generator.choice([300, len(data)])))
            data[offset : offset + generator.choice([1, 1, 1, 8])] = generator.randbytes(generator.choice([1, 1, 1, 8]))
        try:
            assert read_pixels(bytes(data)).shape == (SIZE, SIZE, 3)
        except UnusableImageError as error:
            assert str(error)
            assert is_unread_image(str(error))


def test_every_file_of_a_class_is_read_or_listed(tmp_path):
    png = encode_file("PNG")
    images = {"a.heic": encode_file("HEIF"), "b": png, "c.txt": png, "d.dng": png, "e.dat": png + bytes(1 << 17)}
    unread_images = {"f.NEF": encode_file("TIFF"), "g.jxl": b"x", "h.jpg": b"x", "more/i.png": png, "more/j/k": png}
    other_files = {"README": b"text", "empty.txt": b"", "more/notes.txt": b"text"}
    write_files(tmp_path, images | unread_images | other_files)
    for name, target in {"broken": "missing", "loop.png": "loop.png", "more/parent": "..", "more/self": "."}.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "video.mp4").open("wb") as stream:
        stream.truncate(1 << 30)
    names, reasons = read_class(ClassDirectory("a", "", DiskDirectory("a", str(tmp_path))))
    assert names == list(images)
    assert {name: is_unread_image(reason) for name, reason in reasons.items()} == (
        dict.fromkeys([*unread_images, "broken", "loop.png"], True)
        | dict.fromkeys([*other_files, "pipe", "video.mp4"], False)
    )


def test_a_corrupt_zip_member_is_skipped(tmp_path):
    png = encode_file("PNG")
    with zipfile.ZipFile(path := tmp_path / "images.zip", "w") as archive:
        archive.writestr("corrupt.png", png)
        archive.writestr("valid.png", png)
    path.write_bytes(path.read_bytes().replace(b"IDAT", b"junk", 1))
    source = ListedImages("a", "", list_zip_members(DiskFile.from_path(path)))
    assert read_class(source) == (["valid.png"], {"corrupt.png": "a corrupt archive member"})


@dataclass(frozen=True)
class FailingFile(DiskFile):
    """Raises `error_number` when it is opened. File modes cannot be used, because they do not apply to root."""

    error_number: int

    def open(self):
        raise OSError(self.error_number, os.strerror(self.error_number))


def test_only_a_permanent_read_error_is_a_skip():
    def read_failing_class(error_number):
        return read_class(ListedImages("a", "", {"a.png": FailingFile("a.png", __file__, error_number)}))

    assert read_failing_class(errno.EACCES) == ([], {"a.png": "permission denied"})
    for error_number in (errno.ENOENT, errno.EIO, errno.ESTALE, errno.EMFILE):
        with pytest.raises(OSError, match=os.strerror(error_number)):
            read_failing_class(error_number)


def test_skip_reasons_of_released_workspaces_keep_their_classification(tmp_path):
    job = ShardJob(directory=tmp_path, split="train", name="a", label=0, sources=[], image_size=SIZE)
    reasons = ["a folder inside a class folder is not read", "its name is not that of an image file", "a broken link"]
    stats = SkippedImageStats(0)
    stats.add_shard(job, {"skipped": [("a", reason) for reason in reasons], "source": ["b", "c"], "copies": []})
    with pytest.raises(AuxbenchError, match="1 of the benchmark's 3 images"):
        stats.write_and_check(tmp_path)


@pytest.mark.slow
def test_shard_fails_until_the_images_in_a_subdirectory_are_removed(cli, mutable_sources):
    directory = mutable_sources / "images" / "banjo"
    files = {f"more/{index}": encode_image(make_image("more", index)) for index in range(13)}
    write_files(directory, files | {"README": b"text"})
    cli.build_levels(mutable_sources)
    assert "banjo (13 of 25)" in cli.run_failing("shard", "--similarity", "wordnet", "--workers", 1)
    for path in list((directory / "more").iterdir()):
        path.unlink()
    cli.shard("--max-skipped", 0, "--workers", 1)
    assert cli.read_table("skipped").source.tolist() == ["banjo/README"]
    assert len(cli.read_pixels()["train", "banjo"]) == IMAGES_PER_CLASS
