"""Hugging Face data sets in Parquet, on disk and on a stub of the hub on loopback."""

import io
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from auxbench import api
from auxbench.datasets.tables import read_class_rows
from auxbench.errors import AuxbenchError
from auxbench.sources.extraction import extract_deferred_sources
from auxbench.sources.scan import scan_sources
from tests.helpers import DOG, encode_image, make_image, make_tar, write_files

NAMES = ["apple", "bus", "rose"]


def make_parquet(images, columns, class_names=None, paths=None):
    """Encodes `images` and the label `columns` as `datasets` does, with `class_names` for its ClassLabel columns."""
    cells = [{"bytes": data, "path": path} for data, path in zip(images, paths or [None] * len(images), strict=True)]
    features = {column: {"_type": "ClassLabel", "names": names} for column, names in (class_names or {}).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features | {"img": {"_type": "Image"}}}})}
    cell_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table({"img": pa.array(cells, cell_type), **columns}, metadata=metadata)
    pq.write_table(table, stream := io.BytesIO(), row_group_size=4)
    return stream.getvalue()


def make_split(image_indices):
    rows = [(label, index) for index in image_indices for label in range(3)]
    return make_parquet(
        [encode_image(make_image(NAMES[label], index)) for label, index in rows],
        {"fine_label": [label for label, _ in rows], "coarse_label": [label % 2 for label, _ in rows]},
        {"fine_label": NAMES, "coarse_label": ["plant", "vehicle"]},
    )


def make_data_set():
    return {
        "README.md": b"A data set",
        "data/test-00000-of-00001.parquet": make_split([0]),
        "data/train-00000-of-00002.parquet": make_split([1, 2]),
        "data/train-00001-of-00002.parquet": make_split([3]),
    }


def read_classes(path, scratch_directory):
    return {
        name: {key: file.read() for source in sources for key, file in source.list_contents().items()}
        for name, sources in extract_deferred_sources(scan_sources([path], "--aux"), scratch_directory)
    }


def test_benchmark_classes_select_the_label_column(cli, tmp_path):
    images = write_files(tmp_path / "images", make_data_set())
    pool_images = [encode_image(make_image(DOG, index)) for index in range(20)]
    pool_table = make_parquet(pool_images, {"label": ["dog"] * 20, "category": ["animal"] * 20})
    pool = write_files(tmp_path / "pool", {"pool.parquet": pool_table})
    (tmp_path / "classes.csv").write_text("name,split\napple,test\nbus,test\nrose,train")
    command = ["build-levels", "--dataset", "toy", "--images", images]
    assert "fine_label, coarse_label. Append the column" in cli.run_failing(*command)
    assert "Choose from: fine_label, coarse_label" in cli.run_failing(*command[:-1], f"{images}#fine")
    cli(*command, "--classes", tmp_path / "classes.csv", "--aux", f"{pool}#label")
    cli.shard("--workers", 1, "--all")
    pixels = {name: images for (_, name), images in cli.read_pixels().items()}
    for name in NAMES:
        np.testing.assert_array_equal(pixels.pop(name), [make_image(name, index) for index in range(4)])
    assert [len(images) for images in pixels.values()] == [20]
    assert cli.read_table("index").query("name == 'bus'").source.tolist() == [
        "data/test/000001",
        *(f"data/train/{row:06d}" for row in (1, 4, 7)),
    ]
    assert "Sharding" not in cli.shard("--all").stderr


