"""The check of one benchmark's training classes and images against another's evaluated ones."""

import pytest
from PIL import Image

from auxbench.audit.cross_domain import TrainedClass, _compare_classes, audit_cross_domain, list_trained_classes
from auxbench.benchmark.manifests import Benchmark
from auxbench.config.training import TrainConfig
from auxbench.shards.benchmark_data import BenchmarkData
from auxbench.workspace import Workspace
from tests.helpers import BASSET, DOG, SPLITS, encode_image, make_class_files, make_image, write_files

TRAIN_CLASSES = [TrainedClass("train", name) for name in SPLITS["train"]]


def build_target(cli, tmp_path, test_classes, extra_files=None):
    """Builds `other`, and returns it with the source. `test_classes` are rows of a name and an optional wnid."""
    names = [row.partition(",")[0] for row in test_classes]
    files = {f"{name}/{file}": data for name in names for file, data in make_class_files(f"other {name}", 3).items()}
    images = write_files(tmp_path / "images", files | (extra_files or {}))
    (classes := tmp_path / "classes.csv").write_text(
        "split,name,wnid\n" + "".join(f"test,{row}\n" for row in test_classes)
    )
    cli("build-levels", "--dataset", "other", "--no-aux", "--classes", classes, "--images", images)
    cli("shard", "--size", 48, "--workers", 1)
    return [BenchmarkData.open(Workspace(cli.workspace), name) for name in ("toy", "other")]


def test_unrelated_classes_and_images_are_clear(sharded, tmp_path):
    source, target = build_target(sharded, tmp_path, ["leopard,n02128385", "volcano"])
    findings = audit_cross_domain(source, TRAIN_CLASSES, target, "test", 3)
    assert (findings["status"], findings["class_overlaps"], findings["copies"]) == ("clear", [], [])
    assert (findings["trained_images"], findings["evaluated_images"], findings["classes_without_synset"]) == (72, 6, 0)
    assert findings["related_classes"][0] == {
        "trained": "cheetah",
        "split": "train",
        "from_level": 1,
        "evaluated_classes": 1,
    }
    assert audit_cross_domain(source, None, target, "test", 0)["status"] == "not checked"


def test_overlapping_classes_are_named_with_their_relation(sharded, tmp_path):
    rows = ["banjos", "chetah", "wading_bird", "beagle,n02088364"]
    source, target = build_target(sharded, tmp_path, rows)
    trained = [*TRAIN_CLASSES, TrainedClass("pool", BASSET)]

    def list_overlaps(level):
        findings = audit_cross_domain(source, trained, target, "test", level)
        assert findings["status"] == "overlap"
        return {row["trained"]: (row["relation"], *row["evaluated"]) for row in findings["class_overlaps"]}

    expected = {
        "banjo": ("same name", "banjos"),
        "cheetah": ("same synset", "chetah"),
        "flamingo": ("subclass", "wading_bird"),
    }
    assert list_overlaps(0) == expected
    assert list_overlaps(1) == expected | {f"basset ({BASSET})": ("pruned at level 1", "beagle")}


def test_a_generic_bird_class_overlaps_cub(sharded):
    sharded("build-levels", "--dataset", "cub", "--no-aux")
    source, target = (Benchmark.open(Workspace(sharded.workspace), name) for name in ("toy", "cub"))
    [overlap] = _compare_classes(source, [TrainedClass("pool", "n01526521")], target, "test", 0)["class_overlaps"]
    assert (overlap["relation"], len(overlap["evaluated"])) == ("superclass", 50)


def test_a_trained_superclass_overlaps(sharded, tmp_path):
    source, target = build_target(sharded, tmp_path, ["poodle", "zorblat"])
    [overlap] = audit_cross_domain(source, [TrainedClass("pool", DOG)], target, "test", 0)["class_overlaps"]
    assert (overlap["relation"], overlap["evaluated"]) == ("superclass", ["poodle"])


@pytest.mark.parametrize("trained", [TrainedClass("train", "teapot"), TrainedClass("pool", BASSET)])
def test_a_mirrored_copy_of_a_training_image_is_found(sharded, tmp_path, trained):
    copy = make_image(trained.name, 7, (64, 64)).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    source, target = build_target(
        sharded, tmp_path, ["blorp", "zorblat"], {"zorblat/copy.jpg": encode_image(copy, "JPEG", quality=95)}
    )
    findings = audit_cross_domain(source, [TRAIN_CLASSES[0], trained], target, "test", 0)
    assert (findings["status"], findings["copied_images"]) == ("overlap", 1)
    [found] = findings["copies"]
    assert (found["trained"], found["evaluated"]) == (f"{trained.name}/{trained.name}_07.png", "zorblat/copy.jpg")
    assert audit_cross_domain(source, [TRAIN_CLASSES[0], trained], target, "test", 0) == findings  # from the cache
    assert audit_cross_domain(source, TRAIN_CLASSES[:1], target, "test", 0)["status"] == "not checked"  # no synsets


def test_trained_classes_include_what_selected_the_method(sharded_once):
    source, metadata = (
        BenchmarkData.open(Workspace(sharded_once.workspace), "toy"),
        {"classes": [*SPLITS["train"], BASSET]},
    )

    def list_classes(metadata, has_weights):
        return list_trained_classes(
            source, TrainConfig(), metadata, has_method_weights=has_weights, method_reads_pool=has_weights
        )

    assert list_classes(metadata, False) == [*TRAIN_CLASSES, ("pool", BASSET)]
    assert ("val", SPLITS["val"][0]) in list_classes(metadata | {"curve": [{"step": 1, "validation": 50}]}, False)
    with_method = list_classes(metadata, True)
    assert [name for split, name in with_method if split == "val"] == SPLITS["val"]
    assert source.neighbours.list_helper_classes(0).keys() < {name for split, name in with_method if split == "pool"}
    assert list_classes(metadata | {"pretrained": True}, False) is None
