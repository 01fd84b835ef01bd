"""The CPU time of an episodic training step with Conv-4 on CIFAR-FS, against easyfsl's and learn2learn's.

The references train the same network, on episodes of the same shape, with Adam. They read the images that the shards
were built from, in `data/cifar-fs`, through torchvision and easyfsl's sampler. Both sides run on one thread.
learn2learn does not build on this Python, so `LEARN2LEARN_SOURCE` must name a checkout of it.
"""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook

from auxbench.benchmark.manifests import Benchmark
from auxbench.config.training import TrainConfig
from auxbench.model.methods.maml import Maml
from auxbench.model.training.trainer import train
from auxbench.workspace import Workspace
from benchmarks.harness import create_linked_workspace, format_row, measure_function

STEP_COUNT, SHOTS, QUERIES = 20, 1, 15
CASES = {"protonet-episodic": ("easyfsl", 20, 64), "maml": ("learn2learn", 5, 32)}  # reference, ways, channels


def run_comparisons(workspace, temporary_directory):
    for method_name, (reference_name, ways, _) in CASES.items():
        linked_workspace = create_linked_workspace(workspace, temporary_directory)
        actual = measure_function(time_auxbench, linked_workspace, method_name, thread_count=1)
        reference = measure_function(time_reference, workspace, method_name, thread_count=1)
        yield format_row(f"A {ways}-way step of `{method_name}`", actual, reference_name, reference, target=2)


@contextmanager
def record_step_times():
    """Yields a list that receives the CPU time of the process after each optimizer step."""
    timestamps = []
    with register_optimizer_step_post_hook(lambda *_: timestamps.append(time.process_time())):
        yield timestamps


def time_auxbench(workspace, method_name):
    """Returns the median CPU seconds per step of `train`."""
    _, ways, channels = CASES[method_name]
    recipe = f"end_to_end={{width={channels / 64},queries={QUERIES},validation_episodes=1,schedule.log_count=1}}"
    config = TrainConfig(
        dataset="cifar-fs", method=method_name, steps=STEP_COUNT, ways=ways, batch_size=1, recipe=recipe, device="cpu"
    )
    with record_step_times() as timestamps:
        train(Workspace(workspace), config)
    return float(np.median(np.diff(timestamps))), None


def time_reference(workspace, method_name):
    """Returns the median CPU seconds per step of the reference library's usual training loop."""
    _, ways, channels = CASES[method_name]
    layers = []
    for in_channels in (3, channels, channels, channels):
        layers += [nn.Conv2d(in_channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten())
    if method_name == "maml":
        compute_logits = create_learn2learn_maml(network.append(nn.Linear(4 * channels, ways)))
    else:
        compute_logits = create_easyfsl_protonet(network)
    optimizer, loader = torch.optim.Adam(network.parameters()), create_episode_loader(workspace, ways)
    with record_step_times() as timestamps:
        for support, support_labels, queries, query_labels, _ in loader:
            optimizer.zero_grad()
            functional.cross_entropy(compute_logits(support, support_labels, queries), query_labels).backward()
            optimizer.step()
    return float(np.median(np.diff(timestamps))), None


def create_easyfsl_protonet(network):
    from easyfsl.methods import PrototypicalNetworks

    classifier = PrototypicalNetworks(network)

    def compute_logits(support, support_labels, queries):
        classifier.process_support_set(support, support_labels)
        return classifier(queries)

    return compute_logits


def create_learn2learn_maml(network):
    # The `__init__` files of these packages import compiled extensions, which the MAML class does not need.
    for name in ("learn2learn", "learn2learn.algorithms"):
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(Path(os.environ["LEARN2LEARN_SOURCE"], *name.split(".")))]
    from learn2learn.algorithms.maml import MAML

    maml = MAML(network, lr=Maml.defaults["inner-rate"])

    def compute_logits(support, support_labels, queries):
        learner = maml.clone()
        for _ in range(int(Maml.defaults["inner-steps"])):
            learner.adapt(functional.cross_entropy(learner(support), support_labels))
        return learner(queries)

    return compute_logits


def create_episode_loader(workspace, ways):
    """Returns easyfsl's loader of `STEP_COUNT` episodes of the training classes."""
    from easyfsl.samplers import TaskSampler
    from torchvision import datasets, transforms

    class_names = Benchmark.open(Workspace(workspace), "cifar-fs").list_class_names("train")
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)])
    dataset = datasets.ImageFolder(workspace / "data/cifar-fs/train", transform)
    dataset.samples = [(path, label) for path, label in dataset.samples if dataset.classes[label] in class_names]
    dataset.get_labels = lambda: [label for _, label in dataset.samples]
    # Its constructor passes `data_source` to that of `Sampler`, which torch has removed.
    torch.utils.data.Sampler.__init__ = lambda *_, **__: None
    sampler = TaskSampler(dataset, ways, SHOTS, QUERIES, STEP_COUNT)
    return torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
