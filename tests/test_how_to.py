"""Runs each recipe of docs/how-to.md on real images, with short training and untrained hub models."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from tests.helpers import CHECKOUT, SHARED, invoke_cli, needs_shared
from tests.text_models import save_tiny_siglip

INTRODUCTION, *RECIPES = (CHECKOUT / "docs/how-to.md").read_text().split("\n## ")
EXPECTED_TEXTS = ("My Conv-4", "objective margin.py", "Outside knowledge: unknown", "text model", "3 training seeds")
REPLACEMENTS = {
    "auxbench download cifar-fs\n": "",
    "range(10)": "range(1)",
    "torch.utils.data.DataLoader(images,": "torch.utils.data.DataLoader([images[i] for i in range(0, 3840, 8)],",
    '"resnet18.a1_in1k", pretrained=True': '"test_resnet"',
    "Resize(96)": "Resize(32)",
    "google/siglip2-base-patch16-224": "siglip/",
    "--preset quick": "--preset smoke --steps 10",
    'preset = "quick"': 'preset = "smoke"\nsteps = 10',
    "[tune]": "[tune]\nvalidation-episodes = 50",
}


def list_code_blocks(text):
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def run_code_blocks(text):
    """Saves the files and runs the commands of `text`. Returns the output of the last auxbench command."""
    for original, replacement in REPLACEMENTS.items():
        text = text.replace(original, replacement)
    for language, code in list_code_blocks(text):
        if language != "sh":
            Path(code.partition("\n")[0].removeprefix("# ")).write_text(code)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            if program == "python":
                runpy.run_path(*arguments, run_name="__main__")
            else:
                output = invoke_cli(*arguments).stdout
    return output


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    ("recipe", "expected_text"), list(zip(RECIPES, EXPECTED_TEXTS, strict=True)), ids=EXPECTED_TEXTS
)
def test_a_recipe_ends_in_a_table_row(recipe, expected_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/cifar-fs").symlink_to(SHARED / "sample/cifar100")
    save_tiny_siglip(Path("siglip"))
    table = run_code_blocks(INTRODUCTION + recipe)
    assert expected_text in table
    row = [line for line in table.splitlines() if line.startswith("|")][-1]
    accuracies = list(map(float, re.findall(r"(\d+\.\d+)\** ±", row)))
    assert len(accuracies) >= 2
    assert accuracies[-1] > 22  # chance is 20, and even a random network separates colours


def test_each_recipe_is_under_40_lines():
    for recipe in RECIPES:
        assert sum(code.count("\n") for _, code in list_code_blocks(INTRODUCTION + recipe)) < 40
