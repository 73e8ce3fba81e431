import numpy as np
import onnx
import pytest

from tests.support.builds import branching_model
from tests.support.onnx_models import floats, onnx_model


@pytest.fixture(autouse=True)
def _files(tmp_path):
    """What a user would have in the folder that the commands run from."""
    onnx.save(branching_model(), tmp_path / "towers.onnx")
    open_model = onnx_model("g (float[n,2] a, float[m,2] b) => (float[k,2] y) { r = Relu(a) y = Concat<axis=0>(r, b) }")
    onnx.save(open_model, tmp_path / "open.onnx")
    np.savez(tmp_path / "in.npz", x=floats(4, 64))


@pytest.fixture
def listing(tmp_path):
    """Everything under the folder, with the contents of each file."""
    return lambda: {path.relative_to(tmp_path): path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
