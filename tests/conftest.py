import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from npulab.cli import main

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=20_000)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["npulab", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return Finished(exited.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def shared(request):
    """Finds a file of the measurements and reference cases, which are kept beside the repository and not in it."""

    def find(name):
        path = Path(os.environ.get("NPULAB_SHARED", request.config.rootpath.parent / "shared")) / name
        if not path.exists():
            pytest.skip(f"{path} is absent: its licence keeps it out of the repository")
        return path

    return find
