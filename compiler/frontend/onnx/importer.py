"""Walks an ONNX model and builds its graph."""

import copy
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx

from npulab.compiler.frontend.onnx.calls import Call, Scope, lookup
from npulab.compiler.frontend.onnx.control import Imported, import_control_flow
from npulab.compiler.frontend.onnx.files import OnnxSource, dtype_of
from npulab.compiler.frontend.onnx.functions import inline_functions
from npulab.compiler.frontend.onnx.own import own_op
from npulab.compiler.frontend.onnx.prefused import import_fuse
from npulab.compiler.frontend.onnx.translate import translate
from npulab.compiler.frontend.onnx.upgrades import OLDEST_OPSET, require_upgradable, restore_shape, upgrade
from npulab.compiler.frontend.onnx.wiring import bodies, needed_nodes, node_name, reads, with_nested
from npulab.compiler.frontend.signature import UNNAMED, DeclaredInput, bind_inputs
from npulab.compiler.graph import DynamicError, Graph, Node, Origin, UnsupportedError, Value, origin
from npulab.compiler.ops.prefused import Fuse
from npulab.compiler.ops.storage import Constant, Input
from npulab.simulator.errors import InputError, some
from npulab.simulator.tensors import Shape


def import_onnx(source: OnnxSource, input_shapes: Mapping[str, Shape], outputs: Sequence[str] = ()) -> Graph:
    """The graph for `input_shapes`. `outputs` may name any tensors of the model in place of its own outputs."""
    model = inline_functions(source.model)
    graph, importer = model.graph, _Importer(source, model)
    results = list(outputs) or [output.name for output in graph.output]
    nodes = needed_nodes(graph, results, _has_effect)
    importer.refuse_unknown_ops(nodes)
    read = {name for node in nodes for name in reads(node)}.union(results)
    scope = importer.initializers(graph, read)
    inputs = []
    for name, type in bind_inputs(declared_inputs(graph), input_shapes, read).items():
        with origin(Origin(name, (name,))):
            scope[name] = Input(type)()
        inputs.append(scope[name])
    importer.add(nodes, scope, read)
    if missing := [name for name in results if name not in scope]:
        raise InputError(f"nothing in the model gives {some(map(repr, missing))}; {_in_place_of(missing[0], graph)}")
    if not results and not importer.effects:
        raise InputError("the model has no outputs")
    name = source.name or graph.name
    return Graph(tuple(inputs), {name: scope[name] for name in results}, tuple(importer.effects), name or "model")


def _in_place_of(missing: str, graph: onnx.GraphProto) -> str:
    if node := next((node for node in graph.node if node.name == missing), None):
        return f"{missing!r} is a node, which gives {some(map(repr, node.output))}"
    return f"its outputs are {some(repr(output.name) for output in graph.output)}"


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _has_effect(node: onnx.NodeProto) -> bool:
    kind = own_op(_domain(node.domain), node.op_type)
    return bool(kind and kind.has_effect)


def declared_inputs(graph: onnx.GraphProto) -> list[DeclaredInput]:
    """Old models list their weights as inputs too."""
    weights = {tensor.name for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer))}
    declared = []
    for value in (value for value in graph.input if value.name not in weights):
        tensor = value.type.tensor_type
        dims = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or UNNAMED
            for dim in tensor.shape.dim
        )
        dtype = dtype_of(tensor.elem_type, f"input {value.name!r}")
        declared.append(DeclaredInput(value.name, dtype, dims if tensor.HasField("shape") else None))
    return declared


