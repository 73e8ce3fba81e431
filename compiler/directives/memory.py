"""The directives' `[memory]` section."""

from npulab.compiler.directives.section import Section


class MemoryDirectives(Section):
    pass
