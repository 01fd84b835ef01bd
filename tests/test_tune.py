"""`tune`: the search on validation episodes, and the single test result."""

import json

import pytest

from auxbench import api
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS

# `sign` = 1 is the nearest centroid, -1 the farthest, and 0 always predicts the first way.
SIGNED_METHOD = """
import torch
from auxbench.model.methods import Method, cosines

class Signed(Method):
    defaults = {"sign": 0.0, "logit_scale": 1.0}

    def forward(self, batch):
        return self.options["sign"] * self.options["logit_scale"] * cosines(batch.queries, batch.support.mean(dim=2))

METHOD = Signed
"""
# The loss moves `sign` to the option `target`, which has no other effect.
TRAINED_METHOD = """
import torch
from auxbench.model.methods import Method, cosines

class Trained(Method):
    defaults = {"target": -1.0}
    needs_training = True

    def __init__(self, channels):
        super().__init__(channels)
        self.sign = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return self.sign * cosines(batch.queries, batch.support.mean(dim=2))

    def compute_loss(self, batch, logits, labels):
        return (self.sign - self.options["target"]) ** 2

METHOD = Trained
"""
TUNE_ARGS = ("tune", *SMOKE_EVAL_ARGS, "--validation-episodes", 10)


def write_method(directory, source):
    (path := directory / "head.py").write_text(source)
    return path


def test_only_the_best_validation_values_are_scored_on_test(trained, tmp_path):
    method = write_method(tmp_path, SIGNED_METHOD)
    options = ("--option", "sign=-1, 1,0", "--option", "logit-scale=2")
    records = trained.run_json(*TUNE_ARGS, "--method", method, *options)

    result_files = list((trained.workspace / "results").glob("*.json"))
    assert sorted(path.name for path in result_files) == sorted(record["file"] for record in records)
    assert all(json.loads(path.read_text())["tuning"]["selected"]["sign"] == 1 for path in result_files)
    test = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "support-only")
    validation = trained.run_json(
        "eval", *SMOKE_EVAL_ARGS, "--method", "support-only", "--split", "val", "--episodes", 10
    )
    for record, test_record, validation_record in zip(records, test, validation, strict=True):
        assert (record["split"], record["options"]) == ("test", {"sign": 1, "logit_scale": 2})
        assert record["accuracy"] == test_record["accuracy"]
        assert record["tuning"]["options"] == {"sign": [-1, 1, 0]}
        farthest, nearest, constant = (trial["accuracy"] for trial in record["tuning"]["trials"])
        assert (nearest, constant) == (validation_record["accuracy"], 20)
        assert farthest < constant


def test_the_text_output_lists_each_trial(trained):
    output = trained(*TUNE_ARGS, "--method", "ridge", "--option", "regularization=0.01,1e3", "--shots", 5).stdout
    assert "10 validation episodes" in output
    assert "1000" in output
    assert output.count("yes") == 1


@pytest.mark.slow
def test_retrain_searches_an_option_of_the_loss(trained, tmp_path):
    method = write_method(tmp_path, TRAINED_METHOD)
    trained("train", *SMOKE_TRAIN_ARGS, "--method", method)
    command = (*TUNE_ARGS, "--method", method, "--option", "target=1,-1", "--shots", 1)
    assert "pass --retrain" in trained(*command).stderr
    (record,) = trained.run_json(*command, "--retrain")
    assert record["tuning"]["selected"] == {"target": 1}
    assert record["gain"] == 0
    (latest,) = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", method, "--shots", 1)
    assert latest["checkpoint"] == record["checkpoint"]


@pytest.mark.slow
def test_retrain_runs_only_the_code_that_the_command_names(sharded, tmp_path):
    method, objective = write_method(tmp_path, TRAINED_METHOD), tmp_path / "loss.py"
    objective.write_text("from auxbench.model.training.objectives.cosine import OBJECTIVE\n")
    sharded("train", *SMOKE_TRAIN_ARGS, "--method", method, "--objective", objective)
    command = (*TUNE_ARGS, "--method", method, "--option", "target=1,-1", "--shots", 1, "--retrain")
    assert "never runs code" in sharded.run_failing(*command, status=2)
    (record,) = sharded.run_json(*command, "--objective", objective.move_into(sharded.workspace))
    assert record["tuning"]["selected"] == {"target": 1}
    assert len(list(sharded.runs.glob("embedding-*.json"))) == 1


def test_a_pipeline_without_validation_classes_is_refused_before_training(cli, mutable_sources, tmp_path):
    classes = mutable_sources / "classes.csv"
    classes.write_text(classes.read_text().replace(",val", ",train"))
    (pipeline := tmp_path / "pipeline.toml").write_text(
        f"dataset = 'toy'\nclasses = '{classes}'\nimages = '{mutable_sources}/images'\nbuild-levels.no-aux = true\n"
        "size = 32\nmethod = 'ridge'\npreset = 'smoke'\nqueries = 2\ntune.option = 'regularization=1,2'\n"
    )
    assert "at least 2 validation classes" in cli.run_failing("run", pipeline, status=2)
    assert not cli.runs.exists()


def test_a_method_without_the_option_is_only_scored(trained):
    keywords = {"shots": 1, "episodes": 4, "queries": 2, "validation_episodes": 4}
    ridge, baseline = api.tune(
        trained.workspace, method=["ridge", "support-only"], option="regularization=0.1,1", **keywords
    )
    assert len(ridge["tuning"]["trials"]) == 2
    assert "tuning" not in baseline


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--option", "regularization=1,2"), "requires --method"),
        (("--method", "ridge", "--option", "regularization=1,1.0"), "at least two values"),
        (("--method", "ridge", "--option", "regularization=1,high"), "NAME=NUMBER"),
        (("--method", "ridge", "--option", "regularisation=1,2"), "Did you mean 'regularization'"),
        (("--method", "logistic", "--option", "c=1,0"), "must be above 0"),
        (("--method", "ridge", "--option", "regularization=1,2", "--split", "val"), "Remove --split"),
        (("--method", "ridge", *(f"--option={name}={list(range(11))}" for name in "abc")), "1,331 combinations"),
    ],
)
def test_an_invalid_search_is_refused(trained_once, flags, expected):
    assert expected in trained_once.run_failing(*TUNE_ARGS, *flags, status=2)


def test_saved_predictions_are_never_overwritten_within_a_command(trained_once, tmp_path):
    path = tmp_path / "predictions.csv"
    flags = ("--method", "ridge", "--option", "regularization=1,2", "--save-predictions", path)
    assert "a single --method" in trained_once.run_failing(*TUNE_ARGS, *flags, status=2)
    overrides = ("--set", f"save-predictions={path}", "--set", "train.seed=[0,1]")
    assert "2 experiments would overwrite" in trained_once.run_failing("run", "demo", *overrides, status=2)
