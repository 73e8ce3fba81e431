"""Puts an export in a folder that may hold an earlier one, and the user's own files too.

A receipt lists what an export wrote, with digests. Only a file that still matches it is ever replaced or removed.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from npulab.compiler.atomic import exchange, in_the_way, require_folder, scratch_beside
from npulab.profiling.export.files import files_in
from npulab.simulator.errors import InputError, some

_RECEIPT = TypeAdapter(dict[str, str])


def deliver(write: Callable[[Path], None], out: Path, format: str) -> list[Path]:
    """Have `write` fill an empty folder, and move all of its files into `out`, or none."""
    receipt = f".npulab-{format}-export"  # not `.json`: Holistic Trace Analysis takes every such file for a trace
    try:
        require_folder(out, "export")
        earlier = _earlier_export(out, receipt)
        with scratch_beside(out) as scratch:
            draft = scratch / "new"
            draft.mkdir()
            write(draft)
            names = files_in(draft)
            digests = {name: _digest(draft / name) for name in names}
            (draft / receipt).write_text(json.dumps(digests, indent=2) + "\n", encoding="utf-8")
            _refuse_to_overwrite(out, set(names).difference(earlier))
            try:
                exchange(out, earlier, draft, [receipt, *names])
            finally:
                _remove_empty_folders(out, [*earlier, *names])
    except OSError as error:
        raise InputError(f"cannot write the export in {out}: {error.strerror}") from None
    return [out / name for name in names]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _earlier_export(out: Path, receipt: str) -> list[str]:
    """The files that are left of it, with its receipt."""
    if not (out / receipt).exists():
        return []
    damaged = InputError(f"{out / receipt} is damaged; delete it and the export that it lists, or name another folder")
    try:
        digests = _RECEIPT.validate_json((out / receipt).read_bytes())
    except ValidationError:
        raise damaged from None
    if any(Path(name).anchor or ".." in Path(name).parts for name in digests):
        raise damaged
    left = [name for name in digests if (out / name).is_file()]
    if changed := [name for name in left if _digest(out / name) != digests[name]]:
        raise InputError(
            f"{some(changed)} in {out} changed after the last export, and would be lost; "
            "move that away, or name another folder"
        )
    return [*left, receipt]


def _refuse_to_overwrite(out: Path, names: Iterable[str]) -> None:
    places = (out / name for name in names)
    obstacles = {path if os.path.lexists(path) else in_the_way(path.parent) for path in places}
    if taken := sorted(path.relative_to(out) for path in obstacles if path):
        raise InputError(f"{out} has its own {some(taken)}, which the export would overwrite; name another folder")


def _remove_empty_folders(out: Path, names: Iterable[str]) -> None:
    for folder in sorted({folder for name in names for folder in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # something is still in it
            (out / folder).rmdir()
