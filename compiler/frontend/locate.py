"""Finds the file that a MODEL argument names."""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from npulab.compiler.frontend.onnx.files import external_files, is_beside, is_onnx, read_onnx
from npulab.simulator.errors import InputError, printable

HUB_PREFIX = "hf://"
_REVISION = r"refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+"
"""A revision in an address. Any other slash in a revision is written %2F."""
_ADDRESS = re.compile(rf"{HUB_PREFIX}(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>{_REVISION}))?/(?P<path>.+)")
_REPOSITORY = re.compile(rf"{HUB_PREFIX}(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>{_REVISION}))?/?")
_HUB_PAGE = re.compile(rf"https?://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/({_REVISION})/([^?]+).*")


@dataclass(frozen=True)
class Repository:
    """A repository on the Hub, whose files are downloaded as they are asked for."""

    path: str
    revision: str

    @property
    def name(self) -> str:
        return self.path.partition("/")[2]

    def find(self, file: str) -> Path | None:
        """The file of that name, or None if there is none. Offline, the cache stands for the repository."""
        from huggingface_hub import constants, errors

        absent = errors.EntryNotFoundError if constants.HF_HUB_OFFLINE else errors.RemoteEntryNotFoundError
        with suppress(absent):
            return _fetch(self.path, self.revision, file, passing=absent)
        return None


def hub_repository(model: str | PathLike[str]) -> Repository | None:
    """The repository that `hf://OWNER/REPO[@REVISION]` names, if `model` is such an address."""
    address = _REPOSITORY.fullmatch(model) if isinstance(model, str) else None
    return Repository(address["repository"], unquote(address["revision"] or "")) if address else None


def locate(model: str | PathLike[str]) -> Path:
    """Return a local file's path, or that of `hf://OWNER/REPO[@REVISION]/PATH` in the Hub's cache, once downloaded."""
    if isinstance(model, str) and model.startswith(HUB_PREFIX):
        return _download(model)
    if isinstance(model, str) and re.match("https?://", model):
        remedy = "download the file, and name that"
        if page := _HUB_PAGE.fullmatch(model):
            remedy = f"write {HUB_PREFIX}{page[1]}{'' if page[2] == 'main' else f'@{page[2]}'}/{page[3]}"
        raise InputError(f"{model} is a web address; {remedy}")
    path = Path(model)
    if path.is_dir():
        raise InputError(f"{path} is a folder with no config.json; name a model file, or a language model's folder")
    if not path.exists():
        raise InputError(f"{path} does not exist; name a model file, or hf://OWNER/REPO/PATH")
    return path


def model_name(model: str | PathLike[str]) -> str:
    """Return the file's name, or its repository's if the file is called just "model"."""
    path = Path(model)
    address = _ADDRESS.fullmatch(str(model))
    return address["repository"].partition("/")[2] if address and path.stem == "model" else printable(path.stem)


def _download(url: str) -> Path:
    """Download a file and the external data that belongs beside it, and return the file's path."""
    if not (address := _ADDRESS.fullmatch(url)):
        raise InputError(f"{url} names no file; write hf://OWNER/REPO/PATH, or hf://OWNER/REPO@REVISION/PATH")
    repository, revision, name = address["repository"], unquote(address["revision"] or ""), address["path"]
    path = _fetch(repository, revision, name)
    if name.lower().endswith(".onnx") or is_onnx(path):
        for location in filter(is_beside, external_files(read_onnx(path).model)):  # the importer refuses the others
            _fetch(repository, revision, posixpath.normpath(posixpath.join(posixpath.dirname(name), location)))
    return path


def _fetch(repository: str, revision: str, name: str, passing: type[Exception] | tuple[()] = ()) -> Path:
    from huggingface_hub import hf_hub_download

    pinned: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        return Path(hf_hub_download(repository, name, **pinned))
    except passing:
        raise
    except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
        url = f"{HUB_PREFIX}{repository}{f'@{revision}' if revision else ''}/{name}"
        raise InputError(f"cannot download {url}: {_cause(error, repository, revision)}") from None


def _cause(error: BaseException, repository: str, revision: str) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
    match cause := (is_uncached and error.__cause__) or error:
        case errors.GatedRepoError():
            return f"the repository is gated\n  ask for access at https://huggingface.co/{repository}, and {log_in}"
        case errors.RepositoryNotFoundError():
            return f"there is no such repository, or it is private\n  check the owner and the name, or {log_in}"
        case errors.RevisionNotFoundError():
            return f"the repository has no branch, tag or commit {revision or 'main'!r}"
    reason = next(filter(None, str(cause).splitlines()), type(cause).__name__)
    if is_uncached:
        return f"it is not in the cache, and the Hub did not give it\n  {reason}"
    return f"{reason}\n  check the owner, repository and path"
