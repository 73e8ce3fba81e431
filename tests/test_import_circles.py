"""import-linter's contract compares siblings, so it misses a circle through a folder's own `__init__.py`."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("npulab", "npulab.profiling", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # a CycleError lists the circle
    assert order.index("npulab.compiler.model.npum") < order.index("npulab.compiler.model")
