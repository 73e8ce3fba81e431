"""From a source model to a compiled one: graph, operators, importers, passes and the builder."""
