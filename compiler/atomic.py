"""Output that appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A temporary folder in or near `target`, so on its file system, where a rename is atomic."""
    home = target if target.is_dir() else next(parent for parent in target.absolute().parents if parent.exists())
    with tempfile.TemporaryDirectory(prefix=".npulab-", dir=home) as folder:
        yield Path(folder)


def publish(finished: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    finished.replace(target)
