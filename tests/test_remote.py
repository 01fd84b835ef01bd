"""Remote sources and shards, on an HTTP server that drops connections and on an S3 server, both on loopback."""

import io
import re
import shlex
import shutil
import socket
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from auxbench.storage import remote_path
from tests.helpers import (
    SMOKE_EVAL_ARGS,
    SMOKE_TRAIN_ARGS,
    WorkspaceCli,
    corrupt_byte,
    find_free_port,
    make_tar,
    read_directory,
    read_weights,
    write_files,
)


class FlakyHandler(SimpleHTTPRequestHandler):
    """Supports range requests. Periodically drops or truncates a response, but never twice for the same request."""

    def do_HEAD(self):
        if self.choose_fault() != "dropped":
            super().do_HEAD()

    def do_GET(self):
        fault, byte_range = self.choose_fault(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if fault == "dropped":
            return
        if not byte_range:
            super().do_GET()
            return
        data = Path(self.translate_path(self.path)).read_bytes()[int(byte_range[1]) : int(byte_range[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "truncated" else data)

    def choose_fault(self):
        self.server.requests.append(request := (self.command, self.path, self.headers.get("Range")))
        fault = {0: "dropped", 7: "truncated"}.get(len(self.server.requests) % self.server.fault_period)
        if not fault or request in self.server.failed_requests:
            return None
        self.server.failed_requests.add(request)
        return fault

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote_path, "INITIAL_RETRY_DELAY_SECONDS", 0.001)
    monkeypatch.setenv("AUXBENCH_CACHE", str(tmp_path / "cache"))
    (root := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(FlakyHandler, directory=root), bind_and_activate=False
    ) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.requests, server.failed_requests, server.fault_period, server.root = [], set(), 40, root
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", port := find_free_port(), verbose=False)).start()
    aws_variables = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in (aws_variables | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("AUXBENCH_CACHE", str(tmp_path / "cache"))
    (file_system := fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)).mkdir(
        name := f"b{port}"
    )
    yield file_system, f"s3://{name}"
    server.stop()


def read_png_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in sorted(directory.rglob("*.png"))}


def make_class_tars(pool):
    return {f"{directory.name}.tar": make_tar(read_png_files(directory)) for directory in sorted(pool.iterdir())}


def make_zip(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


def read_shard_tars(cli):
    return {name: data for name, data in read_directory(cli.shards).items() if name.endswith(".tar")}


@pytest.mark.parametrize(("images", "pool"), [("my images", "pool.tar"), ("images.zip", "pool.tar.gz")])
def test_http_sources_are_read_despite_dropped_connections(cli, sources, sharded_once, http_server, images, pool):
    target_files = {name.replace("_03", "_03 #ñ"): data for name, data in read_png_files(sources / "images").items()}
    write_files(http_server.root / "my images", target_files)
    tars = make_class_tars(sources / "pool")
    write_files(
        http_server.root,
        {"images.zip": make_zip(target_files), "pool.tar": make_tar(tars), "pool.tar.gz": make_tar(tars, "w:gz")},
    )
    http_server.fault_period = 40 if images == "my images" else 8
    cli.build_levels(
        sources, images=f"{http_server.url}/{images.replace(' ', '%20')}/", aux=[f"{http_server.url}/{pool}"]
    )
    cli.shard("--all")
    assert http_server.failed_requests
    assert read_shard_tars(cli) == read_shard_tars(sharded_once)
    assert "Sharding" not in cli.shard("--all").stderr


@pytest.mark.parametrize("limit_gb", [20, 0.0005])
@pytest.mark.slow
def test_remote_shards_give_the_same_weights_and_scores_as_local_shards(
    cli, sources, trained, http_server, tmp_path, monkeypatch, limit_gb
):
    monkeypatch.setenv("AUXBENCH_SHARD_CACHE_GB", str(limit_gb))
    write_files(cache := tmp_path / "cache" / "shards", {"0" * 64: bytes(400_000)})  # another benchmark's shard
    trained.shard("--all", "--shards", http_server.root)
    shutil.copytree(trained.workspace / "manifests", cli.workspace / "manifests")
    remote_flags = ("--shards", http_server.url)
    cli("train", *SMOKE_TRAIN_ARGS, *remote_flags)
    assert read_weights(cli) == read_weights(trained)
    assert cli.run_json("eval", *SMOKE_EVAL_ARGS, *remote_flags) == trained.run_json("eval", *SMOKE_EVAL_ARGS)
    assert http_server.failed_requests
    assert 0 < sum(path.stat().st_size for path in cache.iterdir()) <= limit_gb * 1e9
    assert (cache / ("0" * 64)).exists() == (limit_gb == 20)


def test_corrupt_remote_shard_is_reported_and_uploaded_again(sharded, http_server):
    sharded.shard("--all", "--shards", http_server.root)
    corrupt_byte(http_server.root / "toy" / "train-banjo.tar", 2000)
    assert "train-banjo.tar is corrupt" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS, "--shards", http_server.url)
    findings = sharded.run_json("verify", "--shards", http_server.root, status=1)
    assert findings["damaged"] == [{"file": "train-banjo.tar", "problem": "altered"}]
    assert "2/2 files" in sharded(*shlex.split(findings["remedy"])[1:]).stderr
    sharded("verify", "--shards", http_server.url)


@pytest.mark.slow
def test_sources_and_shards_in_an_s3_bucket(cli, sources, sharded_once, bucket, tmp_path):
    file_system, url = bucket
    file_system.pipe({f"{url}/pool/{name}": data for name, data in make_class_tars(sources / "pool").items()})
    cli.build_levels(sources, aux=[f"{url}/pool"])
    cli.shard("--all", "--shards", f"{url}/shards")
    assert read_shard_tars(cli) == read_shard_tars(sharded_once)
    assert {Path(path).name for path in file_system.ls(f"{url}/shards/toy")} == read_directory(cli.shards).keys()
    assert "Uploading" not in cli.shard("--all", "--shards", f"{url}/shards").stderr
    shutil.copytree(
        cli.workspace / "manifests", (other_cli := WorkspaceCli(tmp_path / "other")).workspace / "manifests"
    )
    for workspace_cli, flags in ((cli, ()), (other_cli, ("--dataset", "toy", "--shards", f"{url}/shards"))):
        workspace_cli("train", *SMOKE_TRAIN_ARGS, "--no-aux", *flags)
    assert read_weights(other_cli) == read_weights(cli)


def test_invalid_url_errors_name_the_cause(cli, http_server):
    def get_error(url, status=1):
        return cli.run_failing("build-levels", "--dataset", "mini", "--aux", url, status=status)

    assert "does not exist" in get_error(f"{http_server.url}/nowhere")
    with socket.socket() as refusing_socket:  # bound but not listening
        refusing_socket.bind(("127.0.0.1", 0))
        assert "Check the URL" in get_error(f"http://127.0.0.1:{refusing_socket.getsockname()[1]}/pool")
    assert "cannot be opened" in get_error("nonesuch://pool")
    assert "run code" in get_error("reference://pool.json", 2)
    assert "chained" in get_error(f"simplecache::{http_server.url}/pool", 2)
    assert "must not contain a password" in get_error(f"http://me:secret@127.0.0.1:{http_server.server_port}/pool", 2)
