"""One chip's variables. They get their first values only when a full run, or the user, needs them."""

from collections.abc import Iterator, Mapping

import numpy as np

from npulab.compiler.graph import Weight
from npulab.compiler.graph.weights import Expression, Fill
from npulab.compiler.model import Model
from npulab.simulator.engine.chip import Chip
from npulab.simulator.errors import InputError
from npulab.simulator.program.layouts import pack, unpack
from npulab.simulator.program.tasks import Role
from npulab.simulator.program.tensors import Array, Layout, TensorType


class Variables(Mapping[str, Array]):
    """The variables by name. Looking one up gives a copy of its present values, in ND whatever its layout."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._initial: dict[str, Weight] = {}
        self._held: dict[str, TensorType] = {}
        """How each lies in memory now."""
        self._filled: set[str] = set()
        self._elsewhere: dict[str, int] = {}
        """The variables that a pipeline has trained on another rank, with that rank."""

    def require_compatible(self, model: Model) -> None:
        self._require_current(model)
        for name, weight in _declared(model).items():
            if (held := self._held.get(name, weight.type).plain) != (declared := weight.type.plain):
                raise InputError(
                    f"{model.name!r} declares variable {name!r} as {declared}, but the runtime holds a {held}"
                )
            if name in self._initial and not _is_same_part(self._initial[name], weight, self._chip.rank):
                raise InputError(
                    f"{model.name!r} needs another shard of variable {name!r} on rank {self._chip.rank} than the "
                    "runtime holds there; split it as before, or use a new Runtime"
                )

    def outdate(self, name: str, holder: int) -> None:
        """Note that only rank `holder`'s stage has a variable's present values. Any copy here is of no more use."""
        self._elsewhere[name] = holder
        self._initial.pop(name, None)
        self._filled.discard(name)

    def _require_current(self, model: Model) -> None:
        declared = _declared(model) if self._elsewhere else {}
        if name := next(filter(self._elsewhere.__contains__, declared), None):
            raise InputError(
                f"{model.name!r} needs variable {name!r} on rank {self._chip.rank}, but a pipeline has trained it on "
                f"the stage of rank {self._elsewhere[name]}; cut the model as before, or use a new Runtime"
            )

    def declare(self, model: Model) -> None:
        """Add a model's variables. Each starts from the values of the first model that has any for it."""
        for name, weight in _declared(model).items():
            self._held.setdefault(name, weight.type)
            if name not in self._initial or not self._initial[name].has_values:
                self._initial[name] = weight

    def arrange_for(self, model: Model) -> None:
        """Repack the variables that `model` keeps in another layout than the last model to use them did."""
        self._require_current(model)
        for region, operand, _ in model.preloads():
            if region.role is Role.VARIABLE and self._held[region.name] != operand.type:
                values = self[region.name] if region.name in self._filled else None
                self._chip.pools.resize(self._chip.variables[region.name], region.size)
                self._held[region.name] = operand.type
                if values is not None:
                    np.copyto(self.view(region.name), pack(values, operand.type))

    def view(self, name: str) -> Array:
        """A variable's bytes on the chip, which get their first values now if they have none."""
        held = self._held[name]
        view = self._chip.variables[name].view(0, held)
        if name not in self._filled:
            np.copyto(view, self._initial[name].in_layout(Layout(held.layout)).load(self._chip.rank))
            self._filled.add(name)
        return view

    def written(self) -> dict[str, Array]:
        """A copy of the variables that may no longer have their first values."""
        return {name: self[name] for name in self._filled}

    def restore(self, written: Mapping[str, Array]) -> None:
        self._filled = set(written)
        for name, values in written.items():
            np.copyto(self.view(name), pack(values, self._held[name]))

    def __getitem__(self, name: str) -> Array:
        return unpack(self.view(name), self._held[name]).copy()

    def __contains__(self, name: object) -> bool:
        return name in self._initial

    def __iter__(self) -> Iterator[str]:
        return iter(self._initial)

    def __len__(self) -> int:
        return len(self._initial)


def _declared(model: Model) -> dict[str, Weight]:
    return {region.name: weight for region, _, weight in model.preloads() if region.role is Role.VARIABLE}


def _is_same_part(held: Weight, declared: Weight, rank: int) -> bool:
    """Whether both are cut alike from their whole variables. A fill does not tell, and nor does one with no values."""
    if any(isinstance(each.source, Fill) or not each.has_values for each in (held, declared)):
        return True
    return list(_cuts(held, rank)) == list(_cuts(declared, rank))


def _cuts(weight: Weight, rank: int) -> Iterator[tuple[object, int]]:
    """Each op that takes a part of a weight, with the position that says which."""
    if weight.is_by_rank and isinstance(source := weight.source, Expression):
        for operand in (each for each in source.operands if each.is_by_rank):
            if operand.type.dtype.kind == "i" and not operand.type.rank:
                yield source.recipe(), operand.load(rank).item()
            else:
                yield from _cuts(operand, rank)
