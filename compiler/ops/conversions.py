"""Changes of dtype and layout that the builder inserts. They are no part of the user's model, so they may cancel."""

from npulab.compiler.graph import Op


class Conversion(Op, abstract=True):
    domain = None
    why: str
    """Which of the user's nodes asks for it, and for what."""
