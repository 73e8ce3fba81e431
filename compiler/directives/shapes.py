"""The directives' `[shapes]` section, which says what runs dynamically."""

from npulab.compiler.directives.section import Section


class PartGears(Section):
    nodes: tuple[str, ...]
    """Patterns for the names of the nodes that make up the part."""
    shapes: tuple[str, ...]
    """The shapes of the part's open inputs in each gear, as in `a:1,3;b:2,8`."""


class ShapeDirectives(Section):
    dynamic: tuple[str, ...] = ()
    """Patterns for the names or op types of nodes that the host launches even if their shapes are known."""
    gears: tuple[PartGears, ...] = ()
    cpu_stream: bool = True
    """Whether the dynamic nodes of the CPU engine have a stream of their own."""
