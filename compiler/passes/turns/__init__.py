"""Makes one `Turns` node of all that a step repeats for each micro-batch: `pieces`, their `stashes`, and `outlining`.

It is the last pass, so dtypes and layouts are chosen across the pieces as for a step with no micro-batches.
"""

from npulab.compiler.passes.turns.outlining import outline_turns

__all__ = ["outline_turns"]
