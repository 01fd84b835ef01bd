"""Every layout of the same images must produce the same pixels and classes."""

import io
import json
import os
import pickle
import tarfile
import zipfile
from functools import cache

import loky
import numpy as np
import pytest

from auxbench.datasets.tables import read_class_rows, read_mini_ranks
from tests.helpers import DOG, encode_image, make_class_files, make_image, make_tar, write_files

SPLIT_BY_WNID = {"n01532829": "train", "n02012849": "train", "n01855672": "val", "n02110341": "test"}
CLASS_IMAGE_COUNT = 3


@cache
def make_class_images(label):
    return [make_image(label, index) for index in range(CLASS_IMAGE_COUNT)]


def list_split_wnids(split):
    return [wnid for wnid in SPLIT_BY_WNID if SPLIT_BY_WNID[wnid] == split]


def make_image_files(get_path):
    """Returns every encoded image, at the path `get_path(wnid, image_index)`."""
    return {
        get_path(wnid, index): encode_image(image)
        for wnid in SPLIT_BY_WNID
        for index, image in enumerate(make_class_images(wnid))
    }


def make_class_directories(prefix=""):
    return make_image_files(lambda wnid, index: f"{prefix}{wnid}/{wnid}_{index}.JPEG")


def make_class_tars(prefix=""):
    return {
        f"{prefix}{wnid}.tar": make_tar(
            {f"{wnid}_{index}.JPEG": encode_image(image) for index, image in enumerate(make_class_images(wnid))}
        )
        for wnid in SPLIT_BY_WNID
    }


