"""Finding and replacing a body's model without parsing the rest."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkserve.gateway import bodies

TEXT = st.text(st.characters() | st.sampled_from('\ud83d"\\{}:,'), max_size=5) | st.just("model")
VALUES = st.recursive(
    st.none() | st.integers() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8
)


def split(text):
    return bodies.split_json(bytearray(text.encode()))


@given(st.dictionaries(TEXT, VALUES), st.sampled_from([None, 0, 2]))
def test_a_renamed_body_differs_only_in_its_model(fields, indent):
    text = json.dumps(fields | {"model": "alias"}, indent=indent)
    body = split(text)
    assert body.read_field("model") == "alias"
    assert json.loads(body.address_to("real")[0]) == json.loads(text) | {"model": "real"}


@pytest.mark.parametrize("text", ['{"model": "x", "model": "a"}', '\ufeff {"mod\\u0065l" : "a" }'])
def test_the_model_is_the_one_that_an_engine_would_read(text):
    assert split(text).read_field("model") == json.loads(text.encode())["model"]


def test_a_long_array_is_not_built():
    data = bytearray(b'{"prompt": [' + b"1000," * 1_000_000 + b'1], "model": "a"}')
    tracemalloc.start()
    model, peak = bodies.split_json(data).read_field("model"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model == "a"
    assert peak < 100_000


def test_too_many_fields_are_refused():
    with pytest.raises(ValueError, match="over 1000 fields"):
        split(json.dumps(dict.fromkeys(range(1001))))
