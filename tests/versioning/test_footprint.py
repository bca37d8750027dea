"""The estimate of a value's memory is near enough to the truth for the limits to mean something."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cas.memory import Budget
from tests.support.helpers import refused
from versioning.records import footprint, jsontext

SHAPES = {
    "empty objects": [{}] * 20_000,
    "nested objects": [{"a": {"a": {"a": 0}}}] * 10_000,
    "nested arrays": [[[[[0]]]]] * 10_000,
    "distinct keys": {f"k{number}": "ab" for number in range(20_000)},
    "short strings": ["ab"] * 20_000,
    "floats": [number / 7 for number in range(20_000)],
    "punctuation in a string": '{[,:\\"' * 50_000,
    "one emoji": "a" * 300_000 + "😀",
}


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimate_is_near_what_the_value_takes(shape, ensure_ascii):
    text = json.dumps(SHAPES[shape], ensure_ascii=ensure_ascii, separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        value = jsontext.parse(text)
        taken, _peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert value == SHAPES[shape]
    assert taken / 1.5 < footprint.of_json(text) < taken * 4


@given(st.lists(st.text('\\"{,a')), st.integers(1, 7))
def test_strings_are_told_from_structure_wherever_a_chunk_ends(strings, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(footprint, "CHUNK", chunk)
        outside = b"".join(footprint._outside_strings(json.dumps(strings).encode()))
    assert outside == json.dumps([""] * len(strings)).replace('"', "").encode()


def test_no_encoding_hides_structure():
    # In UTF-16, one byte of this character is a quotation mark.
    text = json.dumps(["Ģ", *[{}] * 10_000], ensure_ascii=False)
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        assert jsontext.parse(text.encode(encoding))[0] == "Ģ"
        with refused("LIMIT_EXCEEDED"):
            jsontext.parse(text.encode(encoding), budget=Budget("It", 1 << 20))


def test_the_arguments_of_tool_calls_count_although_they_are_strings():
    text = json.dumps([{}] * 1_000)
    assert jsontext.parse(json.dumps([{"content": text}] * 10), budget=Budget("It", 1 << 20))
    with refused("LIMIT_EXCEEDED"):
        jsontext.parse(json.dumps([{"arguments": text}] * 10), budget=Budget("It", 1 << 20))
