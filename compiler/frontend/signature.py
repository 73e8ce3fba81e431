"""A source model's inputs, whose dimensions may be open, and how the user's shapes close them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from npulab.simulator.errors import InputError, some
from npulab.simulator.tensors import Shape, TensorType, dtype_name

Dim: TypeAlias = int | str
"""A size, or the name of an open one. Inputs share a size that they name alike, unless that name is `UNNAMED`."""
UNNAMED = "?"


@dataclass(frozen=True)
class DeclaredInput:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[Dim, ...] | None
    """None if even the rank is open."""

    @property
    def is_fixed(self) -> bool:
        return self.dims is not None and all(isinstance(dim, int) for dim in self.dims)

    def accepts(self, shape: Shape) -> bool:
        if self.dims is None:
            return True
        sizes = zip(self.dims, shape, strict=False)
        return len(shape) == len(self.dims) and all(isinstance(dim, str) or dim == size for dim, size in sizes)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{'...' if self.dims is None else ','.join(map(str, self.dims))}]"


def bind_inputs(
    inputs: Sequence[DeclaredInput], shapes: Mapping[str, Shape], needed: Collection[str]
) -> dict[str, TensorType]:
    """The inputs' types. One that stays open is an error if it is `needed`, and is dropped if not."""
    require_known_names(shapes, [declared.name for declared in inputs])
    named_sizes: dict[Dim, int] = {}
    for declared in inputs:
        if (shape := shapes.get(declared.name)) is not None:
            if not declared.accepts(shape):
                raise InputError(f"input {declared.name!r} is {declared}, which the shape {list(shape)} does not fit")
            named_sizes |= {dim: size for dim, size in zip(declared.dims or (), shape, strict=False) if dim != UNNAMED}
    types, still_open = {}, []
    for declared in inputs:
        dims = shapes.get(declared.name, declared.dims)
        sizes = [dim if isinstance(dim, int) else named_sizes.get(dim) for dim in dims or ()]
        if dims is not None and None not in sizes:
            types[declared.name] = TensorType(declared.dtype, tuple(size or 0 for size in sizes))
        elif declared.name in needed:
            still_open.append(declared)
    if still_open:
        raise InputError(_describe_open(still_open))
    return types


def require_known_names(given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"the model has no input {some(map(repr, unknown))}; its inputs are {some(map(repr, known)) or 'none'}"
        )


def _describe_open(inputs: Sequence[DeclaredInput]) -> str:
    listed = some((f"{declared.name!r} is {declared}" for declared in inputs), "\n  ")
    example = ";".join(
        f"{declared.name}:{','.join(str(dim) if isinstance(dim, int) else '1' for dim in declared.dims or [1])}"
        for declared in inputs
    )
    return f'the model has open dimensions:\n  {listed}\n  fix them with --inputs, or with --input-shape "{example}"'


def parse_shapes(text: str) -> dict[str, Shape]:
    """Read `name:1,128;other:1x3x8x8`. A name may hold colons, and one with no sizes is a scalar."""
    shapes = {}
    for entry in filter(None, map(str.strip, text.split(";"))):
        name, _, sizes = (part.strip() for part in entry.rpartition(":"))
        words = re.split(r"\s*[,xX×]\s*|\s+", sizes.strip("[]() ")) if sizes.strip("[]() ") else []
        if not name or not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
            raise InputError(f'cannot read the shape {entry!r}; give whole, fixed sizes, as in "ids:1,128;mask:1,128"')
        if name in shapes:
            raise InputError(f"the shape of {name!r} is given twice")
        shapes[name] = tuple(map(int, words))
    return shapes
