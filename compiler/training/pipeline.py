"""Cuts one micro-batch's passes into pipeline stages. All that read a parameter hold it, and add up its gradient."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from npulab.compiler.graph import Graph, Value, origin
from npulab.compiler.ops.arithmetic import Add, Sum
from npulab.compiler.ops.storage import zeros
from npulab.compiler.parallel.mesh import Axis, Mesh, RankGroups
from npulab.compiler.parallel.stages import StageGraph, Visits, cut_graph, find_visits
from npulab.compiler.training.gradients import Differentiated, Holding, variables_in
from npulab.compiler.training.options import TrainingOptions
from npulab.compiler.training.precision import forecast_dtypes
from npulab.simulator.program.scope import Phase


def cut_into_stages(joint: Differentiated, options: TrainingOptions) -> list[Differentiated]:
    """`joint` has its chunks. The last stage has the loss."""
    if not options.cut:
        return [joint]
    mesh, whole = options.mesh, joint.whole
    visits = find_visits(whole, options.cut.chunks, mesh.pp)
    terms = {name: _terms_by_stage(grad, whole, visits) for name, grad in joint.gradients.items()}
    stages = cut_graph(
        joint.graph,
        visits,
        mesh,
        forecast_dtypes(whole, options),
        (term.node for own in terms.values() for term in own),
    )
    variables = variables_in(whole)
    gradients: list[dict[str, Value]] = [{} for _ in stages]
    holdings = dict(joint.holdings)
    for name, own in terms.items():
        makers = [visits.stage(_visit(term, visits)) for term in own]
        holders = sorted({*makers, *(at for at, stage in enumerate(stages) if variables[name] in stage.copies.values)})
        for at in holders:
            stages[at].value(variables[name], at)
            local = [term for term, maker in zip(own, makers, strict=True) if maker == at]
            gradients[at][name] = _total(local, variables[name], stages[at], visits, at)
        holdings[name] = _shared(holdings[name], holders, mesh)
    _hold(variables.values(), stages)
    outputs = {name: stages[-1].value(loss, visits.chunks - 1) for name, loss in joint.graph.outputs.items()}
    return [
        replace(
            joint,
            graph=stage.graph(whole, outputs if stage is stages[-1] else {}),
            gradients=dict(sorted(own.items(), key=lambda named: named[1].node.serial)),
            holdings=holdings,
        )
        for stage, own in zip(stages, gradients, strict=True)
    ]


def _hold(variables: Iterable[Value], stages: Sequence[StageGraph]) -> None:
    """Each stage holds the variables that it reads, and the last one those that the loss does not need."""
    for variable in variables:
        for stage in [stage for stage in stages if variable in stage.copies.values] or stages[-1:]:
            stage.effects.append(stage.value(variable, len(stages) - 1).node)


def _visit(term: Value, visits: Visits) -> int:
    """A term that any stage can make goes to the last visit."""
    found = visits.making(term)
    return 2 * visits.chunks - 1 if found is None else found


def _terms_by_stage(gradient: Value, whole: Graph, visits: Visits) -> list[Value]:
    """The terms of a gradient if several stages make them, so that none is sent on, and else the gradient itself."""
    terms = list(_terms(gradient, whole))
    return terms if len({visits.stage(_visit(term, visits)) for term in terms}) > 1 else [gradient]


def _terms(total: Value, whole: Graph) -> Iterator[Value]:
    pending = [total]
    while pending:
        value = pending.pop()
        is_sum = isinstance(value.op, Sum | Add) and all(term.type == value.type for term in value.inputs)
        if is_sum and len(whole.readers[value]) <= 1:
            pending += value.inputs
        else:
            yield value


def _total(terms: Sequence[Value], parameter: Value, stage: StageGraph, visits: Visits, number: int) -> Value:
    """A stage's part of a gradient."""
    chunks = [visits.chunk(_visit(term, visits)) for term in terms]
    local = [stage.value(term, chunk) for term, chunk in zip(terms, chunks, strict=True)]
    if len(local) == 1:
        return local[0]
    named = parameter.node.origin.derived("grad").in_phase(Phase.BACKWARD)
    with origin(named.scoped(chunk=min(chunks, default=number))):
        return Sum()(*local) if local else zeros(parameter.type)


def _shared(holding: Holding, stages: Sequence[int], mesh: Mesh) -> Holding:
    if len(stages) == 1:
        return holding
    groups = tuple(tuple(group[stage] for stage in stages) for group in mesh.along(Axis.PP).groups)
    return replace(holding, sharers=(*holding.sharers, RankGroups(Axis.PP, groups)), is_late=True)
