"""Input that exceeds a documented limit is rejected, in a process limited to 1 GiB of memory."""

import gzip
import io
import resource
import struct
import tarfile
import zipfile
import zlib

import pytest

from tests.helpers import DOG, IMAGES_PER_CLASS, make_class_files, make_tar, write_files

GIB = 1 << 30


def run_with_memory_limit(cli, *arguments):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (GIB, GIB))

    with cli.start_process(*arguments, preexec_fn=limit_memory) as process:
        stderr = process.communicate(timeout=300)[1]
    assert "Traceback" not in stderr
    return process.returncode, stderr


def make_tar_header(name, size, member_type=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, member_type
    return member.tobuf(tarfile.GNU_FORMAT)


def make_oversized_gzip(tar_header):
    """Returns gzip data that decompresses to `tar_header` followed by 2 GiB of zeros."""
    return gzip.compress(tar_header) + gzip.compress(bytes(GIB // 64)) * 128


def make_zip_with_declared_size(size):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(f"{DOG}.tar", b"x")
        archive.filelist[0].file_size = size
    return stream.getvalue()


def make_blank_png(side):
    def make_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    image_header = struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + make_chunk(b"IHDR", image_header) + make_chunk(b"IDAT", b"")


INVALID_ARCHIVES = {
    "oversized tar member": (
        "pool.tar.gz",
        lambda: make_oversized_gzip(make_tar_header(f"{DOG}.tar", 2 * GIB)),
        "over 100 times the archive size",
    ),
    "oversized member name": (
        "pool.tar.gz",
        lambda: make_oversized_gzip(make_tar_header("n", 2 * GIB, tarfile.GNUTYPE_LONGNAME)),
        "a member header is larger than",
    ),
    "oversized zip member": (
        "pool.zip",
        lambda: make_zip_with_declared_size(3 * GIB),
        "over 100 times the archive size",
    ),
    "deep nesting": ("pool.tar", lambda: make_tar({f"{DOG}/{'a/' * 5000}x.png": b"x"}), "over 32 directories deep"),
    "nested tars": (
        "pool.tar",
        lambda: make_tar({f"{DOG}.tar": make_tar({f"{DOG}.tar": make_tar(make_class_files(DOG))})}),
        "no class with an image",
    ),
}


@pytest.mark.parametrize("case", INVALID_ARCHIVES)
def test_archive_over_a_limit_is_rejected(cli, tmp_path, case):
    name, make_archive, expected_message = INVALID_ARCHIVES[case]
    (tmp_path / name).write_bytes(make_archive())
    exit_code, stderr = run_with_memory_limit(cli, "build-levels", "--dataset", "mini", "--aux", tmp_path / name)
    assert exit_code == 1
    assert expected_message in stderr


@pytest.mark.slow
def test_image_over_a_limit_is_skipped_without_decoding(cli, mutable_sources):
    directory = write_files(
        mutable_sources / "images/banjo", {"wide.png": make_blank_png(12_000), "wider.png": make_blank_png(90_000)}
    )
    with (directory / "long.jpg").open("wb") as stream:
        stream.truncate(2 * GIB)
    cli.build_levels(mutable_sources)
    assert run_with_memory_limit(cli, "shard", "--similarity", "wordnet")[0] == 0
    assert cli.read_table("skipped").reason.str.contains("limit of").tolist() == [True] * 3


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_no_member_is_written_outside_the_workspace(cli, sources, tmp_path, mode):
    traversal_members = {f"../../../{DOG}.tar": make_tar(make_class_files(DOG)), f"{tmp_path}/escaped/{DOG}.txt": b"x"}
    (pool := tmp_path / "pool.tar").write_bytes(
        make_tar(traversal_members | {f"{DOG}.tar": make_tar(make_class_files(DOG))}, mode)
    )
    cli.build_levels(sources, aux=[pool])
    cli.shard("--all")
    assert len(cli.read_pixels()["pool", DOG]) == IMAGES_PER_CLASS
    assert {path.name for path in tmp_path.iterdir()} == {"pool.tar", "workspace"}
    assert {path.name for path in cli.workspace.iterdir()} == {".locks", "auxbench.toml", "manifests", "shards"}
