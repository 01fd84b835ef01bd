"""Measures near-duplicate detection on real images: recall for each alteration, and the false positive rate.

    python -m benchmarks.copies SIZE HELD_OUT UNRELATED [--count N]

HELD_OUT and UNRELATED are directories that are searched recursively for images, and should have no image in common.
All images go through the preprocessing and the search that `shard --size SIZE` applies to the pool.
"""

import argparse
import io
import random
import time
from functools import partial
from itertools import batched
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from auxbench.shards.images import prepare_image
from auxbench.shards.near_duplicates.index import BATCH_SIZE, DuplicateIndex
from auxbench.shards.near_duplicates.thumbnails import Thumbnails, reduce_views
from auxbench.sources.tree import has_image_suffix

MIN_CROP_FRACTION = 0.85
UNRELATED_COUNT_FACTOR = 10


def encode_image(image, quality=90):
    image.save(stream := io.BytesIO(), "JPEG", quality=quality)
    return stream.getvalue()


def resize_image(image, generator):
    side = round(image.width * generator.choice([0.5, 0.75, 1.5, 2.5]))
    return image.resize((max(side, 24),) * 2, generator.choice(list(Image.Resampling)[1:]))


def recompress_image(image, generator):
    return Image.open(io.BytesIO(encode_image(image, generator.choice([30, 50, 75]))))


def rotate_image(image, generator):
    return image.rotate(generator.choice([90, 180, 270]), expand=True)


def pad_image(image, generator):
    """Adds a border of 5% to 25% of the side: on all four sides, or on two opposite ones."""
    width = round(image.width * generator.uniform(0.05, 0.25))
    border = generator.choice([(width, width), (width, 0), (0, width)])
    return ImageOps.expand(image, border, generator.choice(["black", "white", "grey"]))


def letterbox_image(image, generator):
    """Squashes the image to 4:3 or 16:9 between black bars."""
    content = image.resize((image.width, round(image.height * generator.choice([3 / 4, 9 / 16]))))
    return ImageOps.pad(content, image.size, color="black")


def crop_image(image, generator, is_extreme=False):
    """Keeps 85% to 100% of each side at a random position or, with `is_extreme`, 85% in a corner."""
    bounds = []
    for side in image.size:
        size = side * (MIN_CROP_FRACTION if is_extreme else generator.uniform(MIN_CROP_FRACTION, 1))
        start = (side - size) * (generator.choice([0, 1]) if is_extreme else generator.random())
        bounds.append((start, min(start + size, side)))
    (left, right), (top, bottom) = bounds
    return image.resize((round(right - left), round(bottom - top)), box=(left, top, right, bottom))


def paste_on_canvas(image, generator, is_round=False):
    """Centres the image, or a disc of it, on a white canvas at two thirds of its size."""
    content = image.resize((image.width * 2 // 3, image.height * 2 // 3))
    mask = Image.new("L", content.size, 0 if is_round else 255)
    ImageDraw.Draw(mask).ellipse((0, 0, *content.size), fill=255)
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(content, (image.width // 6, image.height // 6), mask)
    return canvas


ALTERATIONS = {
    "resize": resize_image,
    "recompression": recompress_image,
    "mirror": lambda image, _: ImageOps.mirror(image),
    "quarter turns": rotate_image,
    "padding": pad_image,
    "letterbox": letterbox_image,
    "crop, 85% to 100%": crop_image,
    "crop, 85% in a corner": partial(crop_image, is_extreme=True),
    "mirror and crop": lambda image, generator: crop_image(ImageOps.mirror(image), generator),
}
STYLES = {
    "product-style, square": paste_on_canvas,
    "product-style, round": partial(paste_on_canvas, is_round=True),
    "letterboxed": letterbox_image,
}


def load_thumbnails(paths, size, alter=None):
    generator, reduced_views = random.Random(0), []
    for path in paths:
        data = encode_image(alter(Image.open(path).convert("RGB"), generator)) if alter else path.read_bytes()
        prepared = prepare_image(data, size)
        reduced_views.append(reduce_views(prepared.views, prepared.uncropped))
    return [Thumbnails.from_views(batch) for batch in batched(reduced_views, BATCH_SIZE, strict=False)]


def build_index(batches):
    return DuplicateIndex.from_thumbnails(Thumbnails.concatenate(batches))


def print_match_rate(title, index, batches):
    start_time = time.process_time()
    match_count = sum(len({match.query_index for match in index.find_matches(batch)}) for batch in batches)
    total = sum(batch.image_count for batch in batches)
    microseconds = 1e6 * (time.process_time() - start_time) / total
    print(f"{title:34} {match_count:6,} of {total:6,} {match_count / total:8.2%} {microseconds:5.0f} us", flush=True)


def list_images(directory):
    paths = sorted(path for path in directory.rglob("*") if has_image_suffix(path.name))
    random.Random(0).shuffle(paths)
    return paths


def main(size, held_out, unrelated, count):
    held_out_paths, unrelated_paths = list_images(held_out), list_images(unrelated)[: UNRELATED_COUNT_FACTOR * count]
    index = build_index(load_thumbnails(held_out_paths, size))
    print(f"Copies found among {len(held_out_paths):,} held-out images, and search time per image")
    originals = held_out_paths[:count]
    for title, alter in ALTERATIONS.items():
        print_match_rate(title, index, load_thumbnails(originals, size, alter))
    cropped_index = build_index(load_thumbnails(originals, size, crop_image))
    print_match_rate("the held-out image is the crop", cropped_index, load_thumbnails(originals, size))
    print("Unrelated images dropped. A style applies to both sets")
    print_match_rate("unaltered", index, load_thumbnails(unrelated_paths, size))
    for title, alter in STYLES.items():
        styled_index = build_index(load_thumbnails(held_out_paths[: len(unrelated_paths)], size, alter))
        print_match_rate(title, styled_index, load_thumbnails(unrelated_paths, size, alter))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("unrelated", type=Path)
    parser.add_argument("--count", type=int, default=500, help="copies for each alteration")
    main(**vars(parser.parse_args()))
