"""Times every other command, source layout, method and protocol at two input sizes. Growth should be at most 10.

    python -m benchmarks.wide MINI

MINI is miniImageNet as split directories. The small input is 50 of its classes with 25 images each, and 40 episodes.
The large input has ten times the images and episodes.
"""

import io
import pickle
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from auxbench.report.tables import format_table
from auxbench.runtime.registry import METHODS, PROTOCOLS
from benchmarks.harness import measure_cli, measure_function, time_call

CLASS_STRIDE, IMAGES_PER_CLASS, EPISODE_COUNT = 2, 25, 40
SCALES = (1, 10)
TRAIN_OPTIONS = {"preset": "smoke", "backbone": "resnet-lite", "steps": 10, "method_steps": 2}


def create_sources(mini_directory, directory, scale):
    """Copies 32 classes of `mini_directory` to `images` in `directory`, and 18 to `pool`."""
    class_directories = sorted(Path(mini_directory).glob("*/n*/"), key=lambda path: path.name)[::CLASS_STRIDE]
    pool_classes = {class_directories[0], *class_directories[1::3]}
    for source in class_directories:
        destination = directory / ("pool" if source in pool_classes else "images") / source.name
        destination.mkdir(parents=True)
        for path in sorted(source.iterdir())[: IMAGES_PER_CLASS * scale]:
            shutil.copy(path, destination)


def generate_pool_layouts(directory):
    """Converts the pool in `directory` to each source layout in turn, and yields the layout's name and path."""
    pool = directory / "pool"
    yield "directories", pool
    for class_directory in pool.iterdir():
        shutil.make_archive(directory / "tars" / class_directory.name, "tar", class_directory)
    yield "class tars", directory / "tars"
    for archive_format, root in (("tar", "tars"), ("gztar", "tars"), ("zip", "pool")):
        yield archive_format, shutil.make_archive(directory / "archive", archive_format, directory / root)
    image_paths = sorted(pool.glob("*/*"))
    (directory / "timm").mkdir()
    with tarfile.open(directory / "timm/train-0000.tar", "w") as tar:
        for index, path in sorted(enumerate(image_paths), key=lambda pair: pair[0] % 7):  # interleaves the classes
            tar.add(path, f"{path.parent.name}_{index}.jpg")
            tar.addfile(tarfile.TarInfo(f"{path.parent.name}_{index}.cls"), io.BytesIO())
    yield "timm's shards", directory / "timm"
    indices_by_class = {
        class_directory.name: [index for index, path in enumerate(image_paths) if path.parent == class_directory]
        for class_directory in pool.iterdir()
    }
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in image_paths])
    pickle_path = directory / "mini-imagenet-cache-train.pkl"
    pickle_path.write_bytes(pickle.dumps({"image_data": pixels, "class_dict": indices_by_class}))
    yield "a pickle", pickle_path


def list_protocols(method):
    """Returns the protocols to time `method` under: one, or for `s2i`, all that have episodes."""
    if method.name == "s2i":
        return [name for name in PROTOCOLS.list_names() if name != "sessions"]
    return ["incremental" if method.method_class.has_base_classifier else "transductive"]


def time_api_calls(directory, scale):
    """Returns the total seconds, and those of each API call by case name, for the sources in `directory`."""
    from auxbench import api
    from auxbench.model.method_spec import MethodSpec

    seconds_by_case, workspace = {}, directory / "workspace"

    def time_case(case, function, *arguments, **options):
        seconds_by_case[case], result = time_call(function, *arguments, **options)
        return result

    for layout, pool in generate_pool_layouts(directory):
        ignore = shutil.ignore_patterns("pool-*", "runs")
        layout_workspace = shutil.copytree(workspace, directory / f"workspace {layout}", ignore=ignore)
        sources = {"dataset": "wide", "images": directory / "images", "aux": pool}
        time_case(f"build-levels, {layout}", api.build_levels, layout_workspace, **sources)
        time_case(f"shard, {layout}", api.shard, layout_workspace, size=32, all=True)
    episode_options = {"episodes": EPISODE_COUNT * scale, "shots": 1, "queries": 5}
    api.evaluate(workspace, method="basic", **episode_options)  # fills the feature cache
    for method in map(MethodSpec.resolve, METHODS.list_names()):
        if method.method_class.needs_training:
            time_case(f"train {method.name}", api.train, workspace, method=method.name, **TRAIN_OPTIONS)
        for protocol in list_protocols(method):
            options = episode_options | {"method": method.name, "setting": protocol}
            if protocol.endswith("semi"):
                options["unlabelled"] = 3
            if method.name == "s2i":
                options["option"] = "adaptation-steps=0"
            api.evaluate(workspace, **options)  # the warm-up
            [record] = time_case(f"eval {method.name}, {protocol}", api.evaluate, workspace, **options)
    episodes_path = time_case("episodes", api.episodes, workspace, **episode_options)
    time_case("eval --replay", api.evaluate, workspace, replay=episodes_path, method="basic")
    time_case("analyse", api.analyse, workspace, **episode_options)
    time_case("compare", api.compare, workspace, record["file"], record["file"])
    for name in ("audit", "verify", "status", "report"):
        time_case(name, getattr(api, name), workspace)
    backbone = api.train(workspace, method="support-only", **TRAIN_OPTIONS)[0]
    time_case("fit", api.fit, directory / "pool", directory / "model", backbone=backbone)
    time_case("predict", api.predict, directory / "model", directory / "pool")
    return sum(seconds_by_case.values()), seconds_by_case


def measure_cases(mini_directory, directory, scale):
    """Returns the seconds or the peak MB of each case, on `scale` times the small input."""
    create_sources(mini_directory, directory, scale)
    train_flags = [f"--{name.replace('_', '-')}={value}" for name, value in TRAIN_OPTIONS.items()]
    commands = {
        "build-levels": ("--dataset", "wide", "--images", directory / "images", "--aux", directory / "pool"),
        "shard": ("--similarity", "wordnet", "--size", 32, "--all"),
        "train": (*train_flags, "--method", "support-only", "--steps", 10 * scale),
        "eval": ("--episodes", EPISODE_COUNT * scale, "--queries", 5),
    }
    runs = {name: measure_cli(directory / "workspace", name, *flags) for name, flags in commands.items()}
    metrics = {f"{name}, whole process": run.seconds for name, run in runs.items()}
    metrics |= {f"{name}, peak MB": run.peak_mb for name, run in runs.items()}
    return metrics | measure_function(time_api_calls, directory, scale).output


def main(mini_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        small, large = (measure_cases(mini_directory, Path(temporary_directory, str(scale)), scale) for scale in SCALES)
    rows = [
        {
            "case": case,
            "small": f"{small[case]:.3g}",
            "large": f"{large[case]:.3g}",
            "growth": f"{large[case] / small[case]:.1f}",
        }
        for case in small
    ]
    print(format_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