def test_hub_spellings_of_imagenet_and_cifar_classes(tmp_path):
    image = encode_image(make_image("any"))
    wnids = [row["name"] for row in read_class_rows("ilsvrc")]
    names = ["tench, Tinca tinca", *["crane"] * 999]
    paths = ["n02012849_7_n02012849.JPEG", "n03126707_8_n03126707.JPEG"]
    labels = [wnids.index(path[:9]) for path in paths]
    write_files(tmp_path, {"imagenet.parquet": make_parquet([image] * 2, {"label": labels}, {"label": names}, paths)})
    assert read_classes(tmp_path / "imagenet.parquet", tmp_path / "scratch") == {
        "n02012849": {"000000/n02012849_7.JPEG": image},
        "n03126707": {"000001/n03126707_8.JPEG": image},
    }
    names = sorted(re.sub("^crab$", "cra", row["name"]) for row in read_class_rows("cifar-fs"))
    write_files(tmp_path, {"blob": make_parquet([image], {"label": [26]}, {"label": names})})
    assert list(read_classes(tmp_path / "blob", tmp_path / "scratch")) == ["crab"]


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"train.parquet": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"train.parquet": make_parquet([b"x"], {"label": [3]}, {"label": NAMES})}, "label 3, but only 3"),
        ({"train.parquet": make_parquet([b"x"], {"label": [3]})}, "does not name its classes"),
        (
            dict.fromkeys(["160px/train.parquet", "320px/train.parquet"], make_parquet([b"x"], {"label": ["bus"]})),
            "several data sets",
        ),
    ],
)
def test_invalid_data_set_is_rejected(tmp_path, files, expected_message):
    with pytest.raises(AuxbenchError, match=expected_message):
        scan_sources([write_files(tmp_path, files)], "--aux")


def test_fit_reports_rows_without_a_label_or_an_image(hub_model_directory, tmp_path):
    images = [*(encode_image(make_image("any", index)) for index in range(4)), None]
    table = make_parquet(images, {"label": [0, 1, -1, None, 1]}, {"label": ["Big Cat", "Dog"]})
    path = write_files(tmp_path, {"train.parquet": table, "a.tgz": make_tar({"train.parquet": table}, "w:gz")})
    options = {"out": tmp_path / "model", "backbone": str(hub_model_directory), "device": "cpu", "max_skipped": 0.5}
    assert api.fit(path / "a.tgz", **options)["images"] == {"Big Cat": 1, "Dog": 1}
    summary = api.fit(path / "train.parquet", **options)
    assert summary["images"] == {"Big Cat": 1, "Dog": 1}
    assert [entry["reason"] for entry in summary["skipped"]] == ["2 rows with no label"]
    assert [file["path"][-6:] for file in summary["unreadable"]] == ["000004"]
    assert len(api.predict(tmp_path / "model", path / "train.parquet", device="cpu")) == 4


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as the data set `owner/name`, through the requests that `HfFileSystem` makes."""

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        if match := re.fullmatch("/datasets/owner/name/resolve/main/(.+)", path):
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.send_data(self.server.files[match[1]][start : end + 1], 206)
        elif match := re.fullmatch("/api/datasets/owner/name/tree/main/?(.*)", path):
            self.send_entries(lambda name: name.rpartition("/")[0] == match[1].rstrip("/"))
        else:
            self.send_data(b'{"id": "owner/name"}', 200 if path.startswith("/api/datasets/owner/name") else 404)

    def do_POST(self):
        paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.send_entries(paths.__contains__)

    def send_entries(self, is_listed):
        entries = [{"type": "directory", "path": "data", "oid": "0"}] + [
            {"type": "file", "path": name, "size": len(data), "oid": "1"} for name, data in self.server.files.items()
        ]
        self.send_data(json.dumps([entry for entry in entries if is_listed(entry["path"])]).encode())

    def send_data(self, data, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_data_set_is_read_from_the_hub(cli, sources, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = make_data_set()
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "10",  # an inherited value of over 24 days overflows the HTTP client's poll
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        url = "hf://datasets/owner/name#fine_label"
        for command in (
            ["build-levels", "--dataset", "toy", "--images", url, "--aux", sources / "pool", "--min-images", 1],
            ["shard", "--similarity", "wordnet", "--size", 32, "--workers", 1],
        ):
            with cli.start_process(*command, env=environment) as process:
                stderr = process.communicate(timeout=120)[1]
            assert process.returncode == 0, stderr
        server.shutdown()
    pixels = {name: images for (split, name), images in cli.read_pixels().items() if split != "pool"}
    for name in NAMES:
        np.testing.assert_array_equal(pixels[name], [make_image(name, index) for index in range(4)])
