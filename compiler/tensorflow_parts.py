"""The parts of a model that TensorFlow runs. They can read and write files, so the user must allow each run."""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from typing import Any

import numpy as np

from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array

_sessions: ContextVar[Callable[[str], tuple["TensorFlowSubgraph", Any]] | None] = ContextVar("sessions", default=None)
"""The function that gives a session for a subgraph's text, or None where TensorFlow is not allowed."""


@contextmanager
def allowing_tensorflow(is_allowed: bool) -> Iterator[None]:
    """Allow or forbid TensorFlow in a block. Its sessions end with it, so no state reaches another run or thread."""
    with ExitStack() as ending:

        @cache
        def opened(text: str) -> tuple[TensorFlowSubgraph, Any]:
            subgraph = TensorFlowSubgraph.from_text(text)
            return subgraph, ending.enter_context(closing(subgraph.new_session()))

        ending.callback(_sessions.reset, _sessions.set(opened if is_allowed else None))
        yield


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        import tensorflow
    except ImportError:
        raise InputError(
            "--allow-tensorflow needs TensorFlow itself; in npulab's source folder, run: "
            'pip install ".[tensorflow]" tensorflow'
        ) from None
    return tensorflow


@dataclass(frozen=True)
class TensorFlowSubgraph:
    graph_def: bytes
    feeds: tuple[str, ...] = ()
    fetches: tuple[str, ...] = ()
    initializers: tuple[str, ...] = ()
    """The nodes that run once, before all else."""

    def as_text(self) -> str:
        return json.dumps([b64encode(self.graph_def).decode(), self.feeds, self.fetches, self.initializers])

    @classmethod
    def from_text(cls, text: str) -> "TensorFlowSubgraph":
        try:
            encoded, feeds, fetches, initializers = json.loads(text)
            return cls(b64decode(encoded), tuple(feeds), tuple(fetches), tuple(initializers))
        except (ValueError, TypeError):
            raise InputError("its TensorFlow graph is damaged") from None

    @cached_property
    def imported(self) -> Any:
        tf = tensorflow()
        with _as_input_errors(), tf.Graph().as_default() as graph:
            tf.graph_util.import_graph_def(tf.compat.v1.GraphDef.FromString(self.graph_def), name="")
        return graph

    def new_session(self) -> Any:
        session = tensorflow().compat.v1.Session(graph=self.imported)
        with _as_input_errors():
            session.run(list(self.initializers))
        return session

    def run(self, session: Any, inputs: Sequence[Array]) -> list[Array]:
        with _as_input_errors():
            results = session.run(list(self.fetches), dict(zip(self.feeds, map(as_bytes, inputs), strict=True)))
        return [_as_text(np.asarray(each, object if isinstance(each, bytes) else None)) for each in results]


@dataclass(frozen=True)
class Pipeline:
    """A graph's dataset and iterator ops as one function, whose results are inputs of the model."""

    name: str
    outputs: tuple[str, ...]
    subgraph: str

    def batches(self) -> Generator[dict[str, Array], None, None]:
        _require_allowed(f"the input pipeline {self.name!r}")
        subgraph = TensorFlowSubgraph.from_text(self.subgraph)
        with closing(subgraph.new_session()) as session:
            for number in count(1):
                try:
                    batch = subgraph.run(session, ())
                except InputError as error:
                    raise InputError(f"the input pipeline {self.name!r} gave no batch {number}: {error}") from None
                yield dict(zip(self.outputs, batch, strict=True))


def run_in_tensorflow(op_type: str, subgraph: str, inputs: Sequence[Array]) -> list[Array]:
    opened, session = _require_allowed(f"the op {op_type}")(subgraph)
    return opened.run(session, inputs)


def as_bytes(values: Array) -> Array:
    """Encode strings as TensorFlow takes them. Those that are not UTF-8 survive the round trip."""
    if values.dtype.kind not in "OU":
        return values
    encoded = [each.encode(errors="surrogateescape") if isinstance(each, str) else each for each in values.flat]
    return np.array(encoded, object).reshape(values.shape)


def _as_text(values: Array) -> Array:
    if values.dtype != object:
        return values
    return np.array([each.decode(errors="surrogateescape") for each in values.flat], object).reshape(values.shape)


def _require_allowed(what: str) -> Callable[[str], tuple[TensorFlowSubgraph, Any]]:
    if (opened := _sessions.get()) is None:
        raise InputError(
            f"only TensorFlow can run {what}; if you trust the model, allow that with --allow-tensorflow\n"
            "  --timing-only needs no TensorFlow, unless a shape or branch depends on it"
        )
    return opened


@contextmanager
def _as_input_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TensorFlow raises its own errors, protobuf's and Python's
        first = error.__context__ or error  # a session raises it again, with stack traces around the cause
        lines = str(getattr(first, "message", first)).splitlines() or [type(first).__name__]
        raise InputError(f"TensorFlow failed: {lines[0][:400]}") from None
