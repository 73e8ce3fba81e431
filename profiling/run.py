"""The result of running a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npulab.profiling.steps import step_trace
from npulab.profiling.summary import Summary
from npulab.simulator.reading import FileId
from npulab.simulator.tensors import Array
from npulab.simulator.trace import Trace

if TYPE_CHECKING:
    from npulab.profiling.selection import Numbers


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    summary: Summary
    trace: Trace
    rank_outputs: Sequence[Mapping[str, Array]] = ()
    rank_weights: Sequence[Mapping[str, Array]] = ()
    """After training, each rank's weights by the source model's names."""
    files_read: frozenset[FileId] = frozenset()
    """Those that it was made from, which saving it must not replace."""

    @cached_property
    def weights(self) -> dict[str, Array]:
        """Every weight that any rank holds, with the values of the first rank that holds it."""
        merged: dict[str, Array] = {}
        for held in self.rank_weights:
            merged |= {name: held[name] for name in held if name not in merged}
        return merged

    @property
    def outputs(self) -> dict[str, Array]:
        """Rank 0's outputs in the last step, by name. A timing-only run has none."""
        return dict(self.rank_outputs[0]) if self.rank_outputs else {}

    @property
    def tasks(self) -> pa.Table:
        return self.trace.tasks

    @property
    def accesses(self) -> pa.Table:
        return self.trace.accesses

    @cached_property
    def steps(self) -> pa.Table:
        return step_trace(self.tasks)

    @cached_property
    def busiest_rank(self) -> int:
        """The rank whose kernels take longest in all. Step times hide a straggler, as its peers wait for it."""
        kernels = self.tasks.filter(pc.field("kind") == "kernel")
        lengths = pc.subtract(kernels["end_ns"], kernels["start_ns"])
        return int(np.bincount(kernels["rank"].to_numpy(), lengths.to_numpy(), 1).argmax())

    @staticmethod
    def load(folder: str | PathLike[str]) -> "Run":
        """Open a run folder. Its outputs and weights are read when they are asked for."""
        from npulab.profiling.folder import read_run

        return read_run(Path(folder))

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the run folder, in place of any earlier run there. Other files in it are left alone."""
        from npulab.profiling.folder import write_run

        write_run(self, folder)

    def report(self, file: str | PathLike[str], *, ranks: "Numbers" = None, steps: "Numbers" = None) -> None:
        """Write the HTML report. `ranks` and `steps` are numbers, or text such as "0,2-5"."""
        from npulab.profiling.report import write_report

        write_report(self, Path(file), ranks, steps)

    def export(
        self,
        format: str,
        folder: str | PathLike[str],
        *,
        ranks: "Numbers" = None,
        steps: "Numbers" = None,
        gzip: bool = False,
    ) -> list[Path]:
        """Write the files of another profiler, "ascend", "kineto" or "perfetto", and return them."""
        from npulab.profiling.export import export_run
        from npulab.profiling.selection import select

        return export_run(select(self, ranks, steps), format.strip().lower(), Path(folder), compress=gzip)

    def _repr_html_(self) -> str:
        from npulab.profiling.notebook import run_as_html

        return run_as_html(self)

    def __repr__(self) -> str:
        return (
            f"<Run of {self.summary['model']!r}: {len(self.summary['step_ns'])} step(s), {self.tasks.num_rows:,} tasks>"
        )
