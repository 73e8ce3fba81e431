import functools

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(scope="package", autouse=True)
def one_registry():
    """The exporter lists its translations again for each export, which takes longer than the export itself."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()
