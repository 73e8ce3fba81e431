"""The one way in which npulab writes a user's folder, and the rule for what it may replace there.

It replaces only a file that it can show it wrote, as it still is: by a digest in the file or, where the format has no
room for one, in a receipt beside it. A file that only looks like its own is moved to `earlier-N`. Any other is in the
way, and so is any file that the command reads.
"""

import filecmp
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from pathlib import Path
from typing import TypeAlias

from pydantic import TypeAdapter

from npulab.compiler.files.atomic import in_the_way, locked, move_all, publish, scratch_beside
from npulab.compiler.files.seals import Seal
from npulab.simulator.errors import InputError, printable, some
from npulab.simulator.reading import require_unread

_RECEIPT = TypeAdapter(dict[str, str])
_SIGNED_WITHIN = 1 << 16
Test: TypeAlias = Callable[[Path], bool]


def never(_: Path) -> bool:
    return False


def signed(signature: str) -> Test:
    """A test for files that have `signature` near their start."""

    def is_signed(path: Path) -> bool:
        with path.open("rb") as file:
            return signature.encode() in file.read(_SIGNED_WITHIN)

    return is_signed


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


class Ownership(Enum):
    OURS = auto()
    UNPROVEN = auto()
    CHANGED = auto()
    FOREIGN = auto()


@dataclass(frozen=True, eq=False)
class OutputFiles:
    """Files in one folder that come and go together. They take the place of all that their receipt lists."""

    purpose: str
    folder: Path
    names: Sequence[str] = ()
    """The files that are known before the work. They arrive in this order, after any others, and leave in reverse."""
    receipt: str | None = None
    seal: Seal | None = None
    proves: Test = never
    """A test for files that hold a proof of their own, or nothing to lose."""
    resembles: Test = never
    """A test for files that look like ours but have no proof, such as those that lost their receipt."""
    is_worth_keeping: Test = never
    """A test of the draft: whether the earlier files must be kept even if they are ours."""
    derived: Sequence["OutputFiles"] = ()
    """What was made from the earlier files, and goes with them if it is ours."""
    revises: bool = False
    """Whether the user has asked for a file to be read and written again."""
    title: Path | None = None
    """What the user called it, if not the folder."""

    def require_writable(self) -> None:
        """Find out before the long work, and not after it, that its result cannot be written."""
        with self._scratch():
            self._earlier(self.names)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """An empty folder, whose files move into place if all goes well."""
        with self._scratch() as scratch:
            (draft := scratch / self.purpose).mkdir()
            yield draft
            try:
                self._deliver(draft)
            except OSError as error:
                raise InputError(f"cannot write {self.title or self.folder}: {error.strerror}") from None

    def ownership(self, names: Iterable[str] = ()) -> dict[str, Ownership]:
        """Who wrote each file that exists, among the output's own names, those in its receipt and `names`."""
        recorded = self._recorded()
        places = (self.folder / name for name in (*recorded, *names, *self.names))
        present = (path if os.path.lexists(path) else in_the_way(path.parent) for path in places)
        taken = dict.fromkeys(path.relative_to(self.folder).as_posix() for path in present if path)
        return {name: self._owner(self.folder / name, recorded.get(name)) for name in self._in_order(taken)}

    def _owner(self, path: Path, recorded: str | None) -> Ownership:
        if path.is_symlink() or not path.is_file():
            return Ownership.FOREIGN
        if self.proves(path):
            return Ownership.OURS
        is_intact = digest_of(path) == recorded if recorded else self.seal and self.seal.holds(path, self.purpose)
        if is_intact is None or self.revises:
            return Ownership.UNPROVEN if self.resembles(path) else Ownership.FOREIGN
        return Ownership.OURS if is_intact else Ownership.CHANGED

    def _recorded(self) -> dict[str, str]:
        if not (self.receipt and (path := self.folder / self.receipt).exists()):
            return {}
        with suppress(ValueError):  # pydantic's own JSON parser would refuse a file name that is not UTF-8
            digests = _RECEIPT.validate_python(json.loads(path.read_bytes()))
            if not any(Path(name).anchor or ".." in Path(name).parts for name in digests):
                return digests
        raise InputError(f"{path} is damaged; delete it and the {self.purpose} that it lists, or write elsewhere")

    def _in_order(self, names: Iterable[str]) -> list[str]:
        positions = {name: position for position, name in enumerate(self.names)}
        return sorted(names, key=lambda name: positions.get(name, -1))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        if blocker := in_the_way(self.folder):
            if self.title:
                raise InputError(f"cannot write {self.title}: {blocker} is not a folder; name another place")
            raise InputError(f"{blocker} is not a folder; name a folder for the {self.purpose}")
        with scratch_beside(self.title or self.folder) as scratch:
            yield scratch

    def _earlier(self, new: Iterable[str]) -> dict[str, Ownership]:
        """The files that must make room, if they all may."""
        found = self.ownership(new)
        if foreign := [name for name, ownership in found.items() if ownership is Ownership.FOREIGN]:
            raise self._not_ours(foreign)
        if changed := [name for name, ownership in found.items() if ownership is Ownership.CHANGED]:
            raise InputError(
                f"{some(changed)} in {self.folder.absolute()} changed after the last {self.purpose} was written, and "
                "would be lost; move that away, or write elsewhere"
            )
        for name in () if self.revises else found:
            require_unread(self.folder / name)
        return found

    def _not_ours(self, names: Sequence[str]) -> InputError:
        if self.title:
            path = self.folder / names[0]
            what = "is a link" if path.is_symlink() else f"is not a {self.purpose} that npulab wrote"
            return InputError(f"{path} {what}, so it is left alone; write elsewhere")
        return InputError(
            f"{self.folder} has its own {some(names)}, which the {self.purpose} would overwrite; name another folder"
        )

    def _deliver(self, draft: Path) -> None:
        new = self._in_order(files_in(draft))
        for name in new:
            if self.seal:
                self.seal.put_on(draft / name, self.purpose)
        if new == list(self.names) and all(_is_copy(self.folder / name, draft / name) for name in new):
            return
        if self.receipt:
            digests = {name: digest_of(draft / name) for name in new}
            (draft / self.receipt).write_text(json.dumps(digests, indent=2) + "\n", encoding="utf-8")
        if not self.folder.exists():
            with suppress(OSError):  # another process may be first
                publish(draft, self.folder)
                return
        with locked(self.folder):
            self._exchange(draft, [self.receipt, *new] if self.receipt else new, self._earlier(new))

    def _exchange(self, draft: Path, new: Sequence[str], earlier: Mapping[str, Ownership]) -> None:
        """Move the earlier files out and the new ones in.

        A receipt comes before its files and goes after them, so that no kill leaves one of ours unaccounted for.
        """
        leaving = {self: earlier}
        for each in self.derived:
            if (found := each.ownership()) and set(found.values()) <= {Ownership.OURS, Ownership.UNPROVEN}:
                leaving = {each: found, **leaving}
        is_unproven = any(Ownership.UNPROVEN in found.values() for found in leaving.values())
        is_kept = is_unproven or self.is_worth_keeping(draft)
        old = [
            name
            for output, found in leaving.items()
            for name in (*reversed(list(found)), output.receipt)
            if name and (self.folder / name).exists()
        ]
        if not is_kept and list(earlier) == new[-1:]:
            old.remove(new[-1])  # a lone file is replaced in one move, so that its readers never find it missing
        unused = (path for n in count(1) if not os.path.lexists(path := self.folder / f"earlier-{n}"))
        aside = next(unused) if is_kept else draft.parent / "earlier"
        moves = [(self.folder / name, aside / name) for name in old] + [(draft / n, self.folder / n) for n in new]
        try:
            move_all(moves)
        finally:
            _remove_empty_folders(self.folder, [*old, *new, *(f"{aside.name}/{name}" for name in old if is_kept)])
        if is_kept:
            logging.getLogger("npulab").warning(printable(f"the earlier {self.purpose} is kept in {aside}"))


