"""How many examples a costly property gets."""

from hypothesis import settings


def examples(count):
    """Hypothesis's settings for `count` examples in `make test`, and as many times more as another profile asks for."""
    return settings(max_examples=count * settings().max_examples // settings.get_profile("seeded").max_examples)
