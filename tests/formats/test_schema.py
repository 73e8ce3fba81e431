"""The keys of a compiled model's file do not follow the classes in memory."""

from dataclasses import dataclass

import pytest
from pydantic import TypeAdapter
from pydantic_core import SchemaSerializer, SchemaValidator

from npulab.compiler.model.schema import with_keys


@dataclass
class Inner:
    renamed: int = 0


@dataclass
class Outer:
    parts: tuple[Inner | None, ...]


def schema(inner):
    return with_keys(TypeAdapter(Outer).core_schema, {"Outer": "parts", **inner})


def test_a_renamed_field_is_read_and_written_under_its_first_key():
    keyed, text, value = schema({"Inner": "first=renamed"}), b'{"parts":[{"first":7}]}', Outer((Inner(7),))
    assert SchemaValidator(keyed).validate_json(text) == value
    assert SchemaSerializer(keyed).to_json(value, by_alias=True) == text


@pytest.mark.parametrize(
    ("keys", "odd"),
    [({"Inner": "first"}, "first, renamed"), ({"Inner": "renamed dropped"}, "dropped"), ({}, "renamed")],
    ids=["renamed", "dropped", "added"],
)
def test_a_field_that_changes_without_the_schema_is_named(keys, odd):
    with pytest.raises(TypeError, match=f"Inner and its keys in .* disagree on {odd}$"):
        schema(keys)
