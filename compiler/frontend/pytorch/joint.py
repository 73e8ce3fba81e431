"""Traces a module's forward and backward passes into one graph of ATen's ops, with PyTorch's own autograd."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, get_proxy_slot, make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from npulab.compiler.frontend.pytorch.checkpoints import Checkpoints
from npulab.compiler.frontend.pytorch.exporting import quiet, refusing
from npulab.compiler.frontend.pytorch.kernels import rms_norm_spelled_out, upsampling_kept_whole
from npulab.compiler.frontend.pytorch.naming import scope_of
from npulab.compiler.frontend.pytorch.regions import defer_gradients
from npulab.compiler.frontend.pytorch.state import Slot, held_tensors, python_state, standing_in
from npulab.compiler.frontend.pytorch.watching import Watcher
from npulab.simulator.errors import InputError

Call: TypeAlias = Callable[[Mapping[str, Any]], tuple[str, Any]]
"""Calls the module on its inputs, and gives the name and the value of the output that takes the loss."""


@dataclass
class JointGraph:
    """A function of the module's tensors, its inputs and its output's gradient, which changes none of them.

    It returns the output, the gradient of each of `trained`, and the next value of each of `changed`.
    """

    traced: Any = None
    examples: list[Any] = field(default_factory=list)
    output: str = ""
    trained: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    changed_in_python: list[str] = field(default_factory=list)
    stores_tensors: bool = False
    """Whether a call leaves new tensors in the module, which the next may or may not read."""


def trace_joint_graph(
    module: Any,
    slots: Mapping[str, Sequence[Slot]],
    learning: Collection[str],
    call: Call,
    inputs: Mapping[str, Any],
    *,
    after_a_call: bool = False,
) -> JointGraph:
    """Each part of `module` runs in the mode that it is in. Of `inputs`, only the shapes and dtypes count."""
    joint, held, seeds = JointGraph(), {name: places[0].tensor for name, places in slots.items()}, []

    def step(*tensors: Any) -> list[Any]:
        stand_ins = {name: each.detach() for name, each in zip(held, tensors, strict=False)}
        given = dict(zip(inputs, tensors[len(held) :], strict=True))
        for name in learning:
            _make_leaf(stand_ins[name], held[name])
        with standing_in(module, {id(held[name]): each for name, each in stand_ins.items()}):
            if after_a_call:
                with disable_proxy_modes_tracing(), torch.no_grad():
                    call(given)
                for name, places in slots.items():
                    _put_back(places, stand_ins[name])
            with (checkpoints := Checkpoints()).noted(), Watcher(module, checkpoints) as watcher:
                plain, tensors_before = python_state(module), held_tensors(module)
                joint.output, output = call(given)
                seed = torch.empty(output.shape, dtype=output.dtype)
                seeds.append(get_proxy_slot(seed, get_proxy_mode().tracer).proxy.node)
                if output.grad_fn is not None:
                    defer_gradients(tuple(watcher.forward_calls), output)
                if output.requires_grad:
                    output.backward(seed)
            joint.changed_in_python = [key for key, now in python_state(module).items() if plain.get(key) != now]
            joint.stores_tensors = held_tensors(module) != tensors_before
            left = [_left_in(places, stand_ins[name]) for name, places in slots.items()]
        joint.trained = [name for name, each in stand_ins.items() if name in learning and each.grad is not None]
        return [output, *(stand_ins[name].grad for name in joint.trained), *left]

    with _tracing():
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
            joint.examples = [torch.empty(each.shape, dtype=each.dtype) for each in (*held.values(), *inputs.values())]
        with refusing(module):
            joint.traced = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(*joint.examples)
    _require_fixed_shapes(joint.traced.graph)
    joint.traced.graph.eliminate_dead_code(lambda node: node.is_impure() or not scope_of(node).is_backward)
    joint.examples.append(seeds[0].meta["val"])
    joint.changed = _return_only_changes(joint.traced.graph, list(held))
    _take_as_argument(joint.traced.graph, seeds[0])
    _copy_written_arguments(joint.traced.graph)
    return joint


@contextmanager
def _tracing() -> Iterator[None]:
    """PyTorch's modes for tracing a joint graph.

    Views are replayed, or the gradient of one that is changed in place would be worked out from raw strides.
    """
    with (
        quiet(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
        torch._dynamo.config.patch(error_on_nested_fx_trace=False),
        torch.backends.mkldnn.flags(enabled=False),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd._force_original_view_tracking(True),
        enable_python_dispatcher(),
        upsampling_kept_whole(),
        rms_norm_spelled_out(),
        traceback.preserve_node_meta(),
    ):
        yield


def _make_leaf(stand_in: Any, parameter: Any) -> None:
    stand_in.requires_grad_()
    for hook in (parameter._backward_hooks or {}).values():
        stand_in.register_hook(hook)
    for hook in (parameter._post_accumulate_grad_hooks or {}).values():
        stand_in.register_post_accumulate_grad_hook(hook)


def _left_in(places: Sequence[Slot], stand_in: Any) -> Any:
    """A module may also update a buffer by assigning another tensor to it."""
    return next((slot.tensor for slot in places if slot.tensor is not stand_in), stand_in)


def _put_back(places: Sequence[Slot], stand_in: Any) -> None:
    for slot in (each for each in places if each.tensor is not stand_in):
        setattr(slot.owner, slot.attribute, stand_in)


def _require_fixed_shapes(graph: Any) -> None:
    for node in graph.nodes:
        results = (each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
        if any(isinstance(size, torch.SymInt) for result in results for size in result.shape):
            place = f" in {path!r}" if (path := scope_of(node).path) else ""
            raise InputError(
                f"training needs a model whose shapes are all known, but the size of what {node.target}{place} gives "
                "depends on values; in place of a boolean index, use torch.where"
            )


def _return_only_changes(graph: Any, held: Sequence[str]) -> list[str]:
    """Keep and name the `held` tensors that changed. The graph returns all of them as the step leaves them."""
    output, written = graph.output_node(), _written_memory(graph)
    count, changed = len(output.args[0]) - len(held), {}
    for name, first, last in zip(held, graph.find_nodes(op="placeholder"), output.args[0][count:], strict=False):
        if last is None or _type(last) != _type(first):
            if _is_read(first):
                raise InputError(f"the module gives {name!r} another shape or dtype, so its steps differ")
        elif _memory(last) != _memory(first) or _memory(first) in written:
            changed[name] = last
    output.args = ([*output.args[0][:count], *changed.values()],)
    return list(changed)


def _take_as_argument(graph: Any, node: Any) -> None:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node.replace_all_uses_with(graph.placeholder("output_gradient"), propagate_meta=True)


def _copy_written_arguments(graph: Any) -> None:
    written, arguments = _written_memory(graph), graph.find_nodes(op="placeholder")
    for argument in (each for each in arguments if _memory(each) in written):
        with graph.inserting_after(arguments[-1]):
            own = graph.call_function(torch.ops.aten.clone.default, (argument,))
        argument.replace_all_uses_with(own, lambda user, own=own: user is not own)


def _is_read(node: Any) -> bool:
    readers = (user for user in node.users if user.op != "output")
    return any(user.target != torch.ops.aten.detach.default or _is_read(user) for user in readers)


def _written_memory(graph: Any) -> set[int]:
    written = []
    for node in (each for each in graph.nodes if isinstance(each.target, torch._ops.OpOverload)):
        formals = node.target._schema.arguments
        given = dict(zip((each.name for each in formals), node.args, strict=False)) | node.kwargs
        written += [given.get(each.name) for each in formals if each.is_write]
    return {_memory(each) for each in tree_leaves(written) if each is not None}


def _memory(node: Any) -> int:
    return int(node.meta["val"].untyped_storage()._cdata)


def _type(node: Any) -> tuple[Any, Any]:
    return node.meta["val"].shape, node.meta["val"].dtype
