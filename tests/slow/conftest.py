def pytest_ignore_collect(collection_path, config):
    """These files import TensorFlow to list their cases, which would cost the default suite seconds."""
    return (config.option.markexpr == "not slow" and collection_path.name.startswith("test_tensorflow_")) or None
