"""A module's tensors, and stand-ins that take their places while it is traced."""

import copy
import pickle
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, set_proxy_slot
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from npulab.simulator.errors import InputError


class Slot(NamedTuple):
    """A place in which a module holds a tensor: as a parameter, a buffer or a plain attribute."""

    name: str
    owner: Any
    attribute: str

    @property
    def tensor(self) -> Any:
        return getattr(self.owner, self.attribute, None)


def slots_of(module: Any) -> dict[str, list[Slot]]:
    """Return the places of each of the module's tensors, by its first name. A tied weight has several."""
    slots: defaultdict[int, list[Slot]] = defaultdict(list)
    for path, part in module.named_modules(remove_duplicate=False):
        for attribute, held in (*part._parameters.items(), *part._buffers.items(), *vars(part).items()):
            if isinstance(held, torch.Tensor):
                if torch.nn.parameter.is_lazy(held):
                    raise InputError(f"{path!r} is a lazy module with no weights yet; call the module once first")
                slots[id(held)].append(Slot(f"{path}.{attribute}".lstrip("."), part, attribute))
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return {names.get(key, places[0].name): places for key, places in slots.items()}


def require_own_memory(parameters: Mapping[str, Any]) -> None:
    """Refuse two parameters over the same bytes. In PyTorch, the update of each would change the other."""
    dense = {name: each for name, each in parameters.items() if not each.is_meta and each.numel()}
    for (first, before), (second, after) in pairwise(sorted(dense.items(), key=lambda item: item[1].data_ptr())):
        if after.data_ptr() < before.data_ptr() + before.nbytes:
            raise InputError(
                f"the parameters {first!r} and {second!r} share memory, but are two objects; to tie them, assign one "
                "to the other, and not its data"
            )


@contextmanager
def standing_in(module: Any, stand_ins: Mapping[int, Any]) -> Iterator[None]:
    """Swap a module's tensors for `stand_ins`, by their `id`. Whatever it then does to itself is undone afterwards."""
    saved = {part: dict(vars(part)) for part in module.modules()}
    try:
        for part, attributes in saved.items():
            vars(part).update({name: _swapped(held, stand_ins) for name, held in attributes.items()})
            _trace_cumulative_average(part)
        with _Redirecting(stand_ins), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for part, attributes in saved.items():
            vars(part).clear()
            vars(part).update(attributes)


def python_state(module: Any) -> dict[str, Any]:
    """Return what a trace takes for fixed, though a call may change it: numbers, words and random generators."""
    generators = {"Python's": random.getstate(), "NumPy's": np.random.get_state(legacy=False)}
    state = {f"{whose} random numbers": pickle.dumps(each) for whose, each in generators.items()}
    for path, part in module.named_modules():
        for name, held in vars(part).items():
            for place, leaf in tree_flatten_with_path(held)[0]:
                if (content := _content(leaf)) is not None:
                    state[f"the attribute {f'{path}.{name}{keystr(place)}'.lstrip('.')!r}"] = content
    return state


def held_tensors(module: Any) -> list[int]:
    """Return the `id` of every tensor that the module holds, in whatever container."""
    leaves = tree_leaves([vars(part) for part in module.modules()])
    return [id(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _content(held: Any) -> bytes | None:
    if isinstance(held, int | float | str | Enum):
        return repr(held).encode()
    is_generator = type(held) in (random.Random, np.random.Generator, np.random.RandomState)
    return pickle.dumps(held) if is_generator else None


def _swapped(held: Any, stand_ins: Mapping[int, Any]) -> Any:
    if isinstance(held, dict):
        swapped = copy.copy(held)
        swapped.update({key: stand_ins[id(each)] for key, each in held.items() if id(each) in stand_ins})
        return swapped
    return [stand_ins.get(id(each), each) for each in held] if type(held) is list else stand_ins.get(id(held), held)


def _trace_cumulative_average(norm: Any) -> None:
    """Make a batch norm with no momentum traceable. It would read its count of batches in Python."""
    if not isinstance(norm, torch.nn.modules.batchnorm._BatchNorm) or norm.momentum is not None:
        return
    norm.momentum, forward = 1.0, norm.forward

    def averaging(x: Any) -> Any:
        if not (norm.training and norm.track_running_stats):
            return forward(x)
        before = norm.running_mean.clone(), norm.running_var.clone()
        y = forward(x)
        for old, new in zip(before, (norm.running_mean, norm.running_var), strict=True):
            new.data.copy_(old + (new - old) / norm.num_batches_tracked)
        return y

    norm.forward = averaging


class _Redirecting(TorchFunctionMode):  # type: ignore[misc]
    """Finds the module's tensors where it reaches them another way, and keeps gradients from all that are not its."""

    def __init__(self, stand_ins: Mapping[int, Any]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, function: Any, _: Any, arguments: Sequence[Any] = (), named: Any = None) -> Any:
        arguments, named = tree_map_only(torch.Tensor, self._standing_for, (arguments, named or {}))
        if function is torch.nn.functional.embedding:
            named["sparse"] = False  # the same gradient, as the device holds it
        if function == torch.Tensor.data.__set__ and (tracing := get_proxy_mode()):  # it runs no op to be traced
            set_proxy_slot(arguments[0], tracing.tracer, get_proxy_slot(arguments[1].detach(), tracing.tracer))
        return function(*arguments, **named)

    def _standing_for(self, tensor: Any) -> Any:
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        is_outside = tensor.requires_grad and not isinstance(tensor, torch._subclasses.FakeTensor)
        return tensor.detach() if is_outside else tensor
