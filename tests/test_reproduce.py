"""`reproduce` in an empty workspace, and a checkpoint that is evaluated at another level."""

import pytest

from tests.helpers import SMOKE_TRAIN_ARGS
from tests.test_report_paper import read_names
from tests.test_sharing import EVAL
from tests.text_models import CHANNELS, save_tiny_sentence_model, save_tiny_siglip

TEXT_METHOD_SOURCE = f"""
import torch
from auxbench.model.methods import Method, cosines, pool_and_normalize

class Text(Method):
    inputs = ("text",)
    defaults = {{"weight": 1.0}}

    def forward(self, batch):
        logits = cosines(batch.queries, batch.support.mean(dim=2))
        return logits + 0.01 * self.options["weight"] * batch.text[:, None, :, 0]

class TrainedText(Text):
    needs_training = True

    def __init__(self, channels):
        super().__init__(channels)
        self.layer = torch.nn.Linear({CHANNELS}, channels)

    def forward(self, batch):
        return super().forward(batch) + pool_and_normalize(batch.queries) @ self.layer(batch.text).mT
"""


@pytest.fixture
def plain(cli, sources):
    """A benchmark without a pool, whose classes are split by a seed."""
    cli("build-levels", "--dataset", "toy", "--images", sources / "images", "--no-aux", "--seed", 3)
    cli("shard", "--size", 32, "--stretch")
    return cli


def check_reproduction(cli, sources, record, *flags):
    """Asserts that `record` is refused without `flags`, and is identical in an empty workspace with them."""
    colleague = type(cli)(cli.workspace.with_name(record["file"]))
    command = ("reproduce", cli.workspace / "results" / record["file"], "--images", sources / "images")
    assert "Name it again" in colleague.run_failing(*command, status=2)
    comparison = colleague.run_json(*command, *flags, "--device", "cpu")
    assert (comparison["verdict"], comparison["changed_fingerprints"], comparison["trained"]) == ("identical", {}, True)


@pytest.mark.slow
def test_objective_file_and_recipe_on_stretched_shards(plain, sources, tmp_path):
    (objective := tmp_path / "loss.py").write_text("from auxbench.model.training.objectives.cosine import OBJECTIVE\n")
    plain("train", *SMOKE_TRAIN_ARGS, "--objective", objective, "--recipe", "backbone.label_smoothing=0.2")
    [record] = plain.run_json("tune", *EVAL[1:], "--ways", 2, "--method", "ridge", "--option", "regularization=1,9")
    check_reproduction(plain, sources, record, "--objective", objective)


@pytest.mark.slow
def test_pretrained_backbone_with_its_text_tower(plain, sources, tmp_path):
    backbone = ("--backbone", save_tiny_siglip(tmp_path / "siglip"))
    plain("train", *SMOKE_TRAIN_ARGS, "--method", "zero-shot", *backbone)
    [record] = plain.run_json(*EVAL[:-1], 0, "--ways", 2, "--method", "zero-shot")
    check_reproduction(plain, sources, record, *backbone)
    plain("train", *SMOKE_TRAIN_ARGS, "--patch-tokens", *backbone)
    [record] = plain.run_json(*EVAL, "--ways", 2, "--method", "support-only")
    check_reproduction(plain, sources, record, *backbone)


@pytest.mark.slow
@pytest.mark.parametrize("class_name", ["Text", "TrainedText"])
def test_sentence_model(plain, sources, tmp_path, class_name):
    (path := tmp_path / "head.py").write_text(TEXT_METHOD_SOURCE)
    flags = ("--method", f"{path}:{class_name}", "--text-model", save_tiny_sentence_model(tmp_path / "sentence"))
    plain("train", *SMOKE_TRAIN_ARGS, *flags)
    search = ("--ways", 2, "--option", "weight=0,1", "--validation-episodes", 4)
    record, _ = plain.run_json("tune", *EVAL[1:], *search, *flags, "--method", "support-only")
    check_reproduction(plain, sources, record, *flags)


def test_checkpoint_of_a_higher_level_has_its_own_row(trained):
    trained(*EVAL, "--method", "support-only")
    trained("train", *SMOKE_TRAIN_ARGS, "--method", "support-only", "--level", 2, "--seed", 1)
    [record] = trained.run_json(*EVAL, "--method", "support-only", "--level", 2)
    trained(*EVAL, "--method", "support-only", "--level", 0, "--checkpoint", record["embedding"])
    assert [name.partition(", ")[2] for name in read_names(trained, "--level", 0)] == ["", "trained at level 2"]
