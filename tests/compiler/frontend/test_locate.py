"""Model arguments: paths, and hf:// addresses against a stand-in for the Hub."""

import huggingface_hub
import numpy as np
import onnx
import pytest

import npulab
from npulab.compiler.frontend.locate import locate, model_name
from tests.support.onnx_models import onnx_model

URL = "hf://acme/tiny/onnx/model.onnx"
X = {"x": np.float32([1, 2])}


def model():
    return onnx_model("g(float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float32([10, 20]))


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder that acme/tiny serves as onnx/. A download is a link to a blob, as in the real cache."""
    hub, blobs, snapshot = tmp_path / "hub", tmp_path / "blobs", tmp_path / "snapshot"
    for folder in (hub / "acme/tiny/onnx", blobs, snapshot / "onnx"):
        folder.mkdir(parents=True)

    def download(repository, name):
        if not (hub / repository / name).exists():
            raise OSError("404 Client Error\nand a page of detail")
        blob = blobs / name.encode().hex()
        blob.write_bytes((hub / repository / name).read_bytes())
        (snapshot / name).symlink_to(blob)
        return str(snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return hub / "acme/tiny/onnx"


@pytest.mark.parametrize("external", [False, True], ids=["one file", "external data"])
def test_a_model_on_the_hub_is_downloaded_with_all_its_weights(published, external):
    onnx.save(model(), published / "model.onnx", save_as_external_data=external, location="data", size_threshold=0)
    assert npulab.run(URL, X).outputs["y"].tolist() == [11, 22]


def test_a_failed_download_gives_the_address_and_one_line_of_the_cause(published):
    with pytest.raises(npulab.InputError, match=f"cannot download {URL}: 404 Client Error\n  check the owner"):
        locate(URL)


@pytest.mark.parametrize("url", ["hf://acme", "hf://acme/tiny", "hf://acme/tiny/", "hf:///tiny/model.onnx"])
def test_an_address_must_name_a_file(published, url):
    with pytest.raises(npulab.InputError, match="write hf://OWNER/REPO/PATH"):
        locate(url)


@pytest.mark.parametrize(("name", "reason"), [("absent.onnx", "does not exist"), (".", "is a folder")])
def test_a_path_must_name_a_file(tmp_path, name, reason):
    with pytest.raises(npulab.InputError, match=reason):
        locate(tmp_path / name)


@pytest.mark.parametrize(
    ("argument", "name"),
    [(URL, "tiny"), ("hf://acme/tiny/encoder.onnx", "encoder"), ("nets/resnet.onnx", "resnet")],
)
def test_a_model_is_named_after_its_file_or_else_its_repository(argument, name):
    assert model_name(argument) == name
