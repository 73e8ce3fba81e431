"""Dynamic execution: the host infers shapes, allocates and launches, and all of that takes simulated time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.onnx.importer import Importer
from npulab.compiler.graph import Weight
from npulab.compiler.model import DynamicModel
from npulab.runtime.dynamic.interpreter import Interpreter, held_of
from npulab.runtime.dynamic.launcher import Launcher
from npulab.runtime.dynamic.marks import Marks
from npulab.runtime.dynamic.memory import DynamicMemory
from npulab.runtime.dynamic.queues import HOST, MAIN, Queues
from npulab.runtime.dynamic.segments import StaticSegment
from npulab.runtime.dynamic.tensors import DynamicTensor, Held, computed
from npulab.runtime.feeds import Feed
from npulab.simulator.engine.executor import Executor
from npulab.simulator.engine.overflow import Overflow
from npulab.simulator.trace import Trace


class DynamicRun:
    def __init__(self, model: DynamicModel, executor: Executor) -> None:
        plan = model.plan
        self._plan, self._executor, self._queues = plan, executor, Queues(executor)
        cpu_stream = len(model.program.streams) - 1 if model.options.has_cpu_stream else MAIN
        self._memory = DynamicMemory(executor, self._queues, plan, cpu_stream)
        self._marks = Marks(model, self._queues, cpu_stream)
        self._launcher = Launcher(model, self._queues, self._memory, self._marks, cpu_stream)
        importer = Importer(OnnxSource(onnx.ModelProto()), plan.opsets, for_host=True)
        importer.refuse_unknown_ops(step.node for step in plan.nodes)
        conditions = executor.simulation.conditions
        self._segment = StaticSegment(self._launcher, importer, conditions)
        self._interpreter = Interpreter(self._launcher, self._segment, plan.opsets, conditions)
        self.output_types: dict[str, str] = {}

    def step(self, step: int, feed: Feed) -> Mapping[str, Any]:
        """The outputs. A timing-only run has none."""
        self._queues.begin_step(step)
        self._launcher.fallback.clear()
        body = self._plan.body
        arguments = [self._input(name, feed) for name in body.inputs]
        with self._marks.step():
            outputs = dict(zip(body.outputs, self._interpreter.run(body, arguments, {}), strict=True))
            self._segment.flush()
        self.output_types = {name: _described(held) for name, held in outputs.items()}
        taken = {name: self._output(name, held) for name, held in outputs.items()}
        return taken if self._executor.is_full else {}

    @property
    def activations_bound(self) -> int:
        return self._memory.peak + self._launcher.model.activations_bound

    @property
    def fallback(self) -> Counter[str]:
        return self._launcher.fallback

    @property
    def overflows(self) -> list[Overflow]:
        """Of the constants that the run has narrowed."""
        return list(self._memory.overflows.values())

    def trace(self) -> Trace:
        loaded, simulation = self._executor.loaded, self._executor.simulation
        simulation.run()
        program = replace(loaded.program, preloaded=tuple(self._memory.preloaded))
        return simulation.recorder.trace([replace(loaded, program=program)])

    def _input(self, name: str, feed: Feed) -> Held:
        if name not in feed.types:
            return held_of(name, feed.values[name])
        weight = computed(feed.values[name]) if name in feed.values else None
        placed = self._memory.upload(name, weight or Weight(feed.types[name]), by=HOST)
        return DynamicTensor(name, feed.types[name], weight, placed)

    def _output(self, name: str, held: Held) -> Any:
        if isinstance(held, tuple):
            return [self._output(name, item) for item in held]
        if not isinstance(held, DynamicTensor):
            return held
        if held.weight and not held.is_variable:
            return held.weight.load().copy() if self._executor.is_full else None
        assert held.placed
        return self._memory.download(name, held.placed)


def _described(held: Held) -> str:
    match held:
        case DynamicTensor():
            return str(held.type)
        case tuple():
            return f"sequence of {len(held)}"
        case None:
            return "empty optional"
    return "map" if isinstance(held, dict) else f"strings[{','.join(map(str, held.shape))}]"
