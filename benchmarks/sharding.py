"""`shard` on full-size photos against img2dataset and a Pillow loop, its decoded image count, and a repeated run."""

import io
import os
import shutil
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from benchmarks.harness import format_row, get_legacy_executable, measure_cli, measure_command, measure_fastest

IMAGE_SIZE, CORE_COUNT = 84, os.cpu_count() or 1
COPIES_PER_PHOTO, PHOTOS_PER_CLASS, TARGET_CLASS_COUNT = 12, 25, 10
MINI_IMAGE_COUNT, MAX_IMAGES_PER_POOL_CLASS = 60_000, 600
PILLOW_SCRIPT = """
import io, multiprocessing, sys
from pathlib import Path
from PIL import Image, ImageOps
sys.modules["torch"] = None  # webdataset would import it
import webdataset

def write_shard(class_directory):
    with webdataset.TarWriter(f"{sys.argv[2]}/{class_directory.name}.tar") as tar:
        for path in class_directory.iterdir():
            image = Image.open(path)
            if sys.argv[3] == "draft":
                image.draft("RGB", (84, 84))
            square = ImageOps.fit(image.convert("RGB"), (84, 84), Image.Resampling.LANCZOS)
            square.save(stream := io.BytesIO(), "JPEG", quality=95, subsampling=0)
            tar.write({"__key__": path.stem, "jpg": stream.getvalue(), "cls": 0})

with multiprocessing.get_context("fork").Pool() as pool:
    pool.map(write_shard, Path(sys.argv[1]).glob("*/*"), 1)
"""


def run_comparisons(workspace, temporary_directory):
    source_directory = temporary_directory / "source"
    create_sources(sorted((workspace / "data/photos").glob("*.JPEG")), source_directory)
    yield from compare_photo_sharding(source_directory, temporary_directory)
    yield compare_decoded_counts(temporary_directory / "mini")
    yield measure_repeated_run(temporary_directory / "repeated", workspace / "data/mini", source_directory / "pool")


def create_sources(photo_paths, source_directory):
    """Copies `photo_paths` into target and pool classes. Most go to the pool, which is searched for near-duplicates."""
    wnids = [path.name[:9] for path in photo_paths[::PHOTOS_PER_CLASS]]
    for photo_index, path in enumerate(photo_paths):
        class_index = photo_index // PHOTOS_PER_CLASS
        role = "targets" if class_index < TARGET_CLASS_COUNT else "pool"
        class_directory = source_directory / role / wnids[class_index]
        class_directory.mkdir(parents=True, exist_ok=True)
        for copy_index in range(COPIES_PER_PHOTO):
            shutil.copy(path, class_directory / f"{copy_index}-{photo_index}.jpg")


