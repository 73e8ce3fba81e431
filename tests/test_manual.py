"""The manual's Python examples run as they stand, after whatever each page takes its reader to have at hand."""

import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.support.onnx_models import floats, onnx_model

ROOT = Path(__file__).parents[1]
IMAGES = onnx_model(
    "g (float[n,3,224,224] x) => (float[n,3,1,1] y) { a = GlobalAveragePool(x)  y = Mul(a, w) }", w=floats(3, 1, 1)
)
ROWS = onnx_model(
    'g (float[4,8] x) => (float[4,3] y) { y = MatMul(x, "layer0.weight") }', **{"layer0.weight": floats(8, 3)}
)
PAGES = {
    "README.md": (IMAGES, "x = ones(1, 3, 224, 224); batch = {'x': ones(8, 3, 224, 224), 'target': ones(8, 3, 1, 1)}"),
    "docs/operators.md": (ROWS, ""),
    "docs/control-flow.md": (ROWS, ""),
    "docs/precision.md": (ROWS, ""),
    "docs/extending.md": (ROWS, ""),
    "docs/onnx.md": (ROWS, "import onnx; model, x = onnx.load('model.onnx'), ones(4, 8)"),
    "docs/report.md": (ROWS, "npulab.run('model.onnx').save('run')"),
    "docs/memory.md": (
        ROWS,
        "x, ops = ones(8, 64), npulab.ops; both = [ops.Input(name, (8, 64)) for name in ('x', 'cache')]\n"
        "graph = ops.graph(both, ops.Assign(*both[::-1]))",
    ),
}


@pytest.mark.parametrize("page", [*PAGES, pytest.param("docs/pytorch.md", marks=pytest.mark.slow)])
def test_a_pages_examples_run(page, tmp_path):
    model, given = PAGES.get(page, (ROWS, ""))
    onnx.save(model, tmp_path / "model.onnx")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    start = "import numpy as np, npulab; ones = lambda *shape: np.ones(shape, np.float32)"
    (tmp_path / "page.py").write_text("\n".join([start, given, *examples]), encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = (
        (page, link) for page in pages for link in re.findall(r"\]\(([\w./-]*\w)[#)]", page.read_text(encoding="utf-8"))
    )
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
