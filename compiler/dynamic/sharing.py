"""Gears and submodels run one at a time, so they share all that loading reserves. Each weight is held once."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from npulab.compiler.build.memory.constants import lay_out_weights
from npulab.compiler.build.memory.fit import require_within_limits
from npulab.compiler.build.memory.regions import lasting_region
from npulab.compiler.dynamic.planning import Planned
from npulab.compiler.graph import Weight
from npulab.compiler.graph.names import unique_names
from npulab.compiler.graph.weight_keys import WeightKeys
from npulab.compiler.model import DynamicModel, GearedModel, Model, StaticModel, by_size
from npulab.compiler.options import BuildOptions
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tasks import Operand, Pool, Program, Region, Role, relocated

WEIGHTS = 0
"""The region of the shared program that holds them."""
GROWING = (
    Region("weights of dynamic nodes", Role.WEIGHTS, Pool.HBM, 0),
    Region("cache of the main stream", Role.ACTIVATIONS, Pool.HBM, 0),
    Region("cache of the CPU stream", Role.ACTIVATIONS, Pool.HBM, 0),
    Region("cache of the host", Role.STAGING, Pool.HOST, 0),
)
"""The regions that a dynamic run takes its memory from, as it needs it."""


def share_memory(
    name: str, device: Device, options: BuildOptions, gears: Sequence[StaticModel], planned: Planned | None
) -> Model:
    """A model whose own program has no tasks, but all the memory, streams and signals that its parts need."""
    submodels = planned.submodels if planned else ()
    store = _Store([*gears, *submodels])
    gears, submodels = ([store.sharing(model) for model in models] for models in (gears, submodels))
    regions = [store.region, *(region for gear in gears for region in gear.program.regions)]
    regions += [region for part in submodels for region in part.program.regions if region.role is Role.ACTIVATIONS]
    lasting = {key: weight for gear in reversed(by_size(gears)) for key, weight in _lasting(gear)}
    if planned:
        lasting = lasting | dict(planned.lasting)
        regions += [*GROWING, *(lasting_region(*key, weight.type, device) for key, weight in planned.lasting.items())]
    shared = _largest(regions)
    places = {(region.role, region.name): index for index, region in enumerate(shared)}
    program = Program(
        regions=shared,
        preloaded=(*store.operands, *(Operand(places[key], 0, held.type, key[1]) for key, held in lasting.items())),
        **_reserved(gears, submodels, options, has_host=bool(planned)),
    )
    require_within_limits(program, device)
    largest = by_size(gears)[0] if gears else None
    dynamic_nodes = len(planned.plan.nodes) if planned else 0
    common: dict[str, Any] = {
        "name": name,
        "device": device,
        "options": options,
        "program": program,
        "weights": (*store.weights, *lasting.values()),
        "inputs": largest.inputs if largest else (),
        "outputs": largest.outputs if largest else (),
        "nodes": largest.nodes if largest else sum(part.nodes for part in submodels) + dynamic_nodes,
        "step_bound_ns": min((gear.step_bound_ns for gear in gears), default=0),
        "activations_bound": max((model.activations_bound for model in (*gears, *submodels)), default=0),
        "gears": tuple(gears),
    }
    if not planned:
        return GearedModel(**common)
    plan = replace(planned.plan, keys=store.keys(planned.plan.weights), resident_keys=store.digests)
    return DynamicModel(**common, plan=plan, submodels=tuple(submodels))


class _Store:
    def __init__(self, models: Sequence[StaticModel]) -> None:
        self._keys = WeightKeys()
        first: dict[str, tuple[Operand, Weight]] = {}
        for operand, weight in (pair for model in models for pair in _constants(model)):
            first.setdefault(self._keys.of(weight).digest, (operand, weight))
        self.digests = tuple(first)
        self.weights = [weight for _, weight in first.values()]
        offsets, size = lay_out_weights(weight.type for weight in self.weights)
        names = unique_names(operand.tensor for operand, _ in first.values())
        self.region = Region("weights", Role.WEIGHTS, Pool.HBM, size)
        self.operands = [
            Operand(WEIGHTS, offset, weight.type, name, stride=0)
            for offset, weight, name in zip(offsets, self.weights, names, strict=True)
        ]
        self._positions = dict(zip(first, count()))

    def keys(self, weights: Iterable[Weight]) -> tuple[str, ...]:
        return tuple(self._keys.of(weight).digest for weight in weights)

    def sharing(self, model: StaticModel) -> StaticModel:
        """The same model, with its weights where the store has them."""
        program, positions = model.program, {weight: self._position(weight) for _, weight in _constants(model)}
        moves = sorted((old.offset, old.type.nbytes, positions[weight]) for old, weight in _constants(model))

        def move(operand: Operand) -> Operand:
            if program.regions[operand.region].role is not Role.WEIGHTS or not operand.type.nbytes:
                return operand
            start, _, position = moves[bisect_right(moves, operand.offset, key=lambda move: move[0]) - 1]
            return replace(operand, offset=self.operands[position].offset + operand.offset - start)

        moved = replace(
            program,
            regions=tuple(self.region if region.role is Role.WEIGHTS else region for region in program.regions),
            streams=tuple(tuple(relocated(task, move) for task in stream) for stream in program.streams),
            preloaded=tuple(map(move, program.preloaded)),
        )
        weights = (self.weights[positions[weight]] if weight in positions else weight for weight in model.weights)
        return replace(model, program=moved, weights=tuple(weights))

    def _position(self, weight: Weight) -> int:
        return self._positions[self._keys.of(weight).digest]


def _constants(model: StaticModel) -> Iterator[tuple[Operand, Weight]]:
    return ((operand, weight) for region, operand, weight in model.preloads() if region.role is Role.WEIGHTS)


def _lasting(model: StaticModel) -> Iterator[tuple[tuple[Role, str], Weight]]:
    held = model.preloads()
    return (((region.role, region.name), weight) for region, _, weight in held if region.role is not Role.WEIGHTS)


def _largest(regions: Iterable[Region]) -> tuple[Region, ...]:
    largest: dict[object, Region] = {}
    for region in regions:
        largest[region.key] = max(largest.get(region.key, region), region, key=lambda each: each.size)
    return tuple(largest.values())


def _reserved(
    gears: Sequence[StaticModel], submodels: Sequence[StaticModel], options: BuildOptions, *, has_host: bool
) -> Mapping[str, Any]:
    """The streams of one submodel may be queued while another runs, so each submodel has its own signals."""
    needs = [Counter(gear.program.resources) for gear in gears]
    if has_host:
        summed = sum((Counter(part.program.resources) for part in submodels), Counter[str]())
        summed["streams"] = options.has_cpu_stream + max((len(part.program.streams) for part in submodels), default=1)
        needs.append(summed)
    streams, events, notifies = (max(each[key] for each in needs) for key in ("streams", "events", "notifies"))
    return {"streams": ((),) * streams, "events": events, "notifies": notifies}
