"""Tests that each kind of evaluation gives current results, which `report` and `compare` show with their marks."""

import numpy as np
import pytest

from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS
from tests.test_report import ParsedPage
from tests.test_report_paper import read_cells, read_names, render_table
from tests.text_models import save_tiny_siglip

BASELINE_ARGS = (*SMOKE_EVAL_ARGS, "--shots", 1, "--method", "support-only")


@pytest.mark.slow
def test_a_benchmark_without_a_pool_shows_no_level(cli, sources):
    cli(
        "build-levels",
        "--dataset",
        "toy",
        "--classes",
        sources / "classes.csv",
        "--images",
        sources / "images",
        "--no-aux",
    )
    cli("shard", "--size", 32)
    accuracies = []
    for seed in (0, 1):
        cli("train", *SMOKE_TRAIN_ARGS, "--no-aux", "--seed", seed, "--learning-rate", 0.01)
        accuracies.append(cli.run_json("eval", *BASELINE_ARGS)[0]["accuracy"])
    [cell] = read_cells(cli)
    assert (cell["accuracy"], cell["sd"]) == pytest.approx((np.mean(accuracies), np.std(accuracies, ddof=1)), abs=1e-3)
    outputs = [
        cli("eval", *BASELINE_ARGS).stdout,
        render_table(cli, "markdown"),
        cli("report", "--format", "latex").stdout,
    ]
    for text in outputs:
        assert "Outside knowledge: none." in text and not any(word in text for word in ("level", "pool", "similarity"))
    cli("report")
    assert "Gallery" not in ParsedPage(cli.workspace / "report.html").text


@pytest.mark.slow
def test_variable_episodes_have_their_own_table(trained):
    trained("eval", *BASELINE_ARGS)
    output = trained("eval", "--episodes", 8, "--sampling", "meta-dataset", "--method", "support-only").stdout
    assert "8 Meta-Dataset episodes (on average 5 ways" in output
    text = render_table(trained, "markdown")
    assert text.count("###") == 2 and "toy variable-shot" in text and "not checked" not in text


@pytest.mark.slow
def test_zero_shots_and_episodic_training_share_a_marked_table(sharded, tmp_path):
    (model_directory := tmp_path / "siglip").mkdir()
    sharded("train", *SMOKE_TRAIN_ARGS, "--method", "zero-shot", "--backbone", save_tiny_siglip(model_directory))
    assert "over chance" in sharded("eval", *SMOKE_EVAL_ARGS, "--method", "zero-shot", "--shots", 0).stdout
    for shots in (1, 2):
        sharded("train", *SMOKE_TRAIN_ARGS, "--method", "protonet-episodic", "--shots", shots)
    sharded("eval", *SMOKE_EVAL_ARGS, "--method", "protonet-episodic", "--shots", 1, "--shots", 2)
    assert [
        (cell["table"], cell["method"], cell["shots"], cell["outside_knowledge"]) for cell in read_cells(sharded)
    ] == [
        (1, "protonet-episodic", 1, "none"),
        (1, "protonet-episodic", 2, "none"),
        (1, "zero-shot", 0, "text model + pretrained image model"),
    ]
    assert read_names(sharded) == ["ProtoNet (episodic)", "Zero-shot"]
    assert "| siglip " in render_table(sharded, "markdown", "--backbone", "siglip", "--backbone", "conv4")
    sharded("report", "--layout", "paper")


@pytest.mark.slow
def test_cross_domain_and_external_results_are_current(trained, sources, tmp_path):
    source_flags = ("--classes", sources / "classes.csv", "--images", sources / "images")
    trained("build-levels", "--dataset", "target", *source_flags, "--no-aux")
    trained("shard", "--size", 32)
    predictions_path = tmp_path / "theirs.csv"
    [record] = trained.run_json("eval", *BASELINE_ARGS, "--trained-on", "toy", "--save-predictions", predictions_path)
    trained("eval", *SMOKE_EVAL_ARGS, "--predictions", predictions_path)
    cells = [(cell["table"], cell["name"], cell["accuracy"], cell["is_best"]) for cell in read_cells(trained)]
    accuracy = pytest.approx(record["accuracy"])
    assert cells == [(1, "Nearest mean (cosine), trained on toy", accuracy, True), (1, "theirs", accuracy, True)]
    for layout in ("detailed", "paper"):
        trained("report", "--layout", layout)
        text = ParsedPage(trained.workspace / "report.html").text
        assert record["cross_domain"]["summary"] in text and "not checked against" not in text