def make_zip(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def add_path_prefix(prefix, members):
    return {f"{prefix}/{name}": data for name, data in members.items()}


def make_imagenet21k_p():
    return make_image_files(
        lambda wnid, index: (
            f"imagenet21k_resized/imagenet21k_{'val' if index == 2 else 'train'}/{wnid}/{wnid}_{index}.JPEG"
        )
    )


def make_webdataset_shards(get_key, get_json, wnids=tuple(SPLIT_BY_WNID)):
    shards = {}
    for index in range(CLASS_IMAGE_COUNT):
        members = {}
        for wnid in reversed(wnids):
            stem = get_key(wnid, index)
            members |= {
                f"{stem}.cls": b"7",
                f"{stem}.jpg": encode_image(make_class_images(wnid)[index]),
                f"{stem}.json": get_json(wnid),
            }
        shards[f"imagenet-train-{index:04d}.tar"] = make_tar(members)
    return shards | {"_info.json": b"{}"}


def make_ravi_mini(csv_prefix=""):
    def format_csv(split):
        rows = [
            f"{wnid}{index:08d}.jpg,{wnid}\r\n"
            for wnid in list_split_wnids(split)
            for index in range(CLASS_IMAGE_COUNT)
        ]
        return "filename,label\r\n" + "".join(rows)

    images = make_image_files(lambda wnid, index: f"images/{wnid}{index:08d}.jpg")
    images["images/unlisted.jpg"] = encode_image(make_image("stray"))
    return images | {f"{csv_prefix}{split}.csv": format_csv(split).encode() for split in ("train", "val", "test")}


def stack_class_images(labels):
    return np.array([np.asarray(image) for label in labels for image in make_class_images(label)])


def make_gidaris_mini(has_class_names=True):
    pickles = {}
    for split, file in (("train", "train_phase_train"), ("train", "train_phase_val"), ("val", "val"), ("test", "test")):
        numeric_labels = {wnid.encode(): list(SPLIT_BY_WNID).index(wnid) for wnid in list_split_wnids(split)}
        content = {
            b"data": stack_class_images(list_split_wnids(split)),
            b"labels": [label for label in numeric_labels.values() for _ in range(CLASS_IMAGE_COUNT)],
        }
        names = (
            {b"catname2label": numeric_labels}
            if split == "train"
            else {b"label2catname": {label: wnid for wnid, label in numeric_labels.items()}}
        )
        pickles[f"miniImageNet_category_split_{file}.pickle"] = pickle.dumps(
            content | (names if has_class_names else {}), 2
        )
    return pickles


def make_ren_mini():
    def make_pickle(wnids):
        image_indices = {
            wnid: list(np.arange(CLASS_IMAGE_COUNT) + CLASS_IMAGE_COUNT * label) for label, wnid in enumerate(wnids)
        }
        return pickle.dumps({"image_data": stack_class_images(wnids), "class_dict": image_indices}, 5)

    return {
        f"mini-imagenet-cache-{split}.pkl": make_pickle(list_split_wnids(split)) for split in ("train", "val", "test")
    }


def make_ren_tiered(npz=False, has_class_names=True):
    names = {wnid: f"name of {wnid}, in words" for wnid in SPLIT_BY_WNID} | {"n02012849": "crane", "n03126707": "crane"}
    members = {"class_names.txt": "\n".join(names.values()).encode(), "synsets.txt": "\n".join(names).encode()}
    for split in ("train", "val", "test"):
        wnids = list_split_wnids(split)[::-1]
        numeric_labels = np.repeat(np.arange(len(wnids)), CLASS_IMAGE_COUNT)
        labels = {"label_specific": numeric_labels, "label_specific_str": [names[wnid] for wnid in wnids]}
        members[f"{split}_labels.pkl"] = pickle.dumps(
            labels if has_class_names else {"labels": list(numeric_labels)}, 2
        )
        if npz:
            np.savez(stream := io.BytesIO(), images=stack_class_images(wnids)[..., ::-1])
            members[f"{split}_images.npz"] = stream.getvalue()
        else:
            pngs = [
                np.frombuffer(encode_image(image), np.uint8)[:, None]
                for wnid in wnids
                for image in make_class_images(wnid)
            ]
            members[f"{split}_images_png.pkl"] = pickle.dumps(pngs, 2)
    return members


def make_tiny_imagenet():
    members = make_image_files(
        lambda wnid, index: f"val/images/val_{wnid}.JPEG" if index == 2 else f"train/{wnid}/images/{wnid}_{index}.JPEG"
    )
    members["val/val_annotations.txt"] = "".join(
        f"val_{wnid}.JPEG\t{wnid}\t0\t0\t9\t9\n" for wnid in SPLIT_BY_WNID
    ).encode()
    boxes = {f"train/{wnid}/{wnid}_boxes.txt": b"0" for wnid in SPLIT_BY_WNID}
    return add_path_prefix(
        "tiny-imagenet-200", members | boxes | {"test/images/test_0.JPEG": encode_image(make_image("stray"))}
    )


def make_cub():
    image_list = "".join(f"{index} {path}\n" for index, path in enumerate(make_class_directories("001."), 1))
    stray = {"images/001.n01532829/x_rgb.jpg": encode_image(make_image("stray"))}
    members = (
        make_class_directories("images/001.") | stray | {"images.txt": image_list.encode(), "classes.txt": b"1 any"}
    )
    return add_path_prefix("CUB_200_2011", members) | {"attributes.txt": b""}


def make_hard_link_tar():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        for index, (name, data) in enumerate(make_class_directories().items()):
            original, link = tarfile.TarInfo(f"{index}.bin"), tarfile.TarInfo(name)
            original.size, link.type, link.linkname = len(data), tarfile.LNKTYPE, original.name
            archive.addfile(original, io.BytesIO(data))
            archive.addfile(link)
    return {"linked.tgz": stream.getvalue()}


def make_imagenet_1k_shards():
    """The training keys have wnids. The validation samples have only the class numbers of the training samples."""
    shards = {}
    for index, split in enumerate(("train", "train", "validation")):
        members = {}
        for number, wnid in enumerate(SPLIT_BY_WNID):
            key = f"{wnid}_{index}" if split == "train" else f"val_{number:08d}"
            image = encode_image(make_class_images(wnid)[index])
            members |= {f"{key}.cls": b"%d" % number, f"{key}.jpg": image, f"{key}.json": b'{"label": %d}' % number}
        shards[f"imagenet1k-{split}-{index:04d}.tar"] = make_tar(members)
    return shards


def make_torchvision_ilsvrc():
    return {
        "ILSVRC2012_img_train.tar": make_tar(make_class_tars()),
        "ILSVRC2012_img_val.tar": make_tar({"ILSVRC2012_val_00000001.JPEG": encode_image(make_image("stray"))}),
        "ILSVRC2012_devkit_t12.tar.gz": make_tar({"ILSVRC2012_devkit_t12/readme.txt": b""}, "w:gz"),
    }


def make_sorted_tiny_imagenet():
    members = make_image_files(
        lambda wnid, index: f"val/{wnid}/val_{wnid}.JPEG" if index == 2 else f"train/{wnid}/images/{wnid}_{index}.JPEG"
    )
    annotations = make_tiny_imagenet()["tiny-imagenet-200/val/val_annotations.txt"]
    return members | {"val/val_annotations.txt": annotations, "val/images/.keep": b""}


LAYOUT_FACTORIES = {
    "hard links": make_hard_link_tar,
    "zip from Windows": lambda: {
        "a.zip": make_zip({path.replace("/", "\\"): data for path, data in make_class_directories().items()})
    },
    "class directories and a pickle": lambda: make_class_directories() | {"features_train.pkl": pickle.dumps([1])},
    "Tiny-ImageNet, val sorted": make_sorted_tiny_imagenet,
    "Ravi, edited CSV": lambda: (
        make_ravi_mini() | {"val.csv": make_ravi_mini()["val.csv"].replace(b",", b";").replace(b"lab", b"Lab")}
    ),
    "class directories": make_class_directories,
    "split directories": lambda: make_image_files(lambda wnid, index: f"{SPLIT_BY_WNID[wnid]}/{wnid}/{index}.png"),
    "superclass directories": lambda: make_image_files(
        lambda wnid, index: f"{'val' if index == 2 else 'train'}/group{wnid[-1]}/{wnid}/{index}.png"
    ),
    "class tars": make_class_tars,
    "class tars and extracted copies": lambda: make_class_tars() | make_class_directories(),
    "tar of tars": lambda: {"fall11_whole.tar": make_tar(make_class_tars())},
    "gzipped tar of tars": lambda: {"winter21_whole.tar.gz": make_tar(make_class_tars("winter21_whole/"), "w:gz")},
    "zip of tars": lambda: {"tars.zip": make_zip(make_class_tars())},
    "21K-P": make_imagenet21k_p,
    "21K-P archive": lambda: {"imagenet21k_resized.tar.gz": make_tar(make_imagenet21k_p(), "w:gz")},
    "timm fall11": lambda: make_webdataset_shards(lambda wnid, index: f"{wnid}_{index}", lambda wnid: b"{}"),
    "timm winter21": lambda: make_webdataset_shards(
        lambda wnid, index: f"{index}{wnid[3:]}", lambda wnid: json.dumps({"class_name": wnid}).encode()
    ),
    "timm ImageNet-1k": make_imagenet_1k_shards,
    "torchvision": make_torchvision_ilsvrc,
    "Zenodo tiered": lambda: {f"tiered-imagenet-{name}": data for name, data in make_ren_tiered().items()},
    "flat wnid names": lambda: make_image_files(lambda wnid, index: f"images/{wnid}{index:08d}.jpg"),
    "wnid suffixes, no file suffixes": lambda: make_image_files(lambda wnid, index: f"cap_{wnid}/{index}"),
    "Kaggle": lambda: (
        make_class_directories("ILSVRC/Data/CLS-LOC/train/")
        | {"ILSVRC/Data/CLS-LOC/val/a.JPEG": encode_image(make_image("stray"))}
    ),
    "Ravi": make_ravi_mini,
    "CEC": lambda: add_path_prefix("miniimagenet", make_ravi_mini("split/")),
    "Gidaris": make_gidaris_mini,
    "Ren mini": make_ren_mini,
    "Ren mini archive": lambda: {"mini-imagenet.tar.gz": make_tar(make_ren_mini(), "w:gz")},
    "Ren tiered": make_ren_tiered,
    "Ren tiered archive": lambda: {
        "tiered-imagenet.tar": make_tar(add_path_prefix("tiered-imagenet", make_ren_tiered()))
    },
    "tiered npz": lambda: make_ren_tiered(npz=True),
    "Tiny-ImageNet zip": lambda: {"tiny-imagenet-200.zip": make_zip(make_tiny_imagenet())},
    "CUB archive": lambda: {"CUB_200_2011.tgz": make_tar(make_cub(), "w:gz")},
}


def write_source(tmp_path, members):
    """Writes `members`. Returns the path of the file if there is only one, and of their directory otherwise."""
    root = write_files(tmp_path / "source", members)
    return root / next(iter(members)) if len(members) == 1 else root


@pytest.fixture
def small_pool(tmp_path):
    return write_files(tmp_path / "pool" / DOG, make_class_files(DOG, 20)).parent


@pytest.mark.parametrize("layout", LAYOUT_FACTORIES)
def test_each_layout_produces_the_same_classes_and_pixels(cli, tmp_path, small_pool, layout):
    path = write_source(tmp_path, LAYOUT_FACTORIES[layout]())
    cli("build-levels", "--dataset", "toy", "--images", path, "--aux", small_pool)
    cli.shard("--workers", 1)
    pixels = {name: images for (split, name), images in cli.read_pixels().items() if split != "pool"}
    assert pixels.keys() == SPLIT_BY_WNID.keys()
    for wnid in SPLIT_BY_WNID:
        np.testing.assert_array_equal(pixels[wnid], make_class_images(wnid))
    assert cli.read_table("skipped").query("name != ''").empty
    assert "Sharding" not in cli.shard().stderr
    cli("build-levels", "--dataset", "mini", "--aux", path, "--min-images", 1)
    assert cli.read_table("level-0", "mini").set_index("wnid").images.to_dict() == dict.fromkeys(
        SPLIT_BY_WNID, CLASS_IMAGE_COUNT
    )


def test_timm_shards_are_indexed_with_the_requested_worker_count(cli, tmp_path, monkeypatch):
    images = write_files(tmp_path / "images", LAYOUT_FACTORIES["timm fall11"]())
    pool = write_files(
        tmp_path / "pool", make_webdataset_shards(lambda wnid, index: f"{wnid}_{index}", lambda wnid: b"{}", [DOG])
    )
    cli("build-levels", "--dataset", "toy", "--images", images, "--aux", pool, "--min-images", 1)
    worker_counts = []
    executor_class = loky.ProcessPoolExecutor

    def create_executor(worker_count, **options):
        worker_counts.append(worker_count)
        return executor_class(worker_count, **options)

    monkeypatch.setattr(loky, "ProcessPoolExecutor", create_executor)
    monkeypatch.setattr(loky, "cpu_count", lambda: 3)  # the default must differ from --workers on any machine
    monkeypatch.setenv("AUXBENCH_CACHE", str(tmp_path / "empty-cache"))  # build-levels cached both indexes
    cli.shard("--workers", 1)
    assert worker_counts == [1, 1, 1]  # indexing --images, indexing --aux, and sharding


@pytest.mark.slow
def test_gzipped_pool_is_read_in_one_pass_and_merged(cli, sources, sharded_once, tmp_path):
    tars = {
        path.name: {file.name: file.read_bytes() for file in sorted(path.iterdir())}
        for path in (sources / "pool").iterdir()
    }
    second_pool = write_files(
        tmp_path / "rest" / DOG, {name: tars[DOG].pop(name) for name in list(tars[DOG])[6:]}
    ).parent
    archive_members = {f"winter21_whole/{wnid}.tar": make_tar(members) for wnid, members in tars.items()}
    write_files(
        tmp_path,
        {
            "whole.tar.gz": make_tar(archive_members, "w:gz"),
            "part.tar.gz": make_tar(dict(list(archive_members.items())[1:]), "w:gz"),
        },
    )
    cli.build_levels(sources)
    assert next(iter(tars)) in cli.run_failing(
        "shard", "--similarity", "wordnet", "--all", "--aux", tmp_path / "part.tar.gz"
    )
    messages = cli.shard("--all", "--aux", tmp_path / "whole.tar.gz", "--aux", second_pool).stderr
    assert messages.count("Reading whole.tar.gz") == 1
    for tar in sharded_once.shards.glob("*.tar"):
        assert (cli.shards / tar.name).read_bytes() == tar.read_bytes()
    assert not (cli.shards / ".scratch").exists()


CIFAR_CLASS_ROWS = sorted(read_class_rows("cifar-fs"), key=lambda row: row["name"])
CIFAR_NAMES = [row["name"] for row in CIFAR_CLASS_ROWS]


def make_cifar_batch(index):
    return np.array([np.asarray(make_class_images(name)[index]).transpose(2, 0, 1).ravel() for name in CIFAR_NAMES])


def make_cifar_python():
    batches = {
        split: pickle.dumps({b"data": make_cifar_batch(index), b"fine_labels": list(range(100))}, 2)
        for index, split in enumerate(("test", "train"))
    }
    return add_path_prefix("cifar-100-python", batches | {"meta": pickle.dumps({"fine_label_names": CIFAR_NAMES}, 2)})


def make_cifar_binary():
    labels = np.stack([np.zeros(100, np.uint8), np.arange(100, dtype=np.uint8)], axis=1)
    batches = {
        f"{split}.bin": np.hstack([labels, make_cifar_batch(index)]).tobytes()
        for index, split in enumerate(("test", "train"))
    }
    return add_path_prefix("cifar-100-binary", batches | {"fine_label_names.txt": "\n".join(CIFAR_NAMES).encode()})


def make_cifar_fs_pickles(renumbered=False):
    pickles = {}
    for split in ("train", "val", "test"):
        labels = [index for index, row in enumerate(CIFAR_CLASS_ROWS) if row["split"] == split]
        data = np.array([np.asarray(image) for label in labels for image in make_class_images(CIFAR_NAMES[label])[:2]])
        numeric_labels = np.repeat(range(len(labels)) if renumbered else labels, 2).tolist()
        pickles[f"CIFAR_FS_{split}.pickle"] = pickle.dumps({"data": data, "labels": numeric_labels}, 2)
    return pickles


@pytest.mark.parametrize(
    "make_layout",
    [
        lambda: {
            "cifar-100-python.tar.gz": make_tar(make_cifar_python(), "w:gz"),
            "README": b"an unrelated file next to the archive",
        },
        make_cifar_binary,
        lambda: {"cifar-fs.zip": make_zip(make_cifar_fs_pickles())},
        lambda: {
            f"{split}/{name}/0.png": encode_image(make_class_images(name)[index])
            for name in CIFAR_NAMES
            for index, split in enumerate(("test", "train"))
        },
    ],
    ids=["python", "binary", "pickles", "directories"],
)
def test_cifar_layouts_produce_the_same_pixels(cli, tmp_path, small_pool, make_layout):
    cli("build-levels", "--dataset", "cifar-fs", "--aux", small_pool)
    cli.shard("--images", write_source(tmp_path, make_layout()))
    pixels = cli.read_pixels("cifar-fs")
    for row in CIFAR_CLASS_ROWS:
        np.testing.assert_array_equal(pixels[row["split"], row["name"]], make_class_images(row["name"])[:2])


def test_mini_is_selected_from_ilsvrc_by_numeric_rank(cli, tmp_path, small_pool):
    ranks, complete_wnid = read_mini_ranks(), "n01532829"
    members = {f"train/{wnid}/{wnid}_1.JPEG": encode_image(make_image(wnid, size=(16, 16))) for wnid in ranks}
    image = members[f"train/{complete_wnid}/{complete_wnid}_1.JPEG"]
    members[f"val/{complete_wnid}/ILSVRC2012_val_1.JPEG"] = image
    members |= {f"train/{complete_wnid}/{complete_wnid}_{7 * rank - 6}.JPEG": image for rank in range(1, 1301)}
    cli("build-levels", "--dataset", "mini", "--aux", small_pool, "--images", root := write_source(tmp_path, members))
    cli("shard", "--similarity", "wordnet", "--size", 16)
    assert (len(ranks[complete_wnid]), ranks[complete_wnid][:2]) == (600, [5, 6])
    selected_paths = cli.read_table("index", "mini").query("name == @complete_wnid").source.tolist()
    assert selected_paths == [
        f"train/{complete_wnid}/{complete_wnid}_{7 * rank - 6}.JPEG" for rank in ranks[complete_wnid]
    ]
    write_files(root, {f"train/{complete_wnid}/{complete_wnid}_2.JPEG": image})
    assert "ImageNet-22k has other files" in cli.run_failing("shard", "--size", 16)


@pytest.mark.parametrize(
    "make_layout",
    [
        lambda: make_gidaris_mini(has_class_names=False),
        lambda: make_ren_tiered(npz=True, has_class_names=False),
        lambda: {name: data for name, data in make_ren_tiered().items() if name != "synsets.txt"},
        lambda: make_cifar_fs_pickles(renumbered=True),
        lambda: make_webdataset_shards(lambda wnid, index: f"{index}{wnid[3:]}", lambda wnid: b"{}"),
    ],
)
def test_layout_without_class_names_is_rejected(cli, tmp_path, make_layout):
    assert "does not name" in cli.run_failing(
        "build-levels", "--dataset", "toy", "--images", write_source(tmp_path, make_layout())
    )


def test_pickle_cannot_execute_code(cli, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    path = write_source(tmp_path, {"train.pickle": pickle.dumps({"data": DirectoryCreator()})})
    assert "only arrays and plain containers" in cli.run_failing("build-levels", "--dataset", "toy", "--images", path)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("layout", ["tar of tars", "gzipped tar of tars", "Tiny-ImageNet zip", "Ren mini archive"])
def test_truncated_archive_is_rejected(cli, tmp_path, layout):
    path = write_source(tmp_path, {name: data[: len(data) // 2] for name, data in LAYOUT_FACTORIES[layout]().items()})
    assert f"Cannot read {path}" in cli.run_failing("build-levels", "--dataset", "mini", "--aux", path)


def test_two_data_sets_in_one_directory_are_rejected(cli, tmp_path):
    path = write_source(tmp_path, make_class_directories("mini/") | make_class_directories("tiny/"))
    assert "several data sets" in cli.run_failing("build-levels", "--dataset", "toy", "--images", path)


@pytest.mark.parametrize(
    ("make_layout", "expected_message"),
    [
        (
            lambda: {
                "134.crane/a.png": encode_image(make_image("a")),
                "517.crane/a.png": encode_image(make_image("b")),
            },
            "normalize to the same class name",
        ),
        (
            lambda: make_class_directories("birds/") | {"birds/cover.png": encode_image(make_image("stray"))},
            "cover.png",
        ),
        (
            lambda: make_ravi_mini() | {"val.csv": make_ravi_mini()["val.csv"].partition(b"\n")[2]},
            "val.csv has no `filename`",
        ),
    ],
)
def test_no_class_is_silently_dropped_or_merged(cli, tmp_path, make_layout, expected_message):
    assert expected_message in cli.run_failing(
        "build-levels", "--dataset", "toy", "--images", write_source(tmp_path, make_layout())
    )


def test_ignored_archive_is_logged(cli, tmp_path):
    path = write_source(tmp_path, make_class_directories() | {"more.zip": make_zip(make_class_directories())})
    assert "not read (1): more.zip" in cli("build-levels", "--dataset", "toy", "--images", path).stderr


def test_pickle_cannot_declare_objects_in_a_numeric_array(cli, tmp_path):
    class ObjectFlaggedDtype:
        def __reduce__(self):
            return np.dtype, ("u8", False, True), (3, "<", None, None, None, -1, -1, 63)

    class Array:
        def __reduce__(self):
            return *np.zeros(1).__reduce__()[:2], (1, (1,), ObjectFlaggedDtype(), False, [1])

    path = write_source(tmp_path, {"train.pickle": pickle.dumps({"data": Array(), "labels": [0]})})
    assert f"Cannot read {path}" in cli.run_failing("build-levels", "--dataset", "toy", "--images", path)
