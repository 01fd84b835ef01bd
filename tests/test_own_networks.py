"""Training a user's network, a timm architecture, and the backbone objectives."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from auxbench.errors import AuxbenchError, UsageError
from auxbench.model.nn.device import Device
from auxbench.model.nn.networks import create_backbone, hash_loaded_weights
from auxbench.model.runs.checkpoints import serialize_weights
from auxbench.model.training.classification import create_objective
from auxbench.model.training.objectives import ImageBatch
from auxbench.runtime.registry import OBJECTIVES
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS
from tests.test_distributed import run_forked_ranks

TRAIN_ARGS = ("train", *SMOKE_TRAIN_ARGS, "--method", "support-only", "--steps", 2)
EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1, "--method", "support-only")
INSTANCE = "BACKBONE = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU())"
FLATTENING_CLASS = """
class Net(nn.Module):
    def __init__(self, image_size, width=4):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, width, 8, 8), nn.Linear(width * (image_size // 8) ** 2, 6)
        self.unused, self.tied = nn.Linear(1, 1), self.linear

    def forward(self, images):
        return self.linear(self.convolution(images).view(len(images), -1))

BACKBONE = Net
"""
OBJECTIVE = """
from auxbench.model.training.objectives.cross_entropy import CrossEntropy

class Penalized(CrossEntropy):
    def forward(self, batch):
        return super().forward(batch) + 100

OBJECTIVE = Penalized
"""


@pytest.fixture
def write_code(tmp_path):
    def write_source(source, name="net.py"):
        (path := tmp_path / name).write_text(f"import torch\nfrom torch import nn\n{source}\n")
        return str(path)

    return write_source


@pytest.mark.parametrize(
    ("source", "shape"),
    [(INSTANCE, (4, 4, 4)), (FLATTENING_CLASS, (6, 1, 1)), ("BACKBONE = lambda: nn.LazyConv2d(5, 32)", (5, 1, 1))],
)
def test_any_module_becomes_a_seeded_backbone(write_code, source, shape):
    path, device, weights = write_code(source), Device("cpu"), []
    for seed in (0, 0, 1):
        with device.seed_generators(seed):
            weights.append(serialize_weights(backbone := create_backbone(path, 32, 1.0)))
    assert weights[0] == weights[1] != weights[2]
    device.move_module(backbone)
    assert backbone(torch.rand(3, 32, 32, 3).permute(0, 3, 1, 2)).shape == (3, *shape)
    assert backbone.channels == shape[0]
    assert hash_loaded_weights(lambda: create_backbone(path, 32, 1.0)) is None


def test_network_with_fixed_initial_weights_is_marked_as_pretrained(sharded, write_code):
    path = write_code(f"torch.manual_seed(0)\n{INSTANCE}")
    assert "marked as pretrained" in sharded(*TRAIN_ARGS, "--backbone", path).stderr
    [record] = sharded.run_json(*EVAL_ARGS, "--backbone", path)
    assert record["pretrained"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has no BACKBONE"),
        ("BACKBONE = 3", "must export a torch.nn.Module"),
        ("BACKBONE = nn.Flatten()", "has no parameter to train"),
        ("BACKBONE = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(2))", "it returned [2, 4, 16]"),
    ],
)
def test_invalid_network_is_refused(sharded, write_code, source, message):
    assert message in sharded.run_failing(*TRAIN_ARGS, "--backbone", write_code(source), status=2)


@pytest.mark.slow
def test_eval_runs_only_the_named_backbone_file_and_needs_no_objective_file(sharded, write_code, tmp_path):
    marker = tmp_path / "imported"
    network = write_code(f"open({str(marker)!r}, 'w').close()\n{INSTANCE}")
    objective = write_code(OBJECTIVE, "loss.py")
    arguments = (*TRAIN_ARGS, "--backbone", network, "--objective", objective)
    [checkpoint] = sharded.run_json(*arguments)
    assert json.loads(Path(checkpoint).with_suffix(".json").read_text())["curve"][0]["loss"] > 100
    write_code(OBJECTIVE.replace("100", "1"), "loss.py")
    assert sharded.run_json(*arguments) != [checkpoint]
    Path(objective).unlink()
    marker.unlink()
    assert "--backbone net.py" in sharded.run_failing(*EVAL_ARGS, status=2)
    sharded("status")
    assert not marker.exists()
    [record] = sharded.run_json(*EVAL_ARGS, "--backbone", network)
    assert (record["training"]["backbone"], record["training"]["objective"]) == ("net.py", "loss.py")
    assert not record["pretrained"]
    write_code(INSTANCE.replace("ReLU", "Tanh"))
    assert "differs" in sharded.run_failing(*EVAL_ARGS, "--backbone", network, status=2)


@pytest.mark.slow
def test_two_ranks_train_a_network_and_an_objective_from_files(sharded, write_code):
    network, objective = write_code(FLATTENING_CLASS), write_code(OBJECTIVE, "loss.py")
    run_forked_ranks(sharded, *TRAIN_ARGS, "--backbone", network, "--objective", objective, "--method", "ms-kmeans")
    assert (sharded.workspace / "indices-1").read_text()
    [record] = sharded.run_json(*EVAL_ARGS, "--backbone", network)
    assert record["accuracy"] > 50


@pytest.mark.slow
def test_timm_architectures_work_at_both_image_sizes_and_train(sharded):
    for name, size, shape in [
        ("test_resnet", 84, (96, 3, 3)),
        ("test_vit", 32, (64, 1, 1)),
    ]:
        assert create_backbone(f"timm:{name}", size, 1.0)(torch.rand(2, 3, size, size)).shape == (2, *shape)
    with pytest.raises(AuxbenchError, match="cannot take images of 84 pixels"):
        create_backbone("timm:test_vit", 84, 1.0)
    for name in ("resnet1", "hf-hub:timm/resnet18.a1_in1k"):
        with pytest.raises(UsageError, match="Unknown timm architecture"):
            create_backbone(f"timm:{name}", 32, 1.0)
    sharded(*TRAIN_ARGS, "--backbone", "timm:test_resnet")
    [record] = sharded.run_json(*EVAL_ARGS)
    assert (record["training"]["backbone"], record["pretrained"]) == ("timm:test_resnet", False)


def make_batch(images, labels):
    return ImageBatch(images, torch.tensor(labels), nn.Identity(), lambda: images, 0.0)


@pytest.mark.parametrize("name", OBJECTIVES.list_names())
def test_objective_learns_separable_classes(name):
    torch.manual_seed(0)
    labels = [0, 0, 1, 2]
    batch = make_batch(torch.eye(8)[labels][:, :, None, None].expand(-1, -1, 2, 2), labels)
    objective = create_objective(name, 8, 3)
    optimizer, losses = torch.optim.Adam(objective.parameters(), 0.05), []
    for _ in range(40):
        optimizer.zero_grad()
        (loss := objective(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-5:]) / 5 < losses[0] - 0.2


def test_supervised_contrastive_loss_matches_a_hand_computed_case():
    objective = create_objective("supervised-contrastive", 2, 2)
    objective.projection, objective.temperature = nn.Identity(), 1.0
    # Each of the four views has one positive at cosine 1, and two negatives at cosine 0.
    loss = objective(make_batch(torch.eye(2)[:, :, None, None], [0, 1]))
    assert loss.item() == pytest.approx(math.log(math.e + 2) - 1)


def test_rotation_labels_count_quarter_turns():
    objective, image = create_objective("rotation", 4, 1), torch.tensor([[1.0, 0], [0, 0]]).expand(1, 3, 2, 2)
    weight = 50 * torch.eye(4)[[0, 2, 3, 1]]  # the bright corner moves anticlockwise
    objective.rotation_head.load_state_dict({"weight": weight, "bias": torch.zeros(4)})
    batch = ImageBatch(image, torch.tensor([0]), lambda images: images[:, 0].reshape(-1, 4, 1, 1), lambda: image, 0.0)
    assert objective(batch).item() == pytest.approx(0, abs=1e-6)
