"""The pytest plugin: the `expect` fixture, and the flag that updates schedule snapshots.

pytest loads this module in every project that has npulab installed, so it imports the rest only on use.
"""

import hashlib
import re
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from npulab.testing.flags import UPDATE_FLAG

if TYPE_CHECKING:
    from npulab.testing.expectations import Expectations

_LONGEST_STEM = 120
_UPDATED = pytest.StashKey[list[Path]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("npulab").addoption(
        UPDATE_FLAG, action="store_true", help="Write schedule snapshots in place of comparing with them."
    )


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    for path in config.stash.get(_UPDATED, []):
        terminalreporter.write_line(f"npulab wrote {path}")


@pytest.fixture
def expect(request: pytest.FixtureRequest) -> Callable[..., "Expectations"]:
    """`expect(run)` gives assertions that chain. A test with several snapshots tells them apart by `name`."""
    from npulab.api.runs import Run
    from npulab.testing.expectations import Expectations

    config = request.config
    on_update = config.stash.setdefault(_UPDATED, []).append if config.getoption(UPDATE_FLAG) else None

    def about(run: Run | str | PathLike[str], name: str = "") -> Expectations:
        loaded = Run.load(run) if isinstance(run, str | PathLike) else run
        test = request.node.nodeid.partition("::")[2].replace("::", ".")
        stem = _file_name(f"{test}.{name}" if name else test)
        return Expectations(
            loaded, request.path.parent / "schedules" / request.path.stem / f"{stem}.schedule", on_update
        )

    return about


def _file_name(test: str) -> str:
    """A file name for a test. If characters are replaced or cut, a hash keeps it apart from like names."""
    safe = re.sub(r"[^\w.,=+\[\]-]", "_", test)[:_LONGEST_STEM]
    return safe if safe == test else f"{safe}-{hashlib.sha256(test.encode()).hexdigest()[:8]}"
