"""Goes through a block's nodes in order, and inlines the functions that they call."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

from npulab.compiler.frontend.tensorflow.blocks import MAX_NESTING, Branch, ControlBlock, Frame, block_for, nodes_in
from npulab.compiler.frontend.tensorflow.checks import CHECKS, guarded, joined
from npulab.compiler.frontend.tensorflow.control import as_condition, branch, loop
from npulab.compiler.frontend.tensorflow.gradients import overridden, prevented
from npulab.compiler.frontend.tensorflow.host_ops import host_op
from npulab.compiler.frontend.tensorflow.lists import Value
from npulab.compiler.frontend.tensorflow.nodes import ARGUMENT, NodeDef, Nodes, Ref, read_function
from npulab.compiler.frontend.tensorflow.protos import INT32
from npulab.compiler.frontend.tensorflow.regions import Regions, find_regions
from npulab.compiler.frontend.tensorflow.rules import RULES
from npulab.compiler.frontend.tensorflow.tensors import Tensor, current_body, standing_for
from npulab.compiler.frontend.tensorflow.variables import note_variables
from npulab.compiler.graph import ShapeError, UnsupportedError
from npulab.compiler.graph.order import reachable
from npulab.simulator.errors import InputError

ValuesByRef: TypeAlias = MutableMapping[Ref, Value]
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
IFS, WHILES, CASES = ((op, f"Stateless{op}") for op in ("If", "While", "Case"))
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_CHECKED, _OWED = -1, -2
"""Ports at which a scope holds a token: of the checks before a node, and of those that its readers must wait for."""


class LocatedError(InputError):
    """An error that names its node already."""


@dataclass
class UntranslatableError(LocatedError):
    op: str
    node: str
    reason: str


@dataclass(frozen=True)
class Callee:
    arguments: Sequence[str]
    regions: Regions
    block: ControlBlock
    unchanged: frozenset[int]
    """The arguments that it gives back as they are, in their places."""


@dataclass
class FunctionLibrary:
    protos: Mapping[str, Any]
    with_own_gradient: Collection[str] = ()
    _read: dict[str, Callee] = field(default_factory=dict)

    def checks_in(self, nodes: Nodes) -> set[str]:
        """Return the nodes that are there to stop a run, or that call a function with such a node."""
        return {name for name, node in nodes.items() if not self._checking.isdisjoint((node.op, *node.functions))}

    @cached_property
    def _checking(self) -> set[str]:
        callers: defaultdict[str, set[str]] = defaultdict(set)
        for name, function in self.protos.items():
            for node in (NodeDef(proto.name, proto.op, proto=proto) for proto in function.node_def):
                for called in (node.op, *node.functions):
                    callers[called].add(name)
        return reachable(CHECKS, callers.__getitem__)

    def callee(self, name: str) -> Callee:
        if name not in self.protos:
            raise InputError(f"it calls {name!r}, which is not in the graph's function library")
        if name not in self._read:
            arguments, nodes, results = read_function(self.protos[name])
            regions = find_regions(nodes)
            pairs = enumerate(zip(arguments, results, strict=False))
            unchanged = frozenset(at for at, (given, result) in pairs if regions.source(result) == Ref(given))
            checks = self.checks_in(nodes)  # a function runs them even if its results do not need them
            ends = [each for each in nodes if each in checks or each in self.protos[name].control_ret.values()]
            block = block_for(regions, results, checks, [each for each in ends if not regions.of_node[each]])
            self._read[name] = Callee(arguments, regions, block, unchanged)
        return self._read[name]

    def untranslatable(self, block: ControlBlock, given: ValuesByRef) -> dict[str, list[str]]:
        """Return each op that has no translation, with the nodes that use it."""
        users: defaultdict[str, list[str]] = defaultdict(list)
        blocks, seen = [block], set[str]()
        for each in blocks:
            for node in nodes_in(each):
                if node.op in (*CALLS, *IFS, *WHILES, *CASES) or node.op in self.protos:
                    called = sorted({node.op, *node.functions}.intersection(self.protos) - seen)
                    seen.update(called)
                    blocks += [self.callee(name).block for name in called]
                elif node.op not in RULES and node.op != ARGUMENT and not (each is block and Ref(node.name) in given):
                    users[node.op].append(node.name)
        return users


@dataclass(frozen=True)
class Translator:
    library: FunctionLibrary
    allows_tensorflow: bool
    prefix: str = ""
    """The start of the names of a function's nodes."""
    caller: tuple[str, str] = ("", "")
    """The scope of the node that calls it: as its own graph has it, and in full."""
    depth: int = 0

    def run(self, block: ControlBlock, scope: ValuesByRef) -> list[Value]:
        """Translate a block into `scope`, and return its results. A node that is in `scope` already is left out."""
        for item in block.items:
            if isinstance(item, Branch):
                merges = [each.name for each in item.merges]
                with self._translating(merges[0], "Merge"), _noting_checks(merges, scope):
                    self._branch(item, scope)
            elif isinstance(item, Frame):
                with self._translating(item.name, "a loop"), _noting_checks(item.exits, scope):
                    self._frame(item, scope)
            elif item.op != ARGUMENT and Ref(item.name) not in scope:
                with self._translating(item.name, item.op), _noting_checks([item.name], scope, item.after):
                    self._node(item, scope)
        return [_lookup(scope, ref) for ref in block.results]

    def _full_name(self, name: str) -> str:
        """Return a node's name with its callers'. TensorFlow names a body's nodes after its branch or loop already."""
        own, full = self.caller
        return full + name.removeprefix(own) if name.startswith(own) else self.prefix + name

    @contextmanager
    def _translating(self, name: str, op: str) -> Iterator[None]:
        name = self._full_name(name)
        try:
            with standing_for(name):
                yield
        except LocatedError:
            raise
        except UnsupportedError as error:
            raise UntranslatableError(op, name, str(error)) from None
        except InputError as error:
            raise LocatedError(f"node {name!r} ({op}): {error}") from None
        except (ValueError, IndexError, OverflowError, ZeroDivisionError) as error:
            raise LocatedError(
                f"node {name!r} ({op}): its attributes and inputs do not fit together: {error}"
            ) from None

    def _node(self, node: NodeDef, scope: ValuesByRef) -> None:
        if node.op in _VARIABLES:
            raise InputError("the graph is not frozen; turn its variables into constants first")
        inputs = _awaited_inputs(node, scope)
        results = self._call_functions(node, inputs)
        try:
            if results is None and node.op not in RULES:
                raise UnsupportedError("")
            results = RULES[node.op](node, inputs) if results is None else results
        except UnsupportedError:
            if not self.allows_tensorflow:
                raise
            results, groups = host_op(node, inputs, self.library.protos)
            scope.update(zip(groups, results, strict=True))
        if gradient := overridden(node):
            results = [prevented(each, _own_gradient(f"{node.op} has the gradient {gradient!r}")) for each in results]
        for port, result in enumerate(results):
            self._bind(scope, Ref(node.name, port), result)

    def _bind(self, scope: ValuesByRef, ref: Ref, value: Value) -> None:
        scope[ref] = value
        if isinstance(value, Tensor) and not value.is_named:
            value.name, value.is_named = self._full_name(str(ref)), True
            if value.nchw and not value.nchw.is_named:
                value.nchw.name = f"{value.name}/channels first"

    def _call_functions(self, node: NodeDef, inputs: Sequence[Value]) -> Sequence[Value] | None:
        """Inline a call, branch or loop and return its results, or None for any other node."""

        def calling(function: str, slot: str, *given: Value) -> partial[list[Value]]:
            return partial(self._call, function, node.name, slot, *given)

        if node.op in self.library.protos or node.op in CALLS:
            return calling(node.function("f") if node.op in CALLS else node.op, "")(*inputs)
        if node.op in IFS:
            sides = (calling(node.function(f"{side}_branch"), f"{side}/", *inputs[1:]) for side in ("then", "else"))
            return branch(inputs[0], *sides)
        if node.op in CASES:
            functions = enumerate(node.listed("branches", "func", "functions"))
            return _case(as_condition(inputs[0]), [calling(f.name, f"{at}/", *inputs[1:]) for at, f in functions], 0)
        if node.op in WHILES:
            condition, body = node.function("cond"), node.function("body")
            unchanged = self.library.callee(body).unchanged
            return loop(inputs, unchanged, calling(condition, "cond/"), calling(body, ""))
        return None

    def _call(self, function: str, caller: str, slot: str, *arguments: Value) -> list[Value]:
        callee = self.library.callee(function)
        if self.depth >= MAX_NESTING:
            raise InputError(f"{function!r} calls itself, or lies more than {MAX_NESTING} calls deep")
        if len(arguments) != len(callee.arguments):
            raise ShapeError(f"{function!r} takes {len(callee.arguments)} argument(s), and is given {len(arguments)}")
        scope: ValuesByRef = dict(zip(map(Ref, callee.arguments), arguments, strict=True))
        full = f"{self._full_name(caller)}/"
        inner = replace(self, prefix=full + slot, caller=(f"{caller}/", full), depth=self.depth + 1)
        results = inner.run(callee.block, scope)
        note_variables(callee.regions, scope)
        if function in self.library.with_own_gradient:
            return [prevented(each, _own_gradient(f"{function!r} has a gradient of its own")) for each in results]
        return results

    def _branch(self, item: Branch, scope: ValuesByRef) -> None:
        predicate = as_condition(_lookup(scope, item.predicate))
        if_false, if_true = (partial(self.run, side, ChainMap({}, scope)) for side in item.sides)
        results = branch(predicate, if_true, if_false)
        for merge, port, result in zip(item.merges, item.true_ports, results, strict=True):
            self._bind(scope, Ref(merge.name), result)
            scope[Ref(merge.name, 1)] = (predicate if port else ~predicate).cast(INT32)

    def _frame(self, item: Frame, scope: ValuesByRef) -> None:
        variables = list(map(Ref, item.variables))

        def run(block: ControlBlock, *values: Value) -> list[Value]:
            return self.run(block, ChainMap(dict(zip(variables, values, strict=True)), scope))

        starts = [_lookup(scope, ref) for ref in item.starts]
        copies = {node.name: node.inputs[0] for node in nodes_in(item.body) if node.op == "Identity"}
        unchanged = {at for at, ref in enumerate(item.body.results) if copies.get(ref.node, ref) == variables[at]}
        results = loop(starts, unchanged, partial(run, item.condition), partial(run, item.body))
        for name, at in item.exits.items():
            self._bind(scope, Ref(name), results[at])


