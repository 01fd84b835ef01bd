"""`eval --checkpoint`, `eval --trained-on`, `reproduce`, and the marks of outside knowledge."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from auxbench import api
from auxbench.config.evaluation import EvalConfig
from auxbench.model.evaluation.evaluator import Evaluator
from auxbench.model.evaluation.records import ResultRecord
from auxbench.model.runs.store import RunStore
from auxbench.shards.benchmark_data import BenchmarkData
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, make_class_files, write_files

EVAL = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1)
METHOD_SOURCE = """
from pathlib import Path
from auxbench.model.methods.protonet import ProtoNet as METHOD
Path(__file__).with_suffix(".ran").touch()
class METHOD(METHOD):
    defaults = {"unused": 1.0}
"""
BACKBONE_SOURCE = """
from torch import nn
from auxbench.model.nn.backbones import Backbone
class BACKBONE(Backbone):
    channels = 16
    def __init__(self, image_size, width):
        super().__init__(image_size, width)
        self.layer = nn.Conv2d(3, 16, 8, 8)
    def forward(self, images):
        return self.layer(images)
"""


def copy_weights(cli, directory):
    return shutil.copytree(cli.runs, directory, ignore=shutil.ignore_patterns("features", "trained.json"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def unpack_release(cli):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "version-1.zip", cli.workspace)


def test_colleague_checkpoint_scores_the_same_and_is_verified(trained, sharded, tmp_path):
    [expected] = trained.run_json(*EVAL, "--method", "masking")
    [path] = copy_weights(trained, tmp_path / "received").glob("masking-*.safetensors")
    [record] = sharded.run_json(*EVAL, "--checkpoint", path)
    for key in ("method", "accuracy", "gain", "fingerprints", "training"):
        assert record[key] == expected[key]
    assert (record["outside_knowledge"], record["external"]["is_verified"]) == (["auxiliary-images"], True)
    assert ResultRecord.from_json(record).is_leak_free
    assert not list(sharded.runs.glob("*.json"))

    [record] = sharded.run_json(*EVAL, "--checkpoint", path, "--level", 3, "--method", "support-only")
    assert record["outside_knowledge"] == ["unknown"]
    assert not ResultRecord.from_json(record).is_leak_free
    by_id = trained.run_json(*EVAL, "--checkpoint", expected["embedding"][-16:-10], "--method", "masking")
    assert by_id == [expected]


def test_invalid_checkpoints_are_refused(trained_once, sharded, tmp_path):
    directory = copy_weights(trained_once, tmp_path / "received")
    [method], [backbone] = directory.glob("masking-*.json"), directory.glob("embedding-*.json")
    assert "has weights of its own" in sharded.run_failing(*EVAL, "--checkpoint", backbone, "--method", "prior")
    assert "is neither a file nor the ID" in sharded.run_failing(*EVAL, "--checkpoint", "abcdef", status=2)
    assert "a path or an ID" in sharded.run_failing(*EVAL, "--checkpoint", "", status=2)  # an unset shell variable
    (pickled := tmp_path / "model.pt").touch()
    assert "is not a checkpoint of auxbench" in sharded.run_failing(*EVAL, "--checkpoint", pickled, status=2)
    (code := tmp_path / "head.py").write_text(METHOD_SOURCE)
    edit_json(method, method=str(code))
    assert "never runs code" in sharded.run_failing(*EVAL, "--checkpoint", method, status=2)
    edit_json(backbone, backbone=str(code))
    sharded(*EVAL, "--checkpoint", backbone, status=2)
    assert not code.with_suffix(".ran").exists()
    backbone.unlink()
    assert "is not in" in sharded.run_failing(*EVAL, "--checkpoint", method)
    weights = backbone.with_suffix(".safetensors")
    assert f"{backbone} does not exist" in sharded.run_failing(*EVAL, "--checkpoint", weights, status=2)


@pytest.mark.packaged_models
def test_checkpoints_and_results_of_the_first_release(cli, tmp_path):
    unpack_release(cli)
    results = {path: ResultRecord.from_json(json.loads(path.read_text())) for path in cli.workspace.glob("results/*")}
    marks = {record.method: record.outside_knowledge for record in results.values()}
    assert (marks["meta-inc"], marks["support-only"]) == ([], ["auxiliary-images"])
    path, record = next((path, record) for path, record in results.items() if record.method == "masking")
    comparison = api.reproduce(cli.workspace, result=path)
    assert list(comparison["changed_fingerprints"]) == ["code"]
    assert not comparison["trained"]

    directory = copy_weights(cli, tmp_path / "received")
    shutil.rmtree(cli.runs)
    [actual] = cli.run_json(*EVAL, "--checkpoint", directory / f"{record.checkpoint}.json")
    assert (actual["external"]["is_verified"], actual["accuracy"]) == (True, comparison["reproduced"]["accuracy"])


def test_custom_backbone_must_be_named_again(sharded, tmp_path):
    (path := tmp_path / "network.py").write_text(BACKBONE_SOURCE)
    sharded("train", *SMOKE_TRAIN_ARGS, "--no-aux", "--backbone", path)
    assert "--backbone" in sharded.run_failing(*EVAL, status=2)
    [record] = sharded.run_json(*EVAL, "--backbone", path)
    assert (record["training"]["backbone"], record["outside_knowledge"]) == ("network.py", [])
    result = sharded.workspace / "results" / record["file"]
    assert "Name it again with --backbone" in sharded.run_failing("reproduce", result, status=2)
    assert sharded.run_json("reproduce", result, "--backbone", path)["verdict"] == "identical"


def build_target(cli, directory, test_names):
    for name in test_names:
        write_files(directory / name, make_class_files(name))
    (classes := directory.with_suffix(".csv")).write_text("name,split\n" + "".join(f"{n},test\n" for n in test_names))
    cli("build-levels", "--dataset", directory.name, "--classes", classes, "--images", directory, "--no-aux")
    cli("shard", "--size", 24)


@pytest.mark.slow
def test_cross_domain_evaluation_checks_overlap_and_reproduces(trained, cli, sources, tmp_path):
    arguments = (*EVAL, "--ways", 2, "--trained-on", "toy")
    build_target(trained, tmp_path / "overlapping", ["banjo", "volcano"])
    [record] = trained.run_json(*arguments)
    assert record["cross_domain"]["status"] == "overlap"
    assert not ResultRecord.from_json(record).is_leak_free

    build_target(trained, tmp_path / "separate", ["geyser", "volcano"])
    [record] = trained.run_json(*arguments, "--method", "simpleshot")  # the target has no training class for its mean
    assert (record["dataset"], record["cross_domain"]["status"], record["input_size"]) == ("separate", "clear", 32)
    assert ResultRecord.from_json(record).is_leak_free
    assert record["embedding"] == next(trained.runs.glob("embedding-*.json")).stem
    assert "is the benchmark that is evaluated" in trained.run_failing(*arguments, "--dataset", "toy", status=2)

    flags = ("--images", tmp_path / "separate", "--source-images", sources / "images", "--source-aux", sources / "pool")
    comparison = cli.run_json("reproduce", trained.workspace / "results" / record["file"], *flags, "--device", "cpu")
    assert (comparison["verdict"], comparison["changed_fingerprints"]) == ("identical", {})


@pytest.mark.slow
def test_reproduce_builds_and_trains_in_an_empty_workspace(trained, cli, sources):
    [record] = trained.run_json(*EVAL, "--method", "masking", "--seed", 5, "--split", "val", "--ways", 3)
    path = trained.workspace / "results" / record["file"]
    assert str(sources) not in path.read_text()
    assert "pass --images and --aux (the pool was 'pool')" in cli.run_failing("reproduce", path, status=2)
    comparison = api.reproduce(
        cli.workspace, result=path, images=sources / "images", aux=sources / "pool", device="cpu"
    )
    assert (comparison["verdict"], comparison["changed_fingerprints"], comparison["trained"]) == ("identical", {}, True)
    assert Path(comparison["written"]).name == path.name


def test_reproduce_reports_differences_and_runs_only_named_code(trained, tmp_path):
    (code := tmp_path / "head.py").write_text(METHOD_SOURCE)
    [record] = trained.run_json(*EVAL, "--method", code, "--option", "unused=1e-7")
    path = trained.workspace / "results" / record["file"]
    (other_code := tmp_path / "other.py").write_text(METHOD_SOURCE)
    edit_json(path, method=str(other_code))
    assert "Name it again with --method" in trained.run_failing("reproduce", path, status=2)
    assert not other_code.with_suffix(".ran").exists()
    assert "Identical" in trained("reproduce", path, "--method", code, "--device", "cpu").stdout

    edit_json(path, episode_accuracies=[1.0] * 20, fingerprints=record["fingerprints"] | {"embedding": "0"})
    content = path.read_bytes()
    output = trained("reproduce", path, "--method", code, "--device", "cpu", status=1).stdout
    assert "the backbone's weights" in output
    assert "Not reproduced" in output
    assert path.read_bytes() == content
    edit_json(path, benchmark=record["benchmark"] | {"size": 64}, builds=[])
    assert "size is 32, not 64" in trained.run_failing("reproduce", path, "--method", code, status=2)


def test_reproduce_external_features_and_predictions(sharded, tmp_path):
    features, predictions = tmp_path / "features.npy", tmp_path / "predictions.csv"
    np.save(features, np.random.default_rng(0).normal(size=(len(sharded.read_table("index")), 4)))
    methods = ("--method", "protonet", "--method", "support-only")
    record, _ = sharded.run_json(*EVAL, "--features", features, *methods, "--save-predictions", predictions)
    path = sharded.workspace / "results" / record["file"]
    assert "Name it again with --features" in sharded.run_failing("reproduce", path, status=2)
    assert api.reproduce(sharded.workspace, result=path, features=features)["verdict"] == "identical"
    _, record = sharded.run_json("eval", "--predictions", predictions)
    comparison = api.reproduce(sharded.workspace, result=path.with_name(record["file"]), predictions=predictions)
    assert (comparison["verdict"], comparison["changed_fingerprints"]) == ("identical", {})


def test_evaluator_can_omit_files_and_record_a_search(trained):
    workspace = api.Workspace(trained.workspace)
    config = EvalConfig(method=("support-only",), shots=(1,), episodes=4, queries=2)
    evaluator = Evaluator(BenchmarkData.open(workspace, None), RunStore(workspace, "toy"), config)
    [plain] = evaluator.run(write_files=False)
    assert np.mean(plain.sample_accuracies) == pytest.approx(plain.accuracy)
    assert not workspace.results_directory.exists()
    [tuned] = evaluator.run(tuning={"searched": {"c": [1, 2]}})
    assert tuned.file != plain.file
    assert json.loads((workspace.results_directory / tuned.file).read_text())["tuning"] == {"searched": {"c": [1, 2]}}


def test_zero_shots_gain_is_over_chance(trained, tmp_path):
    assert "classifies from class names" in trained.run_failing("eval", "--shots", 0, "--method", "basic", status=2)
    (code := tmp_path / "names.py").write_text(
        "import torch\nfrom auxbench.model.methods import Method\n"
        "class METHOD(Method):\n    supports_zero_shots = True\n"
        "    def forward(self, batch):\n"
        "        return torch.zeros(*batch.queries.shape[:2], batch.support.shape[1])\n"
    )
    [record] = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 0, "--ways", 4, "--method", code)
    assert (record["accuracy"], record["gain"], record["baseline"]) == (25, 0, "chance")
    path = api.episodes(trained.workspace, shots=0, episodes=3, queries=2)
    assert trained.run_json("eval", "--replay", path, "--method", code)[0]["accuracy"] == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "flags"),
    [("meta-inc", "--setting incremental --queries 1"), ("protonet-episodic", "")],
)
def test_method_with_its_own_backbone_is_shared_with_it(sharded, sharded_once, tmp_path, method, flags):
    sharded("train", *SMOKE_TRAIN_ARGS, "--method", method)
    [expected] = sharded.run_json(*EVAL, *flags.split(), "--method", method)
    path = copy_weights(sharded, tmp_path / "received") / f"{expected['checkpoint']}.json"
    colleague = sharded_once.copy_to(tmp_path / "colleague")
    [record] = colleague.run_json(*EVAL, *flags.split(), "--checkpoint", path, "--save-predictions", tmp_path / "p.csv")
    assert (record["method"], record["accuracy"], record["outside_knowledge"]) == (method, expected["accuracy"], [])
    table = pd.read_csv(tmp_path / "p.csv")
    assert 100 * (table.prediction == table.label).mean() == pytest.approx(expected["accuracy"], abs=1e-3)
    assert (
        api.reproduce(sharded.workspace, result=sharded.workspace / "results" / expected["file"])["verdict"]
        == "identical"
    )


def test_pipeline_scores_a_feature_file_without_training(cli, sharded_once, sources, tmp_path):
    np.save(features := tmp_path / "mine.npy", np.eye(4)[np.arange(len(sharded_once.read_table("index"))) % 4])
    (pipeline := tmp_path / "pipeline.toml").write_text(
        f"dataset = 'toy'\nclasses = '{sources}/classes.csv'\nimages = '{sources}/images'\naux = '{sources}/pool'\n"
        "min-images = 2\nsimilarity = 'wordnet'\nsize = 32\nall = true\n"
        f"[eval]\nfeatures = '{features}'\nlabel = 'Ours'\nepisodes = 4\nqueries = 2\nshots = 1\n"
    )
    [record] = api.run(sharded_once.copy_to(cli.workspace).workspace, pipeline)
    assert record["external"]["label"] == "Ours"
    assert not cli.runs.exists()


@pytest.mark.slow
def test_reproduce_repeats_training_overrides(sharded, sharded_once, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text("[backbone]\nlabel_smoothing = 0.2\n")
    overrides = ("--learning-rate", 0.01, "--recipe", recipe, "--ways", 3, "--seed", 2)
    sharded("train", *SMOKE_TRAIN_ARGS, *overrides)
    recipe.unlink()
    colleague = sharded_once.copy_to(tmp_path / "colleague")
    for record in sharded.run_json(*EVAL, "--method", "support-only", "--method", "masking"):
        comparison = colleague.run_json("reproduce", sharded.workspace / "results" / record["file"], "--device", "cpu")
        assert (comparison["verdict"], comparison["changed_fingerprints"]) == ("identical", {})
