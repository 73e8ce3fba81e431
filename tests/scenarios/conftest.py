from functools import partial

import pytest

from tests.support.builds import STREAM_POLICIES
from tests.support.proofs import prove


@pytest.fixture(params=STREAM_POLICIES)
def streams(request):
    """A test that suits only some policies narrows this with `pytest.mark.parametrize("streams", ...)`."""
    return request.param


@pytest.fixture
def proven(streams, tmp_path):
    """`prove` under each stream policy."""
    return partial(prove, folder=tmp_path, streams=streams)
