"""The Hub's own client on a cache that is laid out by hand, with no network."""

import hashlib
import os
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import constants, errors

import npulab
from npulab.compiler.frontend.locate import locate, model_name
from npulab.compiler.frontend.onnx.files import external_files
from tests.support.onnx_models import onnx_model

X = {"x": np.float32([1, 2]), "c": np.array(True)}


def branching(weight):
    """One weight lies in the graph, and another in a branch."""
    branches = "then_branch = t () => (float[2] a) { a = Add(s, v) }, else_branch = e () => (float[2] b) { b = Neg(s) }"
    text = f"g (float[2] x, bool c) => (float[2] y) {{ s = Add(x, w) y = If(c) <{branches}> }}"
    model = onnx_model(text, w=np.float32([weight] * 2))
    model.graph.node[1].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(np.float32([100, 200]), "v"))
    return model


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a revision of acme/tiny in the cache. The files named in `shared` lie in the store of all repositories."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache := tmp_path / "hub"))
    download = huggingface_hub.hf_hub_download
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *at, **by: download(*at, **by, local_files_only=True)
    )
    repository = cache / "models--acme--tiny"

    def link(path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))

    def store(revision, weight, shared=()):
        commit = hashlib.sha1(revision.encode()).hexdigest()
        (ref := repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)
        (saved := tmp_path / commit / "onnx").joinpath("data").mkdir(parents=True)
        external = {"save_as_external_data": True, "location": "data/w.bin", "size_threshold": 0}
        onnx.save(branching(weight), saved / "model.onnx", **external)
        for name in ("model.onnx", "data/w.bin"):
            digest = hashlib.sha256(commit.encode() + name.encode()).hexdigest()
            blob = repository / "blobs" / digest
            (kept := cache / "blobs" / digest[:2] / digest if name in shared else blob).parent.mkdir(0o777, True, True)
            (saved / name).rename(kept)
            if kept != blob:
                link(blob, kept)
            link(repository / "snapshots" / commit / "onnx" / name, blob)
        return repository / "snapshots" / commit / "onnx" / "model.onnx"

    return store


@pytest.mark.parametrize("shared", [(), ["model.onnx"], ["data/w.bin"], ["model.onnx", "data/w.bin"]], ids=str)
def test_external_data_is_found_wherever_the_cache_keeps_its_blobs(cached, shared):
    path = cached("main", 10, shared)
    for model in ("hf://acme/tiny/onnx/model.onnx", path):
        assert npulab.run(model, X).outputs["y"].tolist() == [111, 212]


def test_a_link_out_of_the_cache_is_still_refused(cached, tmp_path):
    data = cached("main", 10).parent / "data/w.bin"
    data.resolve().rename(tmp_path / "elsewhere")
    data.unlink()
    data.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(npulab.InputError, match="outside the model's folder"):
        npulab.compile("hf://acme/tiny/onnx/model.onnx")


@pytest.mark.parametrize(
    ("revision", "spelt"),
    [("v1.0", "v1.0"), ("refs/pr/7", "refs/pr/7"), ("a/b", "a%2Fb"), ("v2", hashlib.sha1(b"v2").hexdigest())],
)
def test_a_revision_picks_the_model_and_its_data(cached, revision, spelt):
    cached("main", 10)
    cached(revision, 20)
    assert npulab.run(url := f"hf://acme/tiny@{spelt}/onnx/model.onnx", X).outputs["y"].tolist() == [121, 222]
    assert model_name(url) == "tiny"


def test_a_page_of_the_hub_is_answered_with_its_address():
    with pytest.raises(npulab.InputError, match=r"write hf://acme/tiny@v1/onnx/model\.onnx$"):
        locate("https://huggingface.co/acme/tiny/blob/v1/onnx/model.onnx?download=true")


def test_a_file_that_is_not_cached_is_named_when_the_hub_is_out_of_reach(cached):
    cached("main", 10).parent.joinpath("data/w.bin").unlink()
    with pytest.raises(npulab.InputError, match=r"hf://acme/tiny/onnx/data/w\.bin: it is not in the cache"):
        locate("hf://acme/tiny/onnx/model.onnx")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated\n  ask for access at https://huggingface.co/acme/tiny, and log in"),
        (errors.RepositoryNotFoundError, "no such repository, or it is private"),
        (errors.RevisionNotFoundError, "no branch, tag or commit 'v9'"),
    ],
)
def test_a_refusal_of_the_hub_is_explained(monkeypatch, kind, message):
    refusal = kind("403 Client Error", response=Mock(headers={}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=refusal))
    with pytest.raises(npulab.InputError, match=message):
        locate("hf://acme/tiny@v9/model.onnx")


def test_the_data_of_a_sparse_weight_is_downloaded_too():
    model = branching(1)
    values = model.graph.sparse_initializer.add().values
    values.CopyFrom(onnx.numpy_helper.from_array(np.float32([1]), "sparse"))
    onnx.external_data_helper.set_external_data(values, str(Path("data/sparse.bin")))
    assert external_files(model) == ["data/sparse.bin"]
