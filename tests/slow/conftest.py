import pytest


def pytest_ignore_collect(collection_path, config):
    """These files import TensorFlow to list their cases, which would cost the quick suites seconds."""
    is_quick = config.option.markexpr in ("not slow", "smoke")
    return (is_quick and collection_path.name.startswith("test_tensorflow_")) or None


@pytest.fixture(scope="session")
def minilm():
    """Its address. The Hub's own client fetches it first, so that an outage skips a test and a fault of ours fails."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the Hugging Face Hub did not give MiniLM: {error}")
    return "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
