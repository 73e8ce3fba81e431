"""Output that appears whole or not at all, and never in place of a file of the user's."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from npulab.simulator.errors import InputError

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SIGNED_WITHIN = 1 << 16


@dataclass(frozen=True)
class FileKind:
    """A slip of the hand must cost nothing, so a file replaces only an earlier one of its kind, or an empty one."""

    name: str
    recognises: Callable[[Path], bool]

    def require_writable(self, target: Path) -> None:
        if target.is_dir():
            raise InputError(f"{target} is a folder; name a file for the {self.name}")
        if target.exists() and not target.is_file():  # such as a pipe or the null device, which a rename would destroy
            raise InputError(f"{target} is not a regular file; name a file for the {self.name}")
        if target.exists() and target.stat().st_size and not self.recognises(target):
            raise InputError(f"{target} is not a {self.name} that npulab wrote, so it is left alone; write elsewhere")
        require_access(target)

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        self.require_writable(target)
        with writing(target) as draft:
            yield draft


def signed(signature: str) -> Callable[[Path], bool]:
    """Recognises the files that have `signature` near their start."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            return signature.encode() in file.read(_SIGNED_WITHIN)

    return recognises


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` if all goes well."""
    with scratch_beside(target) as scratch:
        yield (draft := scratch / f"draft{target.suffix}")
        publish(draft, target)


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


def require_access(target: Path) -> None:
    """Find out before the long work, and not after it, that its result cannot be written."""
    with scratch_beside(target):
        pass


def require_folder(target: Path, purpose: str) -> None:
    if blocker := in_the_way(target):
        raise InputError(f"{blocker} is not a folder; name a folder for the {purpose}")
    require_access(target)


def in_the_way(folder: Path) -> Path | None:
    """What keeps `folder` from being one."""
    return next((path for path in (folder, *folder.parents) if os.path.lexists(path) and not path.is_dir()), None)


def publish(finished: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    finished.replace(target)


def exchange(folder: Path, old: Sequence[str], draft: Path, new: Sequence[str]) -> None:
    """Take the `old` files out of `folder`, and then move the `new` ones in from `draft`, each in the order given.

    So no reader sees a mix. A failure or Ctrl-C undoes every move.
    """
    if not folder.exists():
        publish(draft, folder)
        return
    aside = draft.with_name("earlier")
    moves = [(folder / name, aside / name) for name in old] + [(draft / name, folder / name) for name in new]
    with ExitStack() as undo:
        for source, target in moves:
            undo.callback(_put_back, source, target)
            publish(source, target)
        undo.pop_all()


def _put_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        target.replace(source)
