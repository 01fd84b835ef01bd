"""Resumable downloads with checksums, retries and mirrors, from servers on loopback."""

import errno
import gzip
import hashlib
import pickle
import random
import resource
import threading
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from auxbench.datasets.tables import read_class_rows
from auxbench.sources.downloads import DOWNLOADS
from auxbench.storage import download
from auxbench.taxonomy import vectors
from tests.helpers import write_files
from tests.test_neighbours import VECTORS

BODY = random.Random(0).randbytes(300_000)
HALF = 1 << 17
CUB_ARCHIVE, MINI_ARCHIVE, TIERED_ARCHIVE = "CUB_200_2011.tgz", "mini-imagenet.tar.gz", "tiered-imagenet.tar"
MINI_PICKLES = [f"mini-imagenet-cache-{split}.pkl" for split in ("train", "validation", "test")]
HTML = {"Content-Type": "text/html; charset=utf-8"}
QUOTA_PAGE = b"<!DOCTYPE html><title>Google Drive - Quota exceeded</title>"


@dataclass
class Reply:
    """A response. By default it is the requested range of the file; `byte_limit` drops the connection early."""

    status: int | None = None
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    byte_limit: int | None = None


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, file_name = self.server, self.path.rpartition("/")[2]
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.requests.append((self.path.lstrip("/"), start))
        reply = server.replies.pop(0) if server.replies else Reply()
        if reply.status:
            status, body = reply.status, reply.body
        elif file_name not in server.files:
            status, body = 404, b""
        else:
            status, body = (
                (206, server.files[file_name][start:]) if server.has_ranges else (200, server.files[file_name])
            )
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: reply.byte_limit])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """AUXBENCH_MIRROR. It sends `replies`, and then serves `files`. `delays` records the client's backoff.

    Every packaged mirror is redirected to `/<its index>/` on this server, and every checksum to that of `BODY`.
    """
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files, server.has_ranges = {CUB_ARCHIVE: BODY}, True
        server.replies, server.requests, server.delays = [], [], []
        url, checksum = f"http://127.0.0.1:{server.server_port}", f"md5:{hashlib.md5(BODY).hexdigest()}"
        monkeypatch.setenv("AUXBENCH_MIRROR", url)
        monkeypatch.setenv("AUXBENCH_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(download, "time", SimpleNamespace(sleep=server.delays.append))

        def redirect_mirror(index, mirror):
            files = [
                replace(file, url=f"{url}/{index}/{file.file_name}", checksum=file.checksum and checksum)
                for file in mirror.files
            ]
            return replace(mirror, files=tuple(files))

        for name, mirrors in DOWNLOADS.items():
            monkeypatch.setitem(DOWNLOADS, name, [redirect_mirror(*item) for item in enumerate(mirrors)])
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def read_downloads(cli, name):
    paths = (cli.workspace / "data" / name).iterdir()
    return {path.name: path.read_bytes() for path in paths if not path.name.startswith(".")}


def make_tiered_files():
    """Returns Zenodo's files, with the real classes of each split and `BODY` in place of the images."""
    class_rows = read_class_rows("tiered")
    files = {
        "class_names.txt": "".join(f"class {row['name']}\n" for row in class_rows).encode(),
        "synsets.txt": "".join(f"{row['name']}\n" for row in class_rows).encode(),
    }
    for split in ("train", "val", "test"):
        names = [f"class {row['name']}" for row in class_rows if row["split"] == split]
        labels = {"label_specific": np.arange(len(names)), "label_specific_str": names}
        files |= {f"{split}_labels.pkl": pickle.dumps(labels, 2), f"{split}_images_png.pkl": BODY}
    return {f"tiered-imagenet-{name}": content for name, content in files.items()}


def test_every_file_has_a_checksum_or_a_validator():
    for mirrors in DOWNLOADS.values():
        assert all(mirror.validate or all(file.checksum for file in mirror.files) for mirror in mirrors)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_interrupted_download_resumes_and_is_not_repeated(cli, server, has_ranges):
    server.replies, server.has_ranges = [Reply(byte_limit=HALF), Reply(404)], has_ranges
    assert "HTTP 404" in cli.run_failing("download", "cub")
    assert read_downloads(cli, "cub") == {f"{CUB_ARCHIVE}.part": BODY[:HALF]}
    cli("download", "cub")
    assert cli.run_json("download", "cub") == [str(cli.workspace / "data" / "cub" / CUB_ARCHIVE)]
    assert read_downloads(cli, "cub") == {CUB_ARCHIVE: BODY}
    assert [start for _, start in server.requests] == [0, HALF, HALF]


def test_backoff_doubles_honours_retry_after_and_restarts_after_progress(cli, server):
    rate_limit = Reply(429, headers={"Retry-After": 30})
    server.replies = [Reply(503), Reply(502), Reply(500), rate_limit, Reply(byte_limit=HALF), Reply(503)]
    cli("download", "cub")
    assert server.delays == [1, 2, 4, 30, 1, 2]
    assert read_downloads(cli, "cub") == {CUB_ARCHIVE: BODY}


@pytest.mark.parametrize("reply", [Reply(503), Reply(byte_limit=HALF)])
def test_retries_stop_without_progress(cli, server, reply):
    server.replies, server.has_ranges = [reply] * 20, False
    assert "after 6 attempts" in cli.run_failing("download", "cub")
    assert server.delays == [1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    ("reply", "expected_reason"),
    [
        (Reply(200, QUOTA_PAGE, HTML), "download quota is exceeded"),
        (Reply(200, QUOTA_PAGE), "download quota is exceeded"),
        (Reply(403, gzip.compress(QUOTA_PAGE), HTML | {"Content-Encoding": "gzip"}), "download quota is exceeded"),
        (Reply(200, b"<p>Log in</p>", HTML), "network login"),
        (Reply(429, headers={"Retry-After": 3600}), "wait 3,600 seconds"),
    ],
)
def test_error_page_is_named_and_does_not_overwrite_the_partial_file(cli, server, reply, expected_reason):
    server.replies = [Reply(byte_limit=HALF), reply]
    assert expected_reason in cli.run_failing("download", "cub")
    assert read_downloads(cli, "cub") == {f"{CUB_ARCHIVE}.part": BODY[:HALF]}


def test_checksum_mismatch_deletes_the_download(cli, server):
    server.files[CUB_ARCHIVE] = BODY[::-1]
    assert "discarded" in cli.run_failing("download", "cub")
    assert not read_downloads(cli, "cub")


def test_next_mirror_resumes_the_same_file(cli, server, monkeypatch):
    monkeypatch.delenv("AUXBENCH_MIRROR")
    server.replies = [Reply(byte_limit=HALF), Reply(404)]
    cli("download", "cub")
    assert server.requests == [(f"0/{CUB_ARCHIVE}", 0), (f"0/{CUB_ARCHIVE}", HALF), (f"1/{CUB_ARCHIVE}", HALF)]
    assert read_downloads(cli, "cub") == {CUB_ARCHIVE: BODY}


def test_mirror_with_other_files_replaces_one_that_is_over_its_quota(cli, server):
    server.files = dict.fromkeys([MINI_ARCHIVE, *MINI_PICKLES], BODY)
    server.replies = [Reply(byte_limit=HALF), Reply(200, QUOTA_PAGE, HTML)]
    assert "quota" in cli("download", "mini").stderr
    assert read_downloads(cli, "mini") == dict.fromkeys(MINI_PICKLES, BODY)
    server.requests.clear()
    assert cli.run_json("download", "mini") == [str(cli.workspace / "data" / "mini")]
    assert not server.requests


def test_incomplete_mirror_stays_hidden_and_resumes(cli, server):
    server.files = dict.fromkeys(MINI_PICKLES[:2], BODY)
    message = cli.run_failing("download", "mini")
    assert f"{MINI_ARCHIVE} (HTTP 404" in message and f"{MINI_PICKLES[2]} (HTTP 404" in message
    assert not read_downloads(cli, "mini")
    server.files = {MINI_PICKLES[2]: BODY}
    cli("download", "mini")
    assert read_downloads(cli, "mini") == dict.fromkeys(MINI_PICKLES, BODY)


def test_existing_archive_is_verified_and_kept(cli, server):
    directory = write_files(cli.workspace / "data" / "tiered", {TIERED_ARCHIVE: BODY})
    assert cli.run_json("download", "tiered") == [str(directory / TIERED_ARCHIVE)]
    write_files(directory, {TIERED_ARCHIVE: b"other"})
    assert "Move or delete it" in cli.run_failing("download", "tiered")
    assert read_downloads(cli, "tiered") == {TIERED_ARCHIVE: b"other"}
    assert not server.requests


def test_tiered_labels_are_checked_against_the_packaged_splits(cli, server):
    files = make_tiered_files()
    server.files = files | {"tiered-imagenet-val_labels.pkl": files["tiered-imagenet-test_labels.pkl"]}
    assert "The val labels do not name the 97 classes" in cli.run_failing("download", "tiered")
    assert not read_downloads(cli, "tiered")
    server.files = {name: content for name, content in files.items() if "images" not in name}  # the images were kept
    cli("download", "tiered")
    assert read_downloads(cli, "tiered") == files


def test_failed_write_is_not_reported_as_a_mirror_failure(server, tmp_path):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    [file] = DOWNLOADS["cub"][0].files
    resource.setrlimit(resource.RLIMIT_FSIZE, (HALF, original_limits[1]))
    try:
        with pytest.raises(OSError, match=f"Cannot write to .*{CUB_ARCHIVE}: the file size limit") as caught:
            download.download_file(file.url, tmp_path / CUB_ARCHIVE, file.checksum)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert caught.value.errno == errno.EFBIG and not isinstance(caught.value, download.DownloadError)


def test_gated_dataset_error_names_the_website(cli):
    assert "image-net.org" in cli.run_failing("download", "imagenet22k")


def test_numberbatch_is_the_default_and_is_downloaded_once(cli, server, sources, monkeypatch):
    body = server.files[vectors.OFFICIAL_NAME] = gzip.compress(VECTORS.encode())
    server.replies = [Reply(headers={"Content-Encoding": "gzip"})]  # the client must not decompress it
    monkeypatch.setattr(vectors, "OFFICIAL_CHECKSUM", f"sha256:{hashlib.sha256(body).hexdigest()}")
    cli.build_levels(sources)
    assert cli.run_json("neighbours")["similarity"] == "numberbatch"
    assert "Ranking" in cli("neighbours", "--ways", 3).stderr
    assert server.requests == [(vectors.OFFICIAL_NAME, 0)]


@pytest.mark.parametrize("command", ["neighbours", "shard"])
def test_failed_download_does_not_fall_back_to_another_similarity(cli, sources, command):
    cli.build_levels(sources)
    assert "--vectors FILE" in cli.run_failing(command)
    assert not (cli.manifests / "neighbours.parquet").exists()


def test_pipeline_with_missing_public_data_suggests_the_download_command(cli):
    assert "auxbench download cifar-fs" in cli.run_failing("run", "cifar-quick")
