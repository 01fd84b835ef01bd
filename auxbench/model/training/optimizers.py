"""Builds the optimizers and the learning rate schedulers of a run."""

from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from auxbench.model.training.muon import Muon
from auxbench.model.training.schedules import Schedule

ADAM_BETA2 = 0.999


def build_optimizers(network: nn.Module, schedule: Schedule) -> list[Optimizer]:
    """Returns one optimizer for each group of parameters of `network` that has its own learning rate in `schedule`."""

    def build_optimizer(parameters: list[nn.Parameter], learning_rate: float) -> list[Optimizer]:
        momentum, weight_decay = schedule.momentum, schedule.weight_decay
        if not parameters:
            return []
        if schedule.optimizer == "sgd":
            nesterov = schedule.nesterov and momentum > 0
            return [SGD(parameters, learning_rate, momentum, 0, weight_decay, nesterov, foreach=True)]
        adam_class = Adam if schedule.optimizer == "adam" else AdamW
        return [adam_class(parameters, learning_rate, (momentum, ADAM_BETA2), weight_decay=weight_decay, foreach=True)]

    head_optimizers = []
    if schedule.head_learning_rate:
        network, head = network.children()
        head_optimizers = build_optimizer(list(head.parameters()), schedule.head_learning_rate)
    parameters, muon_optimizers = list(network.parameters()), []
    if schedule.muon_learning_rate and (filters := [parameter for parameter in parameters if parameter.ndim == 4]):
        parameters = [parameter for parameter in parameters if parameter.ndim != 4]
        muon_optimizers = [Muon(filters, schedule.muon_learning_rate)]
    return [*muon_optimizers, *build_optimizer(parameters, schedule.learning_rate), *head_optimizers]


def build_scheduler(optimizer: Optimizer, schedule: Schedule, first_step: int) -> LambdaLR:
    """Returns a scheduler that follows `schedule` from `first_step` on, whatever state `optimizer` has loaded."""
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] = optimizer.defaults["lr"]
    return LambdaLR(optimizer, lambda step: schedule.get_lr_multiplier(first_step + step))
