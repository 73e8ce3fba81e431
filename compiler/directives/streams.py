"""The directives' `[streams]` section."""

from npulab.compiler.directives.section import Section


class StreamDirectives(Section):
    pass
