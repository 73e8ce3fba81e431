"""The files that a command reads, noted so that it never writes over one. Every layer's readers call `reading`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from npulab.simulator.errors import InputError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

FileId: TypeAlias = tuple[int, int, int]
"""A file's identity under any spelling or link. It holds a time, as a later file may get the same inode."""


@dataclass
class FileUse:
    read: set[FileId] = field(default_factory=set)
    to_replace: dict[FileId, Path] = field(default_factory=dict)


_USE: ContextVar[FileUse | None] = ContextVar("file_use", default=None)


@contextmanager
def noting_reads(already: Iterable[FileId] = ()) -> Iterator[FileUse]:
    """Note the files that a command or a public function reads. Within another, it adds to that one's notes."""
    use = _USE.get() or FileUse()
    use.read.update(already)
    token = _USE.set(use)
    try:
        yield use
    finally:
        _USE.reset(token)


def reading(file: str | PathLike[str]) -> Path:
    """Note that `file` is read. If the command would replace it, that is said now and not after the work."""
    path = Path(file)
    if (use := _USE.get()) and path.is_file():
        use.read.add(own := _identity(path))
        if own in use.to_replace:
            raise _read_and_replaced(use.to_replace[own])
    return path


def read_text(file: str | PathLike[str]) -> str:
    """The text of a file that a user wrote, with plain line breaks."""
    return str(decode(reading(file).read_bytes(), file)).replace("\r\n", "\n").replace("\r", "\n")


def decode(content: bytes, file: str | PathLike[str]) -> "CharsetMatch":
    """The `content` of a user's `file` as text, in whichever encoding their editor saved it."""
    from charset_normalizer import from_bytes

    if (decoded := from_bytes(content).best()) is None:
        raise InputError(f"{file} is not text in any one encoding; save it in UTF-8")
    return decoded


def require_unread(path: Path) -> None:
    """Note that `path` is to be replaced, which the command must then not read, before or after."""
    if use := _USE.get():
        if (own := _identity(path)) in use.read:
            raise _read_and_replaced(path)
        use.to_replace[own] = path


def _identity(path: Path) -> FileId:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _read_and_replaced(path: Path) -> InputError:
    return InputError(f"{path} is read here, and writing the result would destroy it; write elsewhere")
