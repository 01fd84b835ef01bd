"""User-defined methods, loaded from a file or a module."""

import re

import pytest

from tests.helpers import CHECKOUT, SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS

EXAMPLE, *_ = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs" / "own-method.md").read_text(), re.DOTALL)


@pytest.fixture
def method_path(tmp_path):
    (path := tmp_path / "blend.py").write_text(EXAMPLE)
    return path


def test_documented_example_trains_and_scores_until_its_file_changes(trained, method_path, monkeypatch):
    assert f"--method {method_path} --preset smoke" in trained.run_failing(
        "eval", *SMOKE_EVAL_ARGS, "--method", method_path
    )
    trained("train", *SMOKE_TRAIN_ARGS, "--method", method_path)
    monkeypatch.chdir(method_path.parent)
    [record] = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "blend.py", "--shots", 5)
    assert (record["method"], record["trained_shots"]) == ("blend.py", 1)
    assert record["accuracy"] > 70
    method_path.write_text(EXAMPLE + "\n# changed\n")
    assert "stale" in trained.run_failing("eval", *SMOKE_EVAL_ARGS, "--method", method_path)


def test_method_can_come_from_a_package_and_need_no_training(trained, tmp_path, monkeypatch):
    (tmp_path / "my_lab").mkdir()
    (tmp_path / "my_lab" / "methods.py").write_text(EXAMPLE.replace("needs_training = True", ""))
    monkeypatch.syspath_prepend(tmp_path)
    records = trained.run_json(
        "eval", *SMOKE_EVAL_ARGS, "--shots", 1, "--method", "my_lab.methods", "--method", "my_lab.methods:Blend"
    )
    assert records[0]["accuracy"] == records[1]["accuracy"] > 50


def test_only_the_command_line_can_load_code(trained, method_path, tmp_path):
    trained("train", *SMOKE_TRAIN_ARGS, "--method", method_path)
    method_path.write_text("raise SystemExit('ran')")
    assert {record["method"] for record in trained.run_json("eval", *SMOKE_EVAL_ARGS)} == {
        "support-only",
        "basic",
        "masking",
    }
    (pipeline := tmp_path / "untrusted.toml").write_text(
        f"dataset = 'mini'\n[[variant]]\nmethod = ['basic', '{method_path}']"
    )
    assert "--set method=" in trained.run_failing("run", pipeline, status=2)


@pytest.mark.parametrize(
    ("old_code", "new_code", "expected_message", "status"),
    [
        ("METHOD = Blend", "", "has no METHOD", 2),
        ("METHOD = Blend", "METHOD = 3", "subclass", 2),
        ("import torch", "import torch, missing_library", "line 1: ModuleNotFoundError", 1),
        ("class Blend(Method):", "class Blend(Method)", "SyntaxError", 1),
        ("batch.support", "batch.suport", "AttributeError", 1),
        ("centroids)\n", "centroids).mT\n", "[episode, query, way]", 1),
        ("10 * cosines", "torch.nan * cosines", "NaN", 1),
    ],
)
def test_errors_in_the_method_file_are_reported(trained, method_path, old_code, new_code, expected_message, status):
    assert old_code in EXAMPLE
    method_path.write_text(EXAMPLE.replace(old_code, new_code).replace("needs_training = True", ""))
    assert expected_message in trained.run_failing("eval", *SMOKE_EVAL_ARGS, "--method", method_path, status=status)


def test_unknown_method_names_are_reported(trained):
    assert "does not exist" in trained.run_failing("eval", "--method", "missing.py", status=2)
    assert "no module missing.module" in trained.run_failing("eval", "--method", "missing.module", status=2)
    assert "Did you mean 'prior'" in trained.run_failing("eval", "--method", "Pryor", status=2)
