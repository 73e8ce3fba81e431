import pytest

from npulab.profiling.export import export_run
from npulab.profiling.run.selection import select


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(out):
    def call(run, format, *, ranks=None, steps=None, compress=False, to=out):
        return export_run(select(run, ranks, steps), format, to, compress=compress)

    return call