@contextmanager
def _noting_checks(names: Iterable[str], scope: ValuesByRef, earlier: Iterable[str] = ()) -> Iterator[None]:
    """Give the nodes `names` a token of the checks that are translated inside, and of those before `earlier`."""
    checks = current_body().checks
    start = len(checks)
    yield
    if token := joined([*checks[start:], *_tokens(earlier, _CHECKED, scope)]):
        scope.update((Ref(name, _CHECKED), token) for name in names)


def _awaited_inputs(node: NodeDef, scope: ValuesByRef) -> list[Value]:
    """Return a node's inputs, with one made to wait for the checks that the node follows.

    TensorFlow often hangs a control edge on a constant alone. Since that cannot wait, its readers do.
    """
    inputs = [_lookup(scope, ref) for ref in node.inputs]
    controls = {name[1:] for name in node.proto.input if name.startswith("^")}
    followed = _tokens((name for name in node.after if name in controls), _CHECKED, scope)
    if not (token := joined([*followed, *_tokens(node.after, _OWED, scope)])):
        return inputs
    if (waiting := guarded(inputs, token)) is None:
        scope[Ref(node.name, _OWED)] = token
    return waiting or inputs


def _tokens(names: Iterable[str], port: int, scope: ValuesByRef) -> list[Tensor]:
    return [token for name in names if isinstance(token := scope.get(Ref(name, port)), Tensor)]


def _own_gradient(what: str) -> str:
    return f"{what}, which npulab cannot take from a frozen graph"


def _case(index: Tensor, branches: Sequence[partial[list[Value]]], first: int) -> Sequence[Value]:
    """Add a Case as a tree of Ifs, halved to keep it shallow. An index that is out of range means the last branch."""
    if len(branches) <= 1:
        return branches[0]()
    half = len(branches) // 2
    is_low = (index >= 0) & (index < first + half)
    low, high = partial(_case, index, branches[:half], first), partial(_case, index, branches[half:], first + half)
    return branch(is_low, low, high)


def _lookup(scope: ValuesByRef, ref: Ref) -> Value:
    if (value := scope.get(ref) or scope.get(Ref(ref.node, ref.port))) is None:
        raise InputError(f"there is no tensor {str(ref)!r}: node {ref.node!r} has no output {ref.port}")
    return value
