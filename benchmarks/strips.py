"""Packs small images into one JPEG strip for each class, so that CIFAR-100 fits in 50 MB on a host without network.

    python -m benchmarks.strips IMAGES OUTPUT_DIRECTORY

IMAGES has `<class>/<image>` files, optionally below split directories. The compression is lossy, so accuracies on the
unpacked images check the host and are not benchmark results.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

IMAGE_SIZE = 32  # a multiple of JPEG's 16-pixel blocks, so that no block spans two images
JPEG_QUALITY = 80


def pack_strips(image_directory: Path, output_directory: Path) -> None:
    """Writes `<class>.jpg` to `output_directory` for each class of `image_directory`."""
    paths_by_class = defaultdict(list)
    for path in sorted(image_directory.rglob("*")):
        if path.suffix.lower() in Image.registered_extensions():
            paths_by_class[path.parent.name].append(path)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, paths in paths_by_class.items():
        images = [np.asarray(Image.open(path).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE))) for path in paths]
        Image.fromarray(np.concatenate(images)).save(
            output_directory / f"{name}.jpg", quality=JPEG_QUALITY, optimize=True
        )


def unpack_strips(strip_directory: Path, output_directory: Path) -> None:
    """Writes the images of each strip of `strip_directory` to a class directory in `output_directory`."""
    for path in strip_directory.glob("*.jpg"):
        (class_directory := output_directory / path.stem).mkdir(parents=True, exist_ok=True)
        for index, pixels in enumerate(np.asarray(Image.open(path)).reshape(-1, IMAGE_SIZE, IMAGE_SIZE, 3)):
            Image.fromarray(pixels).save(class_directory / f"{index:04d}.png", compress_level=1)


if __name__ == "__main__":
    pack_strips(*map(Path, sys.argv[1:]))
