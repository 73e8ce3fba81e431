"""Finds the file that a MODEL argument names."""

import re
from os import PathLike
from pathlib import Path, PurePosixPath

from npulab.compiler.frontend.onnx.files import external_files, read_onnx
from npulab.simulator.errors import InputError

HUB_PREFIX = "hf://"
_HUB_PAGE = re.compile(r"https?://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/main/([^?]+).*")


def locate(model: str | PathLike[str]) -> Path:
    """A local file as it is, or `hf://OWNER/REPO/PATH` from the Hugging Face cache, downloaded if need be."""
    if isinstance(model, str) and model.startswith(HUB_PREFIX):
        return _download(model)
    if isinstance(model, str) and re.match("https?://", model):
        page = _HUB_PAGE.fullmatch(model)
        remedy = f"write {HUB_PREFIX}{page[1]}/{page[2]}" if page else "download the file, and name that"
        raise InputError(f"{model} is a web address; {remedy}")
    path = Path(model)
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a model file")
    if not path.exists():
        raise InputError(f"{path} does not exist; name a model file, or hf://OWNER/REPO/PATH")
    return path


def model_name(model: str | PathLike[str]) -> str:
    """The file's name, or its repository's if the file is called just "model"."""
    path = Path(model)
    return path.parts[2] if str(model).startswith(HUB_PREFIX) and path.stem == "model" else path.stem


def _download(url: str) -> Path:
    """The file, and the external data that belongs beside it."""
    parts = url.removeprefix(HUB_PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{url} names no file; write hf://OWNER/REPO/PATH")
    repository, name = "/".join(parts[:2]), PurePosixPath(parts[2])
    path = _fetch(repository, name)
    if name.suffix == ".onnx":
        for location in map(PurePosixPath, external_files(read_onnx(path).model)):
            if not location.is_absolute() and ".." not in location.parts:  # the importer refuses the others
                _fetch(repository, name.parent / location)
    return path


def _fetch(repository: str, name: PurePosixPath) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, str(name)))
    except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
        reason = next(filter(None, str(error).splitlines()), type(error).__name__)
        url = f"{HUB_PREFIX}{repository}/{name}"
        raise InputError(f"cannot download {url}: {reason}\n  check the owner, repository and path") from None
