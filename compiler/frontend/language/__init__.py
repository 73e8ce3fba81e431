"""Language models, built from their `config.json` with no framework and no tracing.

A `config` is read by the table of `families`, a `checkpoint` gives lazy weights, and one `decoder` makes the `graphs`.
`tensor_parallel` says how ranks share it.
"""

from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path

from npulab.compiler.frontend.language.checkpoint import Checkpoint, holds_tensors, read_tensors
from npulab.compiler.frontend.language.config import read_config
from npulab.compiler.frontend.language.graphs import LanguageModel
from npulab.compiler.frontend.locate import hub_repository, locate
from npulab.simulator.errors import InputError, printable

CONFIG = "config.json"


def is_language_model(model: str | PathLike[str]) -> bool:
    """Whether `model` names a folder that `save_pretrained` wrote, a file of it, or a repository on the Hub."""
    path = Path(model)
    folder = path.parent if _is_tensor_file(path) else path
    return bool(hub_repository(model)) or path.suffix.lower() == ".json" or (folder / CONFIG).is_file()


def read_language_model(model: str | PathLike[str], *, needs_weights: bool = True) -> LanguageModel:
    """Open a language model. Without `needs_weights`, none are downloaded, and a folder may lack them."""
    path = Path(model)
    find: Callable[[str], Path | None]
    if repository := hub_repository(model):
        name, find = repository.name, repository.find
        if not (file := find(CONFIG)):
            raise InputError(f"found no {CONFIG} in {model}; for a model in one file, write hf://OWNER/REPO/PATH")
    elif path.is_dir():
        name, find, file = path.resolve().name, partial(_file_in, path), path / CONFIG
    elif _is_tensor_file(path):
        raise InputError(f"{path} holds only a language model's weights; name its folder, {str(path.parent)!r}")
    else:
        name, find, file = path.resolve().parent.name if path.name == CONFIG else path.stem, _no_file, locate(model)
    config, name = read_config(file), printable(name)
    tensors = read_tensors(find) if needs_weights or holds_tensors(path) else {}
    return LanguageModel(name, config, Checkpoint(name, tensors), find, is_config_alone=find is _no_file)


def _is_tensor_file(path: Path) -> bool:
    return path.suffix == ".safetensors" and path.is_file()


def _file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _no_file(name: str) -> None:
    return None
