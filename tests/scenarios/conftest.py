import pytest

from tests.support.builds import STREAM_POLICIES
from tests.support.proofs import prove


@pytest.fixture(params=STREAM_POLICIES)
def streams(request):
    """A test that suits only some policies narrows this with `pytest.mark.parametrize("streams", ...)`."""
    return request.param


@pytest.fixture
def proven(streams, tmp_path):
    """`prove` under each stream policy. What ONNX Runtime can judge is proven with every node dynamic as well."""

    def proven(source, reference=None, **options):
        options |= {"folder": tmp_path, "streams": streams}
        if reference is None and options.keys().isdisjoint(("directives", "dynamic_dims", "dynamic_batch_size")):
            prove(source, **options | {"static_ops": -1})
        return prove(source, reference, **options)

    return proven
