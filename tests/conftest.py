import os
import shutil
import socket

import loky
import pytest
from hypothesis import settings

from tests.helpers import SMOKE_TRAIN_ARGS, WorkspaceCli, make_sources
from tests.shared_workers import SharedExecutor, skip_fsync
from tests.small_models import use_packaged_models, use_small_models

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

LONGEST_MODULES = ("test_pipeline", "test_distributed", "test_every_method", "test_protocols", "test_faults")


def pytest_collection_modifyitems(items):
    """Runs `LONGEST_MODULES` first, so that the pytest-xdist processes finish at about the same time."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_MODULES)


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """Sets a temporary cache, and a mirror on a closed loopback port, so that no test can reach the network."""
    with socket.socket() as closed_port, pytest.MonkeyPatch.context() as patch:
        closed_port.bind(("127.0.0.1", 0))
        patch.setenv("AUXBENCH_MIRROR", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("AUXBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("AUXBENCH_WORKSPACE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def reduced_overhead():
    """Shares worker processes between commands, skips `fsync`, and trains small models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loky, "ProcessPoolExecutor", SharedExecutor)
        patch.setattr(os, "fsync", skip_fsync)
        use_small_models(patch)
        yield


@pytest.fixture(autouse=True)
def packaged_models(request, monkeypatch):
    if request.node.get_closest_marker("packaged_models"):
        use_packaged_models(monkeypatch)


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """`classes.csv`, `images/` and `pool/` of a small benchmark. Tests that change them use `mutable_sources`."""
    return make_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture
def mutable_sources(sources, tmp_path):
    return shutil.copytree(sources, tmp_path / "sources")


@pytest.fixture
def cli(tmp_path):
    return WorkspaceCli(tmp_path / "workspace")


@pytest.fixture(scope="session")
def sharded_once(sources, tmp_path_factory):
    cli = WorkspaceCli(tmp_path_factory.mktemp("sharded"))
    cli.build_levels(sources)
    cli.shard("--all")
    return cli


@pytest.fixture(scope="session")
def trained_once(sharded_once, tmp_path_factory):
    cli = sharded_once.copy_to(tmp_path_factory.mktemp("trained") / "workspace")
    cli("train", *SMOKE_TRAIN_ARGS)
    return cli


@pytest.fixture(scope="session")
def hub_model_directory(tmp_path_factory):
    """A small untrained model, in Hugging Face format. Any network can separate the synthetic classes by colour."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 48, "patch_size": 8}
    Dinov2Model(Dinov2Config(**sizes, initializer_range=0.5)).save_pretrained(
        directory := tmp_path_factory.mktemp("hub")
    )
    (directory / "preprocessor_config.json").write_text(
        '{"size": {"shortest_edge": 48}, "do_center_crop": true, "crop_size": {"height": 48, "width": 48}}'
    )
    return directory


@pytest.fixture
def sharded(sharded_once, tmp_path):
    return sharded_once.copy_to(tmp_path / "sharded")


@pytest.fixture
def trained(trained_once, tmp_path):
    return trained_once.copy_to(tmp_path / "trained")