@dataclass(frozen=True)
class FileKind:
    """An output of one file, which may also replace an empty one."""

    name: str
    resembles: Test = never
    seal: Seal | None = None
    proves: Test = never
    """A test for files that hold their own proof. With neither this nor a seal, each file gets a receipt."""

    def at(self, target: Path) -> OutputFiles:
        if target.is_dir():
            raise InputError(f"{target} is a folder; name a file for the {self.name}")
        if target.exists() and not target.is_file():  # such as a pipe or the null device, which a rename would destroy
            raise InputError(f"{target} is not a regular file; name a file for the {self.name}")

        def proves(path: Path) -> bool:
            return not path.stat().st_size or self.proves(path)

        receipt = None if self.seal or self.proves is not never else self.receipt(target)
        return OutputFiles(
            self.name, target.parent, [target.name], receipt, self.seal, proves, self.resembles, title=target
        )

    def receipt(self, target: Path) -> str:
        """The name of a file's receipt. Each file has its own, so that commands that write side by side share none."""
        return f".npulab.{hashlib.sha256(os.fsencode(f'{self.name}/{target.name}')).hexdigest()[:12]}"

    def require_writable(self, target: Path) -> None:
        self.at(target).require_writable()

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        """A path to write to, which becomes `target` if all goes well."""
        with self.at(target).drafting() as draft:
            yield draft / target.name


def _is_copy(path: Path, draft: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, draft, shallow=False)


def _remove_empty_folders(root: Path, names: Iterable[str]) -> None:
    for folder in sorted({folder for name in names for folder in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # something is still in it
            (root / folder).rmdir()
