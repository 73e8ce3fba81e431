"""A search for a public class's name finds one definition."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCES = ("compiler", "profiling", "runtime", "simulator", "src/npulab")


def test_no_public_class_name_is_defined_twice():
    files = defaultdict(list)
    paths = {path.resolve() for folder in SOURCES for path in (ROOT / folder).rglob("*.py")}
    for path in sorted(paths):
        for statement in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(statement, ast.ClassDef) and not statement.name.startswith("_"):
                files[statement.name].append(path.relative_to(ROOT.resolve()).as_posix())
    assert files["Graph"] == ["compiler/graph/graph.py"]
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
