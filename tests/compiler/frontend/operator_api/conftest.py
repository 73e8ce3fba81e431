import pytest

from npulab.compiler.graph.registry import OPS, is_built_in


@pytest.fixture(autouse=True)
def _forget_custom_ops():
    """Defining an op registers it for the whole process."""
    before = set(OPS)
    yield
    for name in set(OPS) - before:
        if not is_built_in(OPS[name]):
            del OPS[name]
