"""`train` and `eval` stop when the sources no longer match the benchmark, and name the command that updates it."""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, invoke_cli, make_class_files, make_image, write_files

TRAIN_ARGS = ("train", *SMOKE_TRAIN_ARGS, "--method", "basic", "--steps", 1)
EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1, "--ways", 3)


@pytest.fixture
def evaluated(cli, mutable_sources):
    cli.build_levels(mutable_sources)
    cli.shard("--workers", 1)
    cli(*TRAIN_ARGS)
    return cli


def run_suggested_commands(message):
    for command in message.split("`")[1::2]:
        invoke_cli(*shlex.split(command)[1:])


@pytest.mark.parametrize("path", ["images/violin/violin_00.png", "images/banjo/new.png", "pool/n02130308/new.png"])
@pytest.mark.slow
def test_changed_image_stops_training_and_evaluation(evaluated, mutable_sources, path):
    make_image("replacement").save(mutable_sources / path)
    for arguments in (TRAIN_ARGS, EVAL_ARGS, ("audit",)):
        message = evaluated.run_failing(*arguments)
        assert "have changed since they were sharded" in message
    run_suggested_commands(message)
    evaluated(*TRAIN_ARGS)
    evaluated(*EVAL_ARGS)


@pytest.mark.parametrize("source", ["images", "pool"])
@pytest.mark.slow
def test_added_class_directory_stops_training(cli, mutable_sources, source):
    sources = ("--images", mutable_sources / "images", "--aux", mutable_sources / "pool")
    cli("build-levels", "--dataset", "toy", *sources, "--min-images", 2)
    cli.shard("--workers", 1)
    write_files(mutable_sources / source / "n07753592", make_class_files("n07753592"))
    message = cli.run_failing(*TRAIN_ARGS)
    assert "n07753592" in message
    run_suggested_commands(message)
    cli(*TRAIN_ARGS)


def test_deleted_sources_do_not_matter(evaluated, mutable_sources):
    expected = evaluated.run_json(*EVAL_ARGS)
    for path in (mutable_sources / "images" / "violin", mutable_sources):
        shutil.rmtree(path)
        assert evaluated.run_json(*EVAL_ARGS) == expected
    assert "already trained" in evaluated(*TRAIN_ARGS).stderr


@pytest.mark.slow
def test_changed_sources_are_reported_before_torch_is_imported(evaluated, mutable_sources):
    make_image("replacement").save(mutable_sources / "images" / "violin" / "violin_00.png")
    program = "import sys; sys.modules['torch'] = None; from auxbench.cli import main; main()"
    for command in ("train", "eval"):
        arguments = [sys.executable, "-c", program, *evaluated.build_arguments([command])]
        assert "have changed since" in subprocess.run(arguments, capture_output=True, text=True).stderr


def test_small_test_classes_are_reported_before_training(sharded):
    messages = sharded(*TRAIN_ARGS).stderr
    assert messages.index("pass `eval --queries 7`") < messages.index("Training resnet12")
