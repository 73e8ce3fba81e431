"""What a user may tell the builder about particular nodes and tensors: a TOML file, or a dict of the same shape."""

import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from npulab.compiler.directives.memory import MemoryDirectives
from npulab.compiler.directives.section import Section
from npulab.compiler.directives.streams import StreamDirectives
from npulab.simulator.errors import InputError, describe_invalid


class Directives(Section):
    streams: StreamDirectives = StreamDirectives()
    memory: MemoryDirectives = MemoryDirectives()


def read_directives(given: Directives | Mapping[str, Any] | str | PathLike[str]) -> Directives:
    is_file = isinstance(given, str | PathLike)
    try:
        table = (
            tomllib.loads(Path(given).read_text(encoding="utf-8-sig")) if isinstance(given, str | PathLike) else given
        )
        return Directives.model_validate(table)
    except ValidationError as error:
        raise InputError(f"the directives{f' in {given}' * is_file} are wrong: {describe_invalid(error)}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the directives in {given} as TOML in UTF-8: {error}") from None
