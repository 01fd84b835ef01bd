"""`shard --stretch`."""

import numpy as np
from PIL import Image

from tests.helpers import encode_image, make_image, write_files


def test_stretch_keeps_the_whole_image_and_is_saved(cli, tmp_path):
    images = {name: make_image(name, size=(96, 32)) for name in ("beagle", "violin")}
    write_files(tmp_path, {f"images/{name}/0.png": encode_image(image) for name, image in images.items()})
    (tmp_path / "classes.csv").write_text("name,split\nbeagle,test\nviolin,test\n")
    cli(
        "build-levels",
        "--dataset",
        "toy",
        "--no-aux",
        "--classes",
        tmp_path / "classes.csv",
        "--images",
        tmp_path / "images",
    )
    stretched, cropped = (
        images["beagle"].resize((32, 32), Image.Resampling.BICUBIC),
        images["beagle"].crop((32, 0, 64, 32)),
    )
    for flags, expected in [
        ((), cropped),
        (("--stretch",), stretched),
        ((), stretched),
        (("--reset", "stretch"), cropped),
    ]:
        cli.shard(*flags)
        assert np.array_equal(cli.read_pixels()["test", "beagle"][0], np.asarray(expected))
