"""Runs the pipeline on ImageNet-22k's 21,841 classes, with two million synthetic images, under `ulimit -n 256`.

    python -m benchmarks.scale DIRECTORY [IMAGES_PER_CLASS]

It needs about 6 GB of disk space in DIRECTORY, and fails if a process reaches 2 GB of memory.
"""

import io
import json
import resource
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from auxbench.datasets.tables import read_class_rows, read_release_counts
from auxbench.report.tables import format_table
from benchmarks.harness import measure_cli

IMAGE_SIZE, DISTINCT_TAR_COUNT, MAX_PEAK_MB, MAX_OPEN_FILES = 16, 200, 2000, 256


def generate_class_tars(output_directory, wnids, images_per_class, seed):
    """Writes a tar of noise images for each wnid. Most are hard links, which `shard` still reads in full."""
    rng = np.random.default_rng(seed)
    output_directory.mkdir(parents=True)
    for class_index, wnid in enumerate(wnids):
        tar_path = output_directory / f"{wnid}.tar"
        if class_index >= DISTINCT_TAR_COUNT:
            tar_path.hardlink_to(output_directory / f"{wnids[class_index % DISTINCT_TAR_COUNT]}.tar")
            continue
        with tarfile.open(tar_path, "w") as tar:
            for image_index in range(images_per_class):
                pixels = rng.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
                Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
                member = tarfile.TarInfo(f"{image_index}.png")
                member.size = buffer.tell()
                tar.addfile(member, io.BytesIO(buffer.getvalue()))


def main(directory, images_per_class=92):
    workspace = Path(directory).resolve()
    pool_directory = workspace / "data/aux"
    if not (workspace / "data").exists():
        generate_class_tars(workspace / "data/mini", [row["name"] for row in read_class_rows("mini")], 100, seed=0)
        generate_class_tars(pool_directory, sorted(read_release_counts("fall11")), int(images_per_class), seed=1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))
    shard_command = ("shard", "--similarity", "wordnet", "--size", IMAGE_SIZE, "--all")
    commands = {
        "build-levels": ("build-levels", "--dataset", "mini", "--aux", pool_directory, "--min-images", 2),
        "shard --dry-run": (*shard_command, "--dry-run"),
        "shard": shard_command,
        "shard, up to date": shard_command,
        "verify": ("verify",),
        "train": ("train", "--preset", "smoke", "--pseudo-classes", "all", "--steps", 100, "--method-steps", 10),
        "eval": ("eval",),
    }
    runs = {}
    for step, arguments in commands.items():
        runs[step] = measure_cli(workspace, *arguments, "--json")
        print(f"{step}: {runs[step].seconds:.0f} s, {runs[step].peak_mb} MB", file=sys.stderr)
    splits = json.loads(runs["shard"].output)["splits"].values()
    totals = {
        "images": sum(split["num_samples"] for split in splits),
        "bytes": sum(sum(split["shard_bytes"]) for split in splits),
    }
    rows = [{"step": step, "seconds": round(run.seconds), "peak MB": run.peak_mb} for step, run in runs.items()]
    print(format_table(rows))
    print(f"Estimated: {json.loads(runs['shard --dry-run'].output)}\nActual: {totals}")
    if (peak_mb := max(run.peak_mb for run in runs.values())) >= MAX_PEAK_MB:
        sys.exit(f"Peak memory was {peak_mb:,} MB, and must be below {MAX_PEAK_MB:,} MB.")


if __name__ == "__main__":
    main(*sys.argv[1:])
