"""One chip's variables. They get their first values only when a full run, or the user, needs them."""

from collections.abc import Iterator, Mapping

import numpy as np

from npulab.compiler.graph import Weight
from npulab.compiler.model import Model
from npulab.simulator.chip import Chip
from npulab.simulator.errors import InputError
from npulab.simulator.tasks import Role
from npulab.simulator.tensors import Array


class Variables(Mapping[str, Array]):
    """Looking one up gives a copy of its present values."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._initial: dict[str, Weight] = {}
        self._filled: set[str] = set()

    def require_compatible(self, model: Model) -> None:
        for name, weight in declared_variables(model).items():
            if (held := self._initial.get(name, weight)).type != weight.type:
                raise InputError(
                    f"{model.name!r} declares variable {name!r} as {weight.type}, but the runtime holds a {held.type}"
                )

    def declare(self, model: Model) -> None:
        """A variable's first values are those of the first model that has any for it."""
        for name, weight in declared_variables(model).items():
            if name not in self._initial or not self._initial[name].has_values():
                self._initial[name] = weight

    def view(self, name: str) -> Array:
        initial = self._initial[name]
        view = self._chip.variables[name].view(0, initial.type)
        if name not in self._filled:
            np.copyto(view, initial.load())
            self._filled.add(name)
        return view

    def __getitem__(self, name: str) -> Array:
        return self.view(name).copy()

    def __contains__(self, name: object) -> bool:
        return name in self._initial

    def __iter__(self) -> Iterator[str]:
        return iter(self._initial)

    def __len__(self) -> int:
        return len(self._initial)


def declared_variables(model: Model) -> dict[str, Weight]:
    regions = (model.program.regions[operand.region] for operand in model.program.preloaded)
    pairs = zip(regions, model.weights, strict=True)
    return {region.name: weight for region, weight in pairs if region.role is Role.VARIABLE}
