"""A preset, a training stage, a method input and an evaluation protocol are each one new file in the package."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.helpers import CHECKOUT, SMOKE_EVAL_ARGS, write_files

NEW_FILES = {
    "model/training/presets/tiny.toml": """
extends = "smoke"
backbone.schedule.steps = 2
episodic.schedule.steps = 2
""",
    "model/training/stages/zero_init.py": """
from auxbench.model.training.stages.episodic import EpisodicStage

class ZeroInitStage(EpisodicStage):
    def train_method(self, method, features, checkpoint):
        method.scale.data.zero_()
        return super().train_method(method, features, checkpoint) | {"zero_init": True}

STAGE = ZeroInitStage
""",
    "model/features/inputs/way_count.py": """
import numpy as np
from auxbench.model.features.inputs import InputProvider

class WayCountProvider(InputProvider):
    def list_indices(self):
        return np.arange(0)

    def load(self, features, batch, batch_range):
        return {"way_count": batch.classes.shape[1]}

INPUT = WayCountProvider
""",
    "episodes/protocols/one_unlabelled.py": """
from auxbench.episodes.protocols import Protocol

class OneUnlabelled(Protocol):
    method_setting = "semi"

    def get_parameters(self, config, shots):
        return super().get_parameters(config, shots) | {"unlabelled": 1}

PROTOCOL = OneUnlabelled
""",
    "model/methods/scaled.py": """
import torch
from auxbench.model.methods.support_only import SupportOnly

class Scaled(SupportOnly):
    needs_training = True
    inputs = ("way-count",)
    method_stages = ("zero-init",)

    def __init__(self, channels):
        super().__init__(channels)
        self.scale = torch.nn.Parameter(torch.tensor(5.0))

    def forward(self, batch):
        assert batch.unlabelled is None or batch.unlabelled.shape[1] == batch.extra_inputs["way_count"]
        return self.scale.exp() * super().forward(batch)

METHOD = Scaled
""",
}


@pytest.mark.slow
def test_new_files_extend_training_and_evaluation(sharded, tmp_path):
    package = shutil.copytree(CHECKOUT / "auxbench", tmp_path / "copy" / "auxbench")
    write_files(package, {name: text.encode() for name, text in NEW_FILES.items()})

    def run_copy(*arguments):
        command = [sys.executable, "-m", "auxbench", *sharded.build_arguments([*arguments, "--json"])]
        return json.loads(subprocess.run(command, cwd=package.parent, check=True, stdout=subprocess.PIPE).stdout)

    run_copy("train", "--preset", "tiny", "--method", "scaled", "--device", "cpu")
    [record] = run_copy("eval", *SMOKE_EVAL_ARGS, "--method", "scaled", "--setting", "one-unlabelled", "--shots", 1)
    metadata = json.loads((sharded.runs / f"{record['checkpoint']}.json").read_text())
    assert (metadata["zero_init"], metadata["recipe"]["schedule"]["steps"]) == (True, 2)
    assert (record["setting"], record["unlabelled"], record["training"]["preset"]) == ("one-unlabelled", 1, "tiny")
