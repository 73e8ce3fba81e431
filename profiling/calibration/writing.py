"""Writing a fitted device as a file that extends another."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from npulab.compiler.atomic import FileKind, writing
from npulab.simulator.device import Accuracy, Device, load_device
from npulab.simulator.devices import locate, shipped_name
from npulab.simulator.errors import InputError
from npulab.simulator.factors import ALL, FactorTable

MARKER = "# `npulab calibrate` writes all that follows."
_UNTOUCHED_HEAD = re.compile(rf"format = .*\s+name = .*\s+extends = .*\s+{re.escape(MARKER)}".encode())


def fitted_device(base: str) -> FileKind:
    """A fit replaces an earlier one, or the fitted part of the device's own file, but no figure of the user's."""
    return FileKind(
        "fitted device", lambda out: is_own_file(base, out) or bool(_UNTOUCHED_HEAD.match(out.read_bytes()))
    )


def write_device(device: Device, base: str, out: Path) -> None:
    """Write what `device` changes in `base`. If `out` is the file of `base`, its fitted part is replaced."""
    if is_own_file(base, out):
        head = out.read_text(encoding="utf-8-sig").partition(MARKER)[0].rstrip()
        stated = tomllib.loads(head)
        if clashes := sorted(stated.keys() & {"accuracy", "kernel_factors", "collective_factors"}):
            raise InputError(f"{out} sets {clashes[0]} itself, which a fit would replace; name another file to write")
        extends = stated.get("extends")
        parent = load_device(locate(extends, out.parent)) if extends else None
    else:
        extends = shipped_name(base) or Path(os.path.relpath(base, out.parent)).as_posix()
        head = f"format = {device.format}\nname = {_quoted(device.name)}\nextends = {_quoted(extends)}"
        parent = load_device(base)
    lines = [
        *(head, "", MARKER),
        *_accuracy(device, parent.accuracy if parent else Accuracy()),
        *_factors("collective_factors", device.collective_factors, parent.collective_factors if parent else {}),
        *_factors("kernel_factors", device.kernel_factors, parent.kernel_factors if parent else {}),
    ]
    with writing(out) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")


def is_own_file(base: str, out: Path) -> bool:
    return out.exists() and out.samefile(locate(base, Path()))


def _accuracy(device: Device, inherited: Accuracy) -> Iterator[str]:
    own, checksums = device.accuracy, ", ".join(f'{key} = "{each}"' for key, each in device.checksums().items())
    yield "\n[accuracy]"
    yield f"measured_on = {_quoted(own.measured_on)}  # fitted"
    if own.uncalibrated_error != inherited.uncalibrated_error:
        yield f"uncalibrated_error = {own.uncalibrated_error:g}  # assumed"
    if own.errors:
        yield f"errors = {_inline(own.errors)}  # fitted: on measurements that were held out"
    yield f"checksums = {{ {checksums} }}  # fitted: of the figures that the errors hold for"


def _factors(section: str, own: FactorTable, inherited: FactorTable) -> Iterator[str]:
    lines = []
    for key in sorted(own.keys() | inherited.keys(), key=lambda key: (key != ALL, key)):
        before = inherited.get(key, {})
        after = dict.fromkeys(before, 1.0) | own.get(key, {})
        if changed := {name: factor for name, factor in after.items() if factor != before.get(name, 1)}:
            lines.append(f"{_quoted(key) if '/' in key else key} = {_inline(changed)}")
    if lines:
        yield f"\n[{section}]  # fitted"
        yield from lines


def _inline(figures: Mapping[str, float]) -> str:
    return "{ " + ", ".join(f"{name} = {figure:g}" for name, figure in sorted(figures.items())) + " }"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
