"""Output that appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npulab.simulator.errors import InputError


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A temporary folder in or near `target`, so on its file system, where a rename is atomic."""
    home = target if target.is_dir() else next(parent for parent in target.absolute().parents if parent.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".npulab-", dir=home)
    except OSError as error:  # its own text would name the temporary folder
        raise InputError(f"cannot write {target} in {home}: {error.strerror}; name another place") from None
    with scratch as folder:
        yield Path(folder)


def require_room(target: Path) -> None:
    """Find out before the long work, and not after it, that its result cannot be written."""
    with scratch_beside(target):
        pass


def publish(finished: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    finished.replace(target)
