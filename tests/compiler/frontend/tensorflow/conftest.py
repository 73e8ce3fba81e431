import pytest


@pytest.fixture
def graph(tmp_path):
    def write(*nodes, name="graph.pbtxt"):
        (tmp_path / name).write_text("".join(nodes))
        return tmp_path / name

    return write
