"""Writing a fitted device as a file that extends another."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from npulab.compiler.files.delivery import FileKind, OutputFiles, Ownership
from npulab.compiler.files.seals import IN_A_COMMENT
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import Device, FitErrors, load_device
from npulab.simulator.hardware.devices import locate, shipped_name
from npulab.simulator.hardware.factors import ALL, FactorTable

MARKER = "# `npulab calibrate` writes all that follows."
_UNTOUCHED_HEAD = re.compile(rf"format = .*\s+name = .*\s+extends = .*\s+{re.escape(MARKER)}".encode())
_FITTED = FileKind("fitted device", lambda out: bool(_UNTOUCHED_HEAD.match(out.read_bytes())), IN_A_COMMENT)


def fitted_device(base: str, out: Path) -> OutputFiles:
    """The file that a fit goes to. In the device's own, it goes below the user's part, and the old fit is kept."""
    output = _FITTED.at(out)
    if not is_own_file(base, out):
        return output
    return replace(
        output,
        seal=output.seal if set(output.ownership().values()) == {Ownership.OURS} else None,
        proves=lambda file: MARKER.encode() not in file.read_bytes(),
        resembles=Path.is_file,
        revises=True,
    )


def device_text(device: Device, base: str, out: Path) -> str:
    """What `device` changes in `base`, for the file `out`. In the file of `base`, that follows the user's part."""
    if is_own_file(base, out):
        try:
            head = out.read_text(encoding="utf-8-sig").partition(MARKER)[0].rstrip()
        except UnicodeDecodeError:  # a guess at the encoding could garble the user's comments for good
            raise InputError(f"{out} is not in UTF-8, so a fit cannot rewrite it; name another file to write") from None
        stated = tomllib.loads(head)
        if clashes := sorted(stated.keys() & {"accuracy", "kernel_factors", "collective_factors"}):
            raise InputError(f"{out} sets {clashes[0]} itself, which a fit would replace; name another file to write")
        extends = stated.get("extends")
        parent = load_device(locate(extends, out.parent)) if extends else None
    else:
        extends = shipped_name(base) or _relative_path(Path(base), out.parent)
        head = f"format = {device.format}\nname = {_quoted(device.name)}\nextends = {_quoted(extends)}"
        parent = load_device(base)
    lines = [
        *(head, "", MARKER),
        *_accuracy(device, parent.accuracy if parent else FitErrors()),
        *_factors("collective_factors", device.collective_factors, parent.collective_factors if parent else {}),
        *_factors("kernel_factors", device.kernel_factors, parent.kernel_factors if parent else {}),
    ]
    return "\n".join(lines) + "\n"


def _relative_path(base: Path, folder: Path) -> str:
    """The path from `folder` to `base`, for `extends`. From a link, `..` leads to the parent of its target."""
    path = Path(os.path.relpath(base.parent.resolve() / base.name, folder.resolve())).as_posix()
    if re.search("[\ud800-\udfff]", path):
        raise InputError(f"a device file is UTF-8, so it cannot say that it extends {path}; rename that")
    return f"./{path}" if shipped_name(path) else path


def is_own_file(base: str, out: Path) -> bool:
    return out.exists() and out.samefile(locate(base, Path()))


def _accuracy(device: Device, inherited: FitErrors) -> Iterator[str]:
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
    return re.sub("[\x7f-\x9f]", lambda control: rf"\u{ord(control[0]):04x}", json.dumps(text, ensure_ascii=False))
