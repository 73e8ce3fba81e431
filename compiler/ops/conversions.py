"""Changes of dtype and layout that the builder inserts. They are no part of the user's model, so they may cancel."""

from dataclasses import replace

from npulab.compiler.graph import Op
from npulab.simulator.program.tasks import Routine


class Conversion(Op, abstract=True):
    domain = None
    why: str
    """Which of the user's nodes asks for it, and for what."""

    def recipe(self, absent: tuple[int, ...]) -> Routine:
        return replace(self, why="").routine(absent)
