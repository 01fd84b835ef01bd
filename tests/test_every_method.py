"""Contract tests for every registered method."""

import shutil

import pytest

from auxbench.model.features import batches
from auxbench.runtime.registry import METHODS
from scripts.write_methods_table import PAGE, replace_methods_table
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, WorkspaceCli, make_image, read_weights

# The synthetic backbones have no text tower. tests/test_text_inputs.py runs the methods that need one.
TRAINABLE_NAMES = [name for name in METHODS.list_names() if not METHODS.load(name).needs_text_tower]
for_each_method = pytest.mark.parametrize("name", TRAINABLE_NAMES)
LONG_TRAIN_ARGS = (*SMOKE_TRAIN_ARGS, "--steps", 20, "--method-steps", 12)
METHOD_TRAIN_ARGS = {
    "maml": ("--option", "inner-steps=2", "--option", "inner-rate=0.1"),
    "fomaml": ("--option", "inner-steps=2", "--option", "inner-rate=0.1"),
    "relation-net": ("--steps", 50),  # it has to learn its metric
}


def evaluate_method(cli, name, *flags):
    """Evaluates the method `name` under the first protocol that it supports."""
    return cli.run_json("eval", *SMOKE_EVAL_ARGS, "--method", name, "--setting", METHODS.load(name).settings[0], *flags)


def train_all_methods(cli, *flags):
    for name in TRAINABLE_NAMES:
        cli("train", *LONG_TRAIN_ARGS, "--method", name, *METHOD_TRAIN_ARGS.get(name, ()), *flags)
    return cli


@pytest.fixture(scope="module")
def trained_on_colours(sharded_once, tmp_path_factory):
    return train_all_methods(sharded_once.copy_to(tmp_path_factory.mktemp("colours") / "workspace"))


@pytest.fixture(scope="module")
def trained_on_noise(sources, tmp_path_factory):
    noise = shutil.copytree(sources, tmp_path_factory.mktemp("noise") / "sources")
    for index, path in enumerate(sorted(noise.rglob("*.png"))):
        make_image("one colour for all", index).save(path)
    cli = WorkspaceCli(noise.parent / "workspace")
    cli.build_levels(noise)
    cli.shard()
    return train_all_methods(cli)


@for_each_method
@pytest.mark.slow
def test_accuracy_is_at_chance_on_noise(trained_on_noise, name):
    one_shot = ["--shots", 1] if "pixels" in METHODS.load(name).inputs else []  # these run the backbone per episode
    for record in evaluate_method(trained_on_noise, name, "--episodes", 100, *one_shot):
        assert record["accuracy"] == pytest.approx(20, abs=7)  # there are only 60 test images


@pytest.fixture(scope="module")
def trained_on_separable(sources, tmp_path_factory):
    """Each target class has a distinct colour, and each pool class has the colour of its most similar target class."""
    root = shutil.copytree(sources, tmp_path_factory.mktemp("separable") / "sources")
    cli = WorkspaceCli(root.parent / "workspace")
    cli.build_levels(root)
    cli("neighbours", "--similarity", "wordnet")
    nearest = cli.read_table("neighbours").query("level == 0").sort_values("similarity", kind="stable")
    nearest_class_by_wnid = dict(zip(nearest.wnid, nearest.name, strict=True))
    for directory in (root / "pool").iterdir():
        label = nearest_class_by_wnid.get(directory.name, directory.name)
        for index, path in enumerate(sorted(directory.iterdir())):
            make_image(label, int(directory.name[1:]) + index).save(path)
    cli.shard()
    return train_all_methods(cli, "--pseudo-classes", 1, "--pseudo-shots", 3)


@for_each_method
@pytest.mark.slow
def test_accuracy_is_nearly_perfect_on_separable_classes(trained_on_separable, name):
    # The features of a barely trained backbone are close together, so logistic regression needs less regularization.
    weaker_penalty = ["--option", "c=100"] if name == "logistic" else []
    [record] = evaluate_method(trained_on_separable, name, "--shots", 5, *weaker_penalty)
    assert record["accuracy"] > 95


@for_each_method
@pytest.mark.slow
def test_accuracy_is_independent_of_batch_size(trained_on_noise, name, monkeypatch):
    expected = [record["accuracy"] for record in evaluate_method(trained_on_noise, name)]
    monkeypatch.setitem(batches.VALUES_PER_BATCH, "cpu", 1)
    accuracies = [record["accuracy"] for record in evaluate_method(trained_on_noise, name)]
    assert accuracies == pytest.approx(expected, abs=1 if name == "masking" else 0)  # its layers may be in bfloat16


@pytest.mark.slow
def test_training_needs_only_candidate_pool_classes_and_no_test_image(cli, sources, trained_on_colours):
    cli.build_levels(sources)
    cli.shard()
    for tar in cli.shards.glob("test-*.tar"):
        tar.unlink()
    assert read_weights(train_all_methods(cli)) == read_weights(trained_on_colours)
    checkpoint_kinds = {name.rpartition("-")[0] for name in read_weights(cli)}
    methods_with_weights = {name for name in TRAINABLE_NAMES if METHODS.load(name).needs_training}
    assert checkpoint_kinds == {"embedding", "classifier", *methods_with_weights} - {"meta-inc", "s2i"}


def test_methods_page_matches_the_registry():
    assert PAGE.read_text() == replace_methods_table(PAGE.read_text()), "run `python scripts/write_methods_table.py`"
