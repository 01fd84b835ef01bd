"""Optimizer settings and learning rate schedules."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, override

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from auxbench.model.training.fields import OMIT_DEFAULT, Fraction

WARMUP_FRACTION, MUON_WARMUP_FRACTION = 0.15, 0.03
MILESTONE_FACTOR = 0.1


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The length, the optimizer and the learning rates of a run.

    Attributes:
        steps: The number of optimizer steps.
        log_count: The number of evenly spaced points at which the loss is recorded and the model is validated.
        learning_rate: The peak learning rate of `optimizer`.
        milestones: The fractions of `steps` at which the learning rate is divided by 10. They replace `shape`.
        nesterov: Whether SGD uses Nesterov momentum.
        muon_learning_rate: If not 0, convolution filters train with Muon at this rate.
        head_learning_rate: If not 0, the network's children are a backbone and a head, which trains at this rate.
        optimizer: The optimizer of the parameters that Muon does not train.
        momentum: The momentum of SGD, or the first beta of Adam.
        weight_decay: The weight decay of `optimizer`.
        max_gradient_norm: If not 0, the gradient is clipped to this norm.
        shape: The decay after the warm-up. Default: linear with Muon, otherwise cosine.
        warmup_fraction: The fraction of `steps` in which the rate rises linearly. Default: 0 unless the decay is
            linear or cosine.
    """

    steps: PositiveInt
    log_count: PositiveInt
    learning_rate: PositiveFloat
    milestones: tuple[Fraction, ...] = ()
    nesterov: bool = False
    muon_learning_rate: NonNegativeFloat = 0.0
    head_learning_rate: NonNegativeFloat = field(default=0.0, metadata=OMIT_DEFAULT)
    optimizer: Literal["sgd", "adam", "adamw"] = field(default="sgd", metadata=OMIT_DEFAULT)
    momentum: Fraction = field(default=0.9, metadata=OMIT_DEFAULT)
    weight_decay: NonNegativeFloat = field(default=5e-4, metadata=OMIT_DEFAULT)
    max_gradient_norm: NonNegativeFloat = field(default=0.0, metadata=OMIT_DEFAULT)
    shape: Literal["constant", "linear", "cosine"] | None = field(default=None, metadata=OMIT_DEFAULT)
    warmup_fraction: Fraction | None = field(default=None, metadata=OMIT_DEFAULT)

    def get_lr_multiplier(self, step: int) -> float:
        """Returns the learning rate of `step`, counted from 0, as a fraction of the peak rate."""
        progress, warmup_fraction = (step + 0.5) / self.steps, self._get_warmup_fraction()
        if progress < warmup_fraction:
            return progress / warmup_fraction
        return self._get_decay_multiplier(step, progress)

    def is_log_step(self, completed_steps: int) -> bool:
        """Returns whether one of the `log_count` points follows `completed_steps` steps."""
        return completed_steps * self.log_count // self.steps > (completed_steps - 1) * self.log_count // self.steps

    def _get_warmup_fraction(self) -> float:
        if self.warmup_fraction is not None:
            return self.warmup_fraction
        if self.milestones or self.shape == "constant":
            return 0.0
        return MUON_WARMUP_FRACTION if self.muon_learning_rate else WARMUP_FRACTION

    def _get_decay_multiplier(self, step: int, progress: float) -> float:
        if self.milestones or self.shape == "constant":
            return MILESTONE_FACTOR ** sum(progress >= milestone for milestone in self.milestones)
        remaining = (1 - progress) / (1 - self._get_warmup_fraction())
        is_linear = self.shape == "linear" if self.shape else self.muon_learning_rate
        return remaining if is_linear else (1 - math.cos(math.pi * remaining)) / 2


@dataclass(frozen=True, kw_only=True)
class StepDecaySchedule(Schedule):
    """Multiplies the learning rates by `decay_factor` after each of `decay_count` equal parts of the run."""

    decay_factor: Annotated[float, Field(gt=0, le=1)]
    decay_count: PositiveInt
    head_learning_rate: NonNegativeFloat = 0.0  # always serialized, as in the checkpoints of 0.2.0

    @override
    def _get_warmup_fraction(self) -> float:
        return self.warmup_fraction or 0.0

    @override
    def _get_decay_multiplier(self, step: int, progress: float) -> float:
        return float(self.decay_factor ** (step * self.decay_count // self.steps))
