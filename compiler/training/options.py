"""The choices that a user makes for training."""

from dataclasses import dataclass
from enum import StrEnum

from npulab.simulator.tasks import Group


class Loss(StrEnum):
    MSE = "mse"
    CROSS_ENTROPY = "cross-entropy"


class Optimizer(StrEnum):
    SGD = "sgd"
    MOMENTUM = "momentum"
    ADAMW = "adamw"


DEFAULT_LEARNING_RATES = {Optimizer.SGD: 0.01, Optimizer.MOMENTUM: 0.01, Optimizer.ADAMW: 0.001}


@dataclass(frozen=True)
class TrainingOptions:
    loss: Loss
    optimizer: Optimizer
    lr: float
    bucket_bytes: int
    data_parallel: tuple[Group, ...]
    """Groups of ranks that hold the same parameters. A rank's position in its group picks its part of the batch."""
    losses: int
    """How many ranks take a loss. The objective is their mean."""
    frozen: tuple[str, ...] = ()
    """Patterns for the names of parameters that stay as they are."""
    replicas: tuple[tuple[str, tuple[Group, ...]], ...] = ()
    """Patterns for parameters that more ranks hold than `data_parallel` says, with the groups that hold them."""