class _Importer:
    def __init__(self, source: OnnxSource, model: onnx.ModelProto, stands_for: tuple[str, ...] = ()) -> None:
        """`stands_for` names the user's node, if `model` is the function that defines its op."""
        self._source, self._stands_for = source, stands_for
        self._opsets = {_domain(opset.domain): opset.version for opset in model.opset_import}
        self._context = _checker_context(self._opsets)
        self.effects: list[Node] = []
        newest = onnx.defs.onnx_opset_version()
        if (opset := self._opsets.get("", newest)) > newest:
            raise InputError(f"the model uses opset {opset}, and npulab reads up to {newest}; upgrade the onnx package")

    def refuse_unknown_ops(self, nodes: Iterable[onnx.NodeProto]) -> None:
        counts: Counter[str] = Counter()
        first: dict[str, str] = {}
        for node in with_nested(nodes):
            domain = _domain(node.domain)
            if not (own_op(domain, node.op_type) or onnx.defs.has(node.op_type, domain)):
                op = f"{domain}.{node.op_type}".lstrip(".")
                counts[op] += 1
                first.setdefault(op, node_name(node))
        if counts:
            listed = "".join(f"\n  {op}: {count} node(s), first {first[op]!r}" for op, count in counts.items())
            raise InputError(
                f"the model has unknown ops:{listed}\n  export it with standard ops, cut them off with --outputs, "
                "or load custom ops of that name and domain with --ops FILE.py"
            )

    def initializers(self, graph: onnx.GraphProto, read: Collection[str]) -> dict[str, Value]:
        scope = {}
        dense = [(tensor.name, tensor) for tensor in graph.initializer]
        for name, tensor in (*dense, *((tensor.values.name, tensor) for tensor in graph.sparse_initializer)):
            if name in read:
                with origin(Origin(name, (name,))):
                    scope[name] = Constant(self._source.weight(tensor), name)()
        return scope

    def add(self, nodes: Iterable[onnx.NodeProto], scope: Scope, read: Collection[str]) -> None:
        for node in nodes:
            try:
                with origin(self._origin(node)):
                    results = self._with_bodies(node, scope) if bodies(node) else self._compute(node, scope, read)
            except InputError as error:
                kind = next(kind for kind in (DynamicError, UnsupportedError, InputError) if isinstance(error, kind))
                raise kind(f"node {node_name(node)!r} ({node.op_type}): {error}") from None
            scope.update((output, value) for output, value in zip(node.output, results, strict=False) if output)

    def _origin(self, node: onnx.NodeProto) -> Origin:
        return Origin(node_name(node), tuple(node.output), self._stands_for or (node_name(node),))

    def _compute(self, node: onnx.NodeProto, scope: Scope, read: Collection[str]) -> Sequence[Value]:
        domain = _domain(node.domain)
        if not domain:
            require_upgradable(node.op_type, self._opsets.get("", OLDEST_OPSET))
        self._check_against_schema(node, domain)
        call = Call(
            domain=domain,
            op_type=node.op_type,
            version=self._opsets.get(domain, 1),
            inputs=tuple(lookup(scope, name) if name else None for name in node.input),
            attributes={attribute.name: self._decoded(attribute) for attribute in node.attribute},
            outputs=max((count for count, name in enumerate(node.output, 1) if name), default=0),
            used_outputs=max((count for count, name in enumerate(node.output, 1) if name in read), default=0),
            first_output=next(iter(node.output), ""),
            origin=self._origin(node),
        )
        made = translate(upgrade(call), self._expand)
        self.effects += [node for node in made if node.op.has_effect]
        return [restore_shape(call, value) for node in made for value in node.outputs]

    def _expand(self, call: Call, function: onnx.ModelProto) -> Sequence[Value]:
        importer = _Importer(self._source, function, call.origin.nodes)
        return importer._inline(function.graph, call.named_inputs)

    def _with_bodies(self, node: onnx.NodeProto, scope: Scope) -> Sequence[Value]:
        if own_op(node.domain, node.op_type) is Fuse:
            return [import_fuse(node, scope, self._body)]
        values, effects = import_control_flow(node, self._opsets.get("", OLDEST_OPSET), scope, self._body)
        self.effects += effects
        return values

    def _body(self, body: onnx.GraphProto, scope: Scope) -> Imported:
        importer = copy.copy(self)
        importer.effects = []
        return Imported(importer._inline(body, scope), importer.effects)

    def _inline(self, body: onnx.GraphProto, scope: Scope) -> Sequence[Value]:
        results = [output.name for output in body.output]
        nodes = needed_nodes(body, results, _has_effect)
        read = {name for inner in nodes for name in reads(inner)}.union(results)
        inner_scope = ChainMap(self.initializers(body, read), scope)
        self.add(nodes, inner_scope, read)
        return [lookup(inner_scope, name) for name in results]

    def _check_against_schema(self, node: onnx.NodeProto, domain: str) -> None:
        """Constants are left to their translation, since checking one would read its data."""
        if node.op_type != "Constant" and onnx.defs.has(node.op_type, domain):
            if node.domain != domain:  # the checker knows the default domain only by its empty name
                node = copy.copy(node)
                node.domain = domain
            # ONNX withdrew the first GroupNormalization, which models still use. Its successor has the same form.
            withdrawn = node.op_type == "GroupNormalization" and self._opsets.get("") in range(18, 21)
            try:
                onnx.checker.check_node(node, _checker_context({domain: 21}) if withdrawn else self._context)
            except onnx.checker.ValidationError as error:
                raise InputError(str(error).splitlines()[0]) from None

    def _decoded(self, attribute: onnx.AttributeProto) -> Any:
        match value := onnx.helper.get_attribute_value(attribute):
            case onnx.TensorProto() | onnx.SparseTensorProto():
                return self._source.weight(value)
            case bytes():
                return value.decode(errors="replace")
            case [bytes(), *_]:
                return [text.decode(errors="replace") for text in value]
        return value


def _checker_context(opsets: dict[str, int]) -> onnx.checker.C.CheckerContext:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
    return context
