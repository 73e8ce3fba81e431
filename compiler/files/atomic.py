"""Files that appear whole or not at all. What they may replace is decided in `delivery.py`."""

import errno
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from npulab.simulator.errors import InputError

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A temporary folder in or near `target`, so on its file system, where a rename is atomic."""
    home = target if target.is_dir() else next(parent for parent in target.absolute().parents if parent.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".npulab-", dir=home)
    except OSError as error:  # its own text would name the temporary folder
        raise InputError(f"cannot write {target} in {home}: {error.strerror}; name another place") from None
    try:
        with scratch as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno not in _NO_SPACE:
            raise
        raise InputError(f"cannot write {target}: {os.strerror(error.errno)}; nothing was changed") from None


def in_the_way(folder: Path) -> Path | None:
    """The file or broken link, at or above `folder`, that keeps it from being a folder."""
    return next((path for path in (folder, *folder.parents) if os.path.lexists(path) and not path.is_dir()), None)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a lock on `folder`, where its file system has locks, so that processes that write there take turns."""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def publish(finished: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    finished.replace(target)


def move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Move each source to its target, in order. A failure or Ctrl-C undoes every move."""
    with ExitStack() as undo:
        for source, target in moves:
            if not os.path.lexists(target):  # or there would be nothing to put in its place
                undo.callback(_put_back, source, target)
            publish(source, target)
        undo.pop_all()


def _put_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        target.replace(source)
