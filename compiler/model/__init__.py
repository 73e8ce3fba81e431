"""A compiled model: all that it takes to run, and nothing of the graph.

`record` and `host_plan` hold its data, `schema` says how that is stored, and `npum` and `weight_files` write the files.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self, TypeGuard

from typing_extensions import TypedDict

from npulab.compiler.frontend.signature import Parameter
from npulab.compiler.graph import Weight
from npulab.compiler.model.npum import read_model, write_model
from npulab.compiler.model.record import ModelRecord
from npulab.compiler.ops.fallback import Fallback
from npulab.compiler.ops.framework import TensorFlowOp
from npulab.simulator.program.tasks import (
    CollectiveTask,
    Kernel,
    Operand,
    Pool,
    Region,
    Role,
    Task,
    home_rank,
    members_of,
)
from npulab.simulator.program.tensors import TensorType


class Counts(TypedDict):
    nodes: int
    tasks: int
    streams: int
    events: int
    notifies: int


class MemoryUse(TypedDict):
    activations: int
    activations_bound: int
    weights: int
    variables: int
    io: int
    p2p: int
    host: int
    svm: int


def memory_use(regions: Iterable[Region], activations_bound: int) -> MemoryUse:
    by_pool: Counter[Pool] = Counter()
    in_hbm: Counter[Role] = Counter()
    for region in regions:
        by_pool[region.pool] += region.size
        if region.pool is Pool.HBM:
            in_hbm[region.role] += region.size
    return {
        "activations": in_hbm[Role.ACTIVATIONS],
        "activations_bound": activations_bound,
        "weights": in_hbm[Role.WEIGHTS],
        "variables": in_hbm[Role.VARIABLE],
        "io": in_hbm[Role.INPUTS] + in_hbm[Role.OUTPUTS] + in_hbm[Role.BORROWED],
        "p2p": by_pool[Pool.P2P],
        "host": by_pool[Pool.HOST],
        "svm": by_pool[Pool.SVM],
    }


@dataclass(frozen=True, eq=False, repr=False)
class Model(ModelRecord):
    gears: tuple["Model", ...] = ()
    submodels: tuple["Model", ...] = ()

    @classmethod
    def load(cls, path: Path, *, verify_weights: bool = True) -> Self:
        return read_model(cls, path, verify_weights=verify_weights)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a self-contained `.npum` file, whole or not at all."""
        write_model(self, path)

    @property
    def variants(self) -> dict[str, "Model"]:
        """The static models that have its tasks, by title."""
        if not (self.gears or self.host):
            return {"": self}
        return {f"gear {at}": gear for at, gear in enumerate(self.gears)} | {part.name: part for part in self.submodels}

    def tasks(self) -> Iterator[Task]:
        for program in (variant.program for variant in self.variants.values()):
            for stream in (program.feed, *program.streams, program.collect):
                yield from stream

    def preloads(self) -> Iterator[tuple[Region, Operand, Weight]]:
        for operand, weight in zip(self.program.preloaded, self.weights, strict=True):
            yield self.program.regions[operand.region], operand, weight

    @property
    def parameters(self) -> Sequence[Parameter]:
        """Its inputs. With gears and nothing else, those of the largest."""
        if self.host:
            return self.host.parameters
        return [Parameter(port.name, port.operand.type.dtype, port.operand.type.shape) for port in self.inputs]

    @property
    def input_types(self) -> dict[str, TensorType]:
        """Of a static model, with the inputs that it finds in the caller's buffers."""
        borrowed = {region.name: held.type for region, held, _ in self.preloads() if region.role is Role.BORROWED}
        return {port.name: port.operand.type for port in self.inputs} | borrowed

    @property
    def ranks(self) -> int:
        """How many ranks its collectives speak of."""
        return 1 + max((rank for members in members_of(self.tasks()) for rank in members), default=0)

    @property
    def home_rank(self) -> int:
        return home_rank(self.tasks())

    @property
    def counts(self) -> Counts:
        """For one step on one rank. A collective is three tasks: it posts a notify, waits for its peers', and runs."""
        tasks = max(
            sum(3 if isinstance(task, CollectiveTask) else 1 for task in model.tasks())
            for model in self.gears or [self]
        )
        held = self.program.resources
        return Counts(
            nodes=self.nodes, tasks=tasks, streams=held["streams"], events=held["events"], notifies=held["notifies"]
        )

    @property
    def memory(self) -> MemoryUse:
        return memory_use(self.program.regions, self.activations_bound)

    @property
    def fallback(self) -> dict[str, int]:
        """How many kernels of each op type `onnx.reference` or TensorFlow runs."""
        if self.gears:
            return by_size(self.gears)[0].fallback
        counts = Counter(task.op for task in self.tasks() if falls_back(task))
        return dict(sorted((counts + Counter(self.host.fallback if self.host else {})).items()))

    def __repr__(self) -> str:
        return f"<Model {self.name!r} for {self.device.name}: {self.counts}>"


def by_size(gears: Sequence[Model]) -> list[Model]:
    """The one with the largest inputs first."""
    return sorted(gears, key=lambda gear: -sum(type.size for type in gear.input_types.values()))


def falls_back(task: Task) -> TypeGuard[Kernel]:
    return isinstance(task, Kernel) and task.routine.op in (Fallback.__name__, TensorFlowOp.__name__)
