"""An allocation that no machine can satisfy gives an error that names the option to lower."""

import pytest

from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS

TRAIN_ARGS = ("train", *SMOKE_TRAIN_ARGS, "--steps", 1)
SOURCE = """
import torch
from auxbench.model.methods import Method
from auxbench.model.methods.meta_inc import MetaInc

def allocate_exabyte():
    return torch.empty(2**60, dtype=torch.uint8)

class Network(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 8, 8)

    def forward(self, images):
        return allocate_exabyte() if len(images) > 2 else super().forward(images)

class Untrained(Method):
    def forward(self, batch):
        return allocate_exabyte()

class Episodic(Untrained):
    needs_training = True

    def __init__(self, channels):
        super().__init__(channels)
        self.scale = torch.nn.Parameter(torch.ones(()))

class FineTuned(Episodic):
    method_stages = ("end-to-end",)

class FromScratch(FineTuned):
    backbone_stages = ()

class Incremental(MetaInc):
    def compute_loss(self, batch, logits, labels):
        return allocate_exabyte()
"""


@pytest.fixture
def source_path(tmp_path):
    (path := tmp_path / "oversized.py").write_text(SOURCE)
    return path


@pytest.mark.parametrize("method", ["support-only", "meta-inc"])
def test_backbone_training_names_the_batch_size(sharded, source_path, method):
    flags = ("--method", method, "--backbone", f"{source_path}:Network", "--batch-size", 8)
    assert sharded.run_failing(*TRAIN_ARGS, *flags) == "Out of memory. Lower --batch-size (now 8).\n"


@pytest.mark.parametrize(
    ("class_name", "flags", "option"),
    [
        ("Episodic", (), "--recipe episodic.batch_size (now 4)"),
        ("FineTuned", (), "--recipe fine_tuning.queries (now 2)"),
        ("FromScratch", ("--batch-size", 2), "--batch-size (now 2)"),
        ("Incremental", (), "--recipe meta_training.queries (now 5)"),
    ],
)
def test_episodic_training_names_its_own_options(sharded, source_path, class_name, flags, option):
    message = sharded.run_failing(*TRAIN_ARGS, "--method", f"{source_path}:{class_name}", "--backbone", "conv4", *flags)
    assert message.startswith(f"Out of memory. Lower {option} or ")


def test_feature_extraction_keeps_its_hint_inside_a_stage(sharded, source_path):
    flags = ("--method", "prior", "--backbone", f"{source_path}:Network", "--batch-size", 2)
    assert sharded.run_failing(*TRAIN_ARGS, *flags).startswith("Out of memory. Feature extraction")


def test_scoring_names_the_episode_size(trained, source_path):
    message = trained.run_failing("eval", *SMOKE_EVAL_ARGS, "--method", f"{source_path}:Untrained")
    assert message.startswith("Out of memory. Lower --ways")
