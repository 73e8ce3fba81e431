"""Language models, built from their `config.json` with no framework and no tracing.

A `config` is read by the table of `families`, a `checkpoint` gives lazy weights, and one `decoder` makes the `graphs`.
"""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path

from npulab.compiler.frontend.language.checkpoint import Checkpoint, read_tensors
from npulab.compiler.frontend.language.config import read_config
from npulab.compiler.frontend.language.graphs import LanguageModel
from npulab.compiler.frontend.locate import hub_repository, locate
from npulab.simulator.errors import InputError, printable

CONFIG = "config.json"


def is_language_model(model: str | PathLike[str]) -> bool:
    """Whether `model` names a folder that `save_pretrained` wrote, a config alone, or a repository on the Hub."""
    return bool(hub_repository(model)) or str(model).lower().endswith(".json") or Path(model, CONFIG).is_file()


def read_language_model(model: str | PathLike[str], *, download_weights: bool = True) -> LanguageModel:
    path = Path(model)
    find: Callable[[str], Path | None]
    if repository := hub_repository(model):
        name, find = repository.name, repository.find
        if not (file := find(CONFIG)):
            raise InputError(f"found no {CONFIG} in {model}; for a model in one file, write hf://OWNER/REPO/PATH")
    elif path.is_dir():
        name, find, file = path.resolve().name, partial(_file_in, path), path / CONFIG
    else:
        name, find, file = path.resolve().parent.name if path.name == CONFIG else path.stem, _no_file, locate(model)
    config, name = read_config(file), printable(name)
    tensors = read_tensors(find) if download_weights or not repository else {}
    return LanguageModel(name, config, Checkpoint(name, tensors), find)


def _file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _no_file(name: str) -> None:
    return None
