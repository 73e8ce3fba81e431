"""Finds the piece in which each node runs, and the variables that each piece changes."""

from collections.abc import Mapping
from dataclasses import dataclass

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.collectives import Recv, Send
from npulab.compiler.ops.storage import Source, Variable
from npulab.compiler.ops.training import Assignment
from npulab.compiler.ops.turns import Duty, MicroBatchNumber, Piece
from npulab.compiler.ops.views import View
from npulab.compiler.passes.control.bodies import homes
from npulab.compiler.passes.rewrite import is_pure
from npulab.simulator.errors import InputError
from npulab.simulator.program.scope import Leg

_DUTIES = {Recv: Duty.RECEIVE, Send: Duty.SEND}


@dataclass(frozen=True)
class Pieces:
    of_node: Mapping[Node, Piece]
    """For the nodes that are repeated, in the graph's order."""
    home: Mapping[Value, Value]
    changer: Mapping[Value, Piece]
    """For each variable that a repeated node updates, its piece."""

    def source_of(self, value: Value) -> Piece | None:
        """The piece from which others get a value that is no view, unless it is the same for all micro-batches."""
        return self.of_node.get(value.node) or self.changer.get(self.home[value])


def find_pieces(graph: Graph, micro_batches: int) -> Pieces:
    """What is the same for all micro-batches, such as a weight in another dtype, is left to run once."""
    wanted, home = _wanted(graph), homes(graph)
    updates = [node for node in graph.nodes if node.origin.scope.leg and isinstance(node.op, Assignment)]
    written = ((home[node.inputs[at]], wanted[node]) for node in updates for at in node.op.overwrites(node))
    changes = [(value, piece) for value, piece in written if isinstance(value.op, Variable)]
    changer, of_node = dict(changes), dict[Node, Piece]()

    def varies(value: Value) -> bool:
        return value.node in of_node or home[value] in changer or isinstance(value.op, MicroBatchNumber)

    for node in graph.nodes:
        if node in wanted and not isinstance(node.op, Source):
            if node.origin.scope.leg:
                repeats = micro_batches == 1 or not is_pure(node) or any(map(varies, node.inputs))
            else:
                repeats = any(value.node in of_node or isinstance(value.op, MicroBatchNumber) for value in node.inputs)
            if repeats:
                of_node[node] = wanted[node]._replace(duty=_DUTIES.get(type(node.op), Duty.COMPUTE))
    uses = ((home[value], piece) for node, piece in of_node.items() for value in node.inputs if home[value] in changer)
    early = (variable for variable, piece in uses if _order(piece) < _order(changer[variable]))
    if (clash := next(early, None)) is not None:
        raise InputError(
            f"{clash.name!r} is used in one turn of a micro-batch and changed in a later one, between which other "
            "micro-batches run; train this model without --pp"
        )
    return Pieces(of_node, home, changer)


def _wanted(graph: Graph) -> dict[Node, Piece]:
    """The piece of each node's scope, or an earlier one that reads it: a pass gives a conversion to any one reader."""
    wanted: dict[Node, Piece] = {}
    for node in reversed(graph.nodes):
        scope = node.origin.scope
        asked = [wanted[reader] for value in node.outputs for reader in graph.readers[value] if reader in wanted]
        if scope.leg and not (asked and isinstance(node.op, View)):
            asked.append(Piece(scope.chunk or 0, scope.leg))
        if asked:
            wanted[node] = min(asked, key=_order)
    return wanted


def _order(piece: Piece) -> tuple[int, int]:
    """A key that sorts a micro-batch's turns as it takes them."""
    if piece.leg in (Leg.FORWARD, Leg.BOTH):
        return 0, piece.chunk
    return 1 if piece.leg is Leg.BACKWARD else 2, -piece.chunk
