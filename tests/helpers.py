"""A small benchmark of synthetic images, and a command-line runner for it."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

from auxbench.cli import main
from auxbench.datasets.tables import read_release_counts
from auxbench.taxonomy.wordnet import load_wordnet

CHECKOUT = Path(__file__).parents[1]
SHARED = CHECKOUT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs real data beside the checkout")

SPLITS = {
    "train": ["airliner", "banjo", "cheetah", "flamingo", "pretzel", "teapot"],
    "val": ["bassoon", "canoe", "gorilla", "ostrich", "tarantula"],
    "test": ["beagle", "broccoli", "dalmatian", "goldfish", "violin"],
}
DOG, BEAGLE, DALMATIAN, BASSET, CHEETAH = "n02084071", "n02088364", "n02110341", "n02088238", "n02130308"
IMAGES_PER_CLASS = 12
SMOKE_TRAIN_ARGS = ("--preset", "smoke", "--steps", "6", "--method-steps", "3", "--device", "cpu")
SMOKE_EVAL_ARGS = ("--episodes", "20", "--queries", "4", "--device", "cpu")


def list_pool_wnids():
    """Returns two siblings of each class, a few classes that are in the benchmark too, and some unrelated ones."""
    graph, release = load_wordnet(), list(read_release_counts("winter21"))
    wnids = {DOG, BEAGLE, DALMATIAN, BASSET, CHEETAH, *release[100::800]}
    for name in (name for names in SPLITS.values() for name in names):
        parent = graph.list_parents(graph.filter_physical_senses(tuple(graph.list_senses(name)))[-1])[0]
        wnids.update([wnid for wnid in release if graph.get_ancestor_distances(wnid).get(parent) == 1][:2])
    return sorted(wnids)


def make_image(label, index=0, size=(32, 32)):
    """Returns a random pattern, seeded by `index`, in the colour of the class `label`."""
    colour = np.random.default_rng(zlib.crc32(label.encode())).uniform(50, 205, 3)
    pattern = np.random.default_rng([zlib.crc32(label.encode()), index]).uniform(-50, 50, (12, 12, 1))
    return Image.fromarray((colour + pattern).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    image.save(stream := io.BytesIO(), image_format, **options)
    return stream.getvalue()


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def make_tar(files, mode="w"):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


def make_class_files(label, count=IMAGES_PER_CLASS):
    return {f"{label}_{index:02d}.png": encode_image(make_image(label, index)) for index in range(count)}


def make_sources(root):
    rows = [(name, split) for split, names in SPLITS.items() for name in names]
    (root / "classes.csv").write_text("name,split\n" + "".join(f"{name},{split}\n" for name, split in rows))
    for name, _ in rows:
        write_files(root / "images" / name, make_class_files(name))
    for wnid in list_pool_wnids():
        write_files(root / "pool" / wnid, make_class_files(wnid))
    return root


def prune_entire_pool(sources):
    """Makes a test class `physical entity`, which prunes everything from level 1."""
    classes = (sources / "classes.csv").read_text().replace("name,split", "name,split,wnid")
    (sources / "classes.csv").write_text(classes.replace("violin,test", "violin,test,n00001930"))


def read_weights(cli):
    return {path.name: path.read_bytes() for path in cli.runs.glob("*.safetensors")}


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def corrupt_byte(path, offset):
    """Flips one bit, and keeps the file's size and modification time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def invoke_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


class WorkspaceCli:
    def __init__(self, workspace):
        self.workspace = workspace
        self.manifests, self.shards, self.runs = (workspace / part / "toy" for part in ("manifests", "shards", "runs"))

    def __call__(self, *arguments, status=0):
        return invoke_cli(*self.build_arguments(arguments), status=status)

    def run_json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def run_failing(self, *arguments, status=1):
        result = self(*arguments, status=status)
        assert not result.stdout
        return f"\n{result.stderr}".partition("\nError: ")[2]

    def start_process(self, *arguments, **options):
        command = [sys.executable, "-m", "auxbench", *self.build_arguments(arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)

    def build_arguments(self, arguments):
        return [*map(str, arguments), "--workspace", str(self.workspace)]

    def build_levels(self, sources, *flags, images=None, aux=None):
        pools = [argument for path in aux or [sources / "pool"] for argument in ("--aux", path)]
        source_flags = ("--classes", sources / "classes.csv", "--images", images or sources / "images")
        return self("build-levels", "--dataset", "toy", *source_flags, *pools, "--min-images", 2, *flags)

    def shard(self, *flags):
        return self("shard", "--similarity", "wordnet", "--size", 32, *flags)

    def read_table(self, name, dataset="toy"):
        directory = "shards" if name in ("index", "skipped", "copies") else "manifests"
        return pd.read_parquet(self.workspace / directory / dataset / f"{name}.parquet")

    def read_pixels(self, dataset="toy"):
        """Returns every image of the shards, by split and class, located through the index alone."""
        images = {}
        for row in self.read_table("index", dataset).itertuples():
            data = (self.workspace / "shards" / dataset / row.shard).read_bytes()[row.offset :][: row.length]
            images.setdefault((row.split, row.name), []).append(np.asarray(Image.open(io.BytesIO(data))))
        return images

    def copy_to(self, workspace):
        return WorkspaceCli(shutil.copytree(self.workspace, workspace))
