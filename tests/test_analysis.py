"""Tests of `compare` and `analyse`."""

import json
import statistics

import pytest
import torch
from PIL import Image

from auxbench.model.analysis.mask_statistics import compute_mutual_information
from tests.helpers import SMOKE_EVAL_ARGS


def test_compare_pairs_two_results_episode_by_episode(trained):
    _, basic, masking = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 1)
    paths = [trained.workspace / "results" / record["file"] for record in (basic, masking)]
    first, second = (json.loads(path.read_text())["episode_accuracies"] for path in paths)
    differences = [minuend - subtrahend for minuend, subtrahend in zip(first, second, strict=True)]
    comparison = trained.run_json("compare", paths[0], "masking-level0")
    expected = statistics.mean(differences), 1.96 * statistics.stdev(differences) / 20**0.5
    assert (comparison["difference"], comparison["difference_ci95"]) == pytest.approx(expected, abs=1e-3)
    assert comparison["wins"] == sum(difference > 0 for difference in differences)
    assert f"{basic['gain']:+.2f} ± {basic['gain_ci95']:.2f}" in trained("compare", "basic", "support-only").stdout


def test_compare_rejects_results_that_cannot_be_paired(trained, tmp_path):
    assert "auxbench eval" in trained.run_failing("compare", "a", "b", status=2)
    one_shot, five_shot = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "basic")
    assert "shots (1 and 5)" in trained.run_failing("compare", "1shot", "5shot")
    assert five_shot["file"] in trained.run_failing("compare", "basic", "1shot", status=2)
    (other_path := tmp_path / "other.json").write_text(json.dumps([one_shot]))
    assert "expected a JSON object with format_version and episode_accuracies" in trained.run_failing(
        "compare", other_path, "1shot"
    )
    result_text = (trained.workspace / "results" / one_shot["file"]).read_text()
    other_path.write_text(result_text.replace(one_shot["fingerprints"]["episodes"], "another"))
    assert "different images" in trained.run_failing("compare", other_path, "1shot")


def test_mutual_information_matches_hand_computed_values():
    first = torch.tensor([0.0, 0, 1, 1])
    second = torch.tensor([[5.0, 5, 2, 2], [0, 1, 0, 1], [0, 0, 0, 1], [3, 3, 3, 3]])
    # Row 2 of `second` has an entropy of 0.8113 bits, and a conditional entropy of 0.5 bits given `first`.
    assert compute_mutual_information(first, second).tolist() == pytest.approx([1, 0, 0.3113, 0], abs=1e-4)


def test_analyse_writes_both_figures_and_their_values(trained, sharded):
    assert "--method masking" in sharded.run_failing("analyse", *SMOKE_EVAL_ARGS)
    summary = trained.run_json("analyse", *SMOKE_EVAL_ARGS)
    paths = {path.name.rpartition("-")[2]: path for path in (trained.workspace / "figures").iterdir()}
    assert sorted(map(str, paths.values())) == sorted(summary["files"])
    for name in ("information", "masks"):
        assert paths[f"{name}.pdf"].read_bytes().startswith(b"%PDF")
        assert Image.open(paths[f"{name}.png"]).width > 1000
    bits = [row["bits"] for row in summary["mutual_information"]]
    assert len(set(bits)) == 6
    assert all(0 < value < 4 for value in bits)