def compare_photo_sharding(source_directory, temporary_directory):
    image_paths = sorted(source_directory.glob("*/*/*"))
    workspace, output_directory = temporary_directory / "workspace", temporary_directory / "reference"
    url_list = temporary_directory / "urls.txt"
    url_list.write_text("".join(f"{path.as_uri()}\n" for path in image_paths))
    sources = ("--images", source_directory / "targets", "--aux", source_directory / "pool")
    measure_cli(workspace, "build-levels", "--dataset", "photos", *sources)

    def measure_per_image(shard_directory, measure, expected_count):
        def measure_clean_run():
            shutil.rmtree(shard_directory, ignore_errors=True)
            shard_directory.mkdir()
            return measure()

        measurement = measure_fastest(measure_clean_run, 2)
        image_count = count_images(shard_directory)
        assert image_count == expected_count, f"{shard_directory} has {image_count} images, not {expected_count}"
        return measurement.divide_by(len(image_paths))

    measure_shard = partial(measure_cli, workspace, "shard", "--similarity", "wordnet", "--all")
    # `shard` decodes every copy of a target photo, and then keeps only one.
    duplicate_count = (COPIES_PER_PHOTO - 1) * PHOTOS_PER_CLASS * TARGET_CLASS_COUNT
    actual = measure_per_image(workspace / "shards", measure_shard, len(image_paths) - duplicate_count)
    check = f"{compute_median_psnr(workspace / 'shards/photos', source_directory):.1f} dB from a full Lanczos resize"
    img2dataset_options = {
        "url_list": url_list,
        "output_folder": output_directory,
        "output_format": "webdataset",
        "image_size": IMAGE_SIZE,
        "resize_mode": "center_crop",
        "processes_count": CORE_COUNT,
        "thread_count": 2,
        "extract_exif": False,
        "number_sample_per_shard": len(image_paths) // CORE_COUNT,
        "compute_hash": None,
    }
    img2dataset_flags = [f"--{name}={value}" for name, value in img2dataset_options.items()]
    pillow_command = [sys.executable, "-c", PILLOW_SCRIPT, source_directory, output_directory]
    for reference_name, target, command in (
        ("img2dataset", 2, [get_legacy_executable("img2dataset"), *img2dataset_flags]),
        ("a Pillow loop", 1.7, [*pillow_command, "full"]),
        ("a Pillow loop with `draft`", "", [*pillow_command, "draft"]),
    ):
        reference = measure_per_image(output_directory, partial(measure_command, *command), len(image_paths))
        yield format_row("`shard`, per photo", actual, reference_name, reference, target=target, check=check)


def count_images(shard_directory):
    image_count = 0
    for path in shard_directory.rglob("*.tar"):
        with tarfile.open(path) as tar:
            image_count += sum(name.endswith(".jpg") for name in tar.getnames())
    return image_count


def compute_median_psnr(shard_directory, source_directory):
    """Returns the median PSNR, in dB, of each photo's first copy in the shards against a full Lanczos resize."""

    def compute_psnr(entry):
        with (shard_directory / entry.shard).open("rb") as stream:
            stream.seek(entry.offset)
            actual = Image.open(io.BytesIO(stream.read(entry.length)))
        original = Image.open(Path(source_directory, "pool" if entry.split == "pool" else "targets", entry.source))
        expected = ImageOps.fit(original.convert("RGB"), (IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.LANCZOS)
        return 10 * np.log10(255**2 / np.square(np.asarray(actual, float) - np.asarray(expected)).mean())

    index = pd.read_parquet(shard_directory / "index.parquet")
    return np.median([compute_psnr(entry) for entry in index[index.source.str.contains("/0-")].itertuples()])


def compare_decoded_counts(workspace):
    """Counts, from the manifests of miniImageNet on winter21, the images that `shard` decodes and all that exist."""
    measure_cli(workspace, "build-levels", "--dataset", "mini")
    measure_cli(workspace, "neighbours", "--similarity", "wordnet")
    pool, neighbours, helpers = (
        pd.read_parquet(workspace / f"manifests/mini/{name}.parquet") for name in ("level-0", "neighbours", "helpers")
    )
    candidates = pool[pool.wnid.isin({*neighbours.wnid, *helpers.wnid, *helpers.name})]
    decoded_count = MINI_IMAGE_COUNT + candidates.images.clip(upper=MAX_IMAGES_PER_POOL_CLASS).sum()
    total_count = MINI_IMAGE_COUNT + pool.images.sum()
    return {
        "task": "`shard`, mini: images decoded",
        "reference": "the whole pool",
        "auxbench": f"{decoded_count:,}",
        "reference result": f"{total_count:,}",
        "speedup": f"{total_count / decoded_count:.1f}",
        "target": "5",
        "peak MB": "",
        "check": "",
    }


def measure_repeated_run(workspace, mini_directory, pool_directory):
    measure_cli(workspace, "build-levels", "--dataset", "mini", "--images", mini_directory, "--aux", pool_directory)
    measure_cli(workspace, "shard", "--similarity", "wordnet")
    actual = measure_fastest(lambda: measure_cli(workspace, "shard"))
    return format_row("`shard`, up to date, 60,000 files", actual, target="1 s")
