"""A checkpoint or a pipeline file never selects code or a file to overwrite."""

import json

import pytest

from auxbench.errors import UsageError
from auxbench.pipeline.load import load_pipeline
from tests.helpers import SMOKE_TRAIN_ARGS
from tests.test_sharing import EVAL, copy_weights, edit_json


def test_checkpoint_settings_cannot_name_a_recipe_file(trained_once, sharded, tmp_path):
    [path] = copy_weights(trained_once, tmp_path / "received").glob("embedding-*.json")
    (private_file := tmp_path / "private.toml").write_text("value = 1\n")
    edit_json(path, settings=json.loads(path.read_text())["settings"] | {"recipe": str(private_file)})
    assert "in place of a recipe's content" in sharded.run_failing(*EVAL, "--checkpoint", path)


def test_checkpoint_config_cannot_name_a_file(sharded, hub_model_directory, tmp_path):
    sharded("train", *SMOKE_TRAIN_ARGS, "--no-aux", "--backbone", hub_model_directory)
    [path] = copy_weights(sharded, tmp_path / "received").glob("embedding-*.json")
    hub = json.loads(path.read_text())["hub"]
    for changes in (
        {"architecture": f"local-dir:{tmp_path}"},
        {"model_args": {"checkpoint_path": str(tmp_path / "weights.pt")}},
    ):
        edit_json(path, hub=hub | {"config": hub["config"] | changes})
        assert "never selects a file" in sharded.run_failing(*EVAL, "--checkpoint", path)


@pytest.mark.parametrize("key", ["save-predictions", "tensorboard"])
def test_pipeline_file_writes_only_inside_the_workspace(key, tmp_path):
    workspace, pipeline = tmp_path / "workspace", tmp_path / "pipeline.toml"
    pipeline.write_text(f"dataset = 'cifar-fs'\n{key} = 'outputs/../../out.csv'\n")
    with pytest.raises(UsageError, match="outside the workspace"):
        load_pipeline(str(pipeline), [], workspace)
    pipeline.write_text(f"dataset = 'cifar-fs'\n{key} = 'outputs/out.csv'\n")
    assert load_pipeline(str(pipeline), [f"{key}={tmp_path}/out.csv"], workspace).experiments


def test_pipeline_checkpoint_path_is_relative_to_the_workspace(tmp_path):
    (weights := tmp_path / "theirs.safetensors").touch()
    (pipeline := tmp_path / "pipeline.toml").write_text(f"dataset = 'cifar-fs'\ncheckpoint = '{weights.name}'\n")
    assert load_pipeline(str(pipeline), [], tmp_path).experiments[0].evaluation.checkpoint == str(weights)


def test_saved_predictions_replace_only_saved_predictions(trained, tmp_path):
    command = (*EVAL, "--method", "support-only", "--save-predictions")
    (own_predictions := tmp_path / "mine.csv").write_text("episode,query,prediction\n0,a.png,fox\n")
    for path in (own_predictions, trained.shards / "index.parquet"):
        content = path.read_bytes()
        assert "is not a file of saved predictions" in trained.run_failing(*command, path, status=2)
        assert path.read_bytes() == content
    for episode_count in (20, 2):
        trained(*command, path := tmp_path / "saved.csv", "--episodes", episode_count)
    assert len(path.read_text().splitlines()) == 1 + 2 * 5 * 4
