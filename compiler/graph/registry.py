"""The ops by name. Tasks and files hold only that name, so it must mean one class at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from npulab.simulator.errors import InputError

if TYPE_CHECKING:
    from npulab.compiler.graph.op import Op

OPS: dict[str, type["Op"]] = {}


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("npulab.")


def register(kind: type["Op"]) -> None:
    """Add an op. A user's may replace their own, as when a notebook cell runs again, but never one of ours."""
    earlier = OPS.get(kind.__name__, kind)
    if earlier.__module__ != kind.__module__ and (is_built_in(earlier) or is_built_in(kind)):
        raise InputError(f"npulab has an op called {kind.__name__} already; give the class another name")
    OPS[kind.__name__] = kind


@contextmanager
def all_or_none() -> Iterator[Mapping[str, type["Op"]]]:
    """Yield the ops as they are, and restore them if the block fails. Other threads never miss one meanwhile."""
    before = dict(OPS)
    try:
        yield before
    except BaseException:
        for name in OPS.keys() - before.keys():
            del OPS[name]
        OPS.update(before)
        raise


def require_current(kind: type["Op"]) -> None:
    """Refuse a class that has been defined again: its tasks would silently run its successor's kernel."""
    if OPS.get(kind.__name__, kind) is not kind:
        raise InputError(
            f"the op {kind.__name__} has been defined again, and this is its earlier class; "
            "build the graph again with the new one, or give the two different names"
        )


def op_class_for(name: str, version: int) -> type["Op"]:
    """The class that can run a compiled model's kernel."""
    if name not in OPS:
        raise InputError(
            f"there is no kernel for the op {name}, and a compiled model holds no code\n"
            "  for a custom op, load its file with --ops FILE.py, or import it in Python; --timing-only needs neither\n"
            "  for one of another npulab version, compile the model again"
        )
    if (kind := OPS[name]).version != version:
        raise InputError(
            f"{name} is at version {kind.version}, and the model holds version {version}; compile the model again"
        )
    return kind
