"""A subgraph of a branch or loop, built on its own and ready to be linked into its parent's streams."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from npulab.simulator.program.tasks import Operand, Program, Role


@dataclass(frozen=True, eq=False)
class BuiltBody:
    program: Program
    """The body's program. Its stream 0 goes into the parent's stream, and wakes the others."""
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    nodes: int
    bound_ns: int
    reasons: Mapping[str, str]
    """Why each task is on its stream."""

    @cached_property
    def scratch_offsets(self) -> list[int]:
        """Each region's offset in the parent's workspace, and then the workspace's size. Ports lie elsewhere."""
        sizes = (region.size if region.role is Role.ACTIVATIONS else 0 for region in self.program.regions)
        return list(accumulate(sizes, initial=0))

    @property
    def scratch_bytes(self) -> int:
        return self.scratch_offsets[-1]
