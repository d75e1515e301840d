"""Piecewise JSON against the `json` module, with sizes so small that every value is cut up."""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from callwright.serve.api.common import json_pieces
from callwright.serve.api.common.json_pieces import PIECE, read_pieces, slices, write_pieces

TEXT = st.text(st.sampled_from('au ,:[]{}"\\\n\u00e9\U0001f600\ud83d'), max_size=60)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-9, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=9) | st.dictionaries(TEXT, inner, max_size=9),
    max_leaves=30,
)


@pytest.fixture(scope="class")
def _tiny_pieces():
    pattern = json_pieces._STRING_PART.pattern.replace("{0,256}", "{0,2}").replace("64", "3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_pieces, "_STRING_PART", re.compile(pattern, re.S))
        for name, value in {"PIECE": 32, "_SMALL_VALUES": 4, "_RUN": 3}.items():
            patch.setattr(json_pieces, name, value)
        patch.setattr(json_pieces, "_CHARACTERS_PER_VALUE", 4)
        yield


def outcome(read, text):
    try:
        return json.dumps(read(text))
    except ValueError:
        return "refused"


@pytest.mark.usefixtures("_tiny_pieces")
class TestAgainstJson:
    @settings(max_examples=150, deadline=None)
    @given(VALUES, st.booleans(), st.sampled_from([None, 0, 40]), st.integers(0, 9999), TEXT)
    @example([1] * 99, True, None, 3, ",")
    @example({"a": [1] * 99}, True, None, 302, ",")
    def test_reading_text_whole_or_spoiled(self, value, is_ascii, indent, place, noise):
        text = json.dumps(value, ensure_ascii=is_ascii, indent=indent)
        cut = place % len(text)
        head, tail = text[:cut], text[cut:]
        for one in (text, head, head + tail[1:], head + noise[:2] + tail):
            assert outcome(lambda one: read_pieces(slices(one)), one) == outcome(json.loads, one)

    @settings(max_examples=100, deadline=None)
    @given(VALUES)
    def test_writing(self, value):
        assert "".join(write_pieces(value)) == json.dumps(value, separators=(",", ":"))


def test_the_json_module_never_gets_more_than_a_few_pieces(monkeypatch):
    sizes, scan = [], json_pieces._DECODER.scan_once
    monkeypatch.setattr(
        json_pieces._DECODER,
        "scan_once",
        lambda text, at: sizes.append(len(text)) or scan(text, at),
    )
    vast = "\n\U0001f600" * 99_999
    value = {vast: vast, "ids": [7] * 300_000, "bias": dict.fromkeys(map(str, range(50_000)), 0.5)}
    written = list(write_pieces(value))
    assert max(map(len, written)) <= 12 * PIECE  # an emoji is written as twelve characters
    assert read_pieces(slices(" " * 999_999 + "".join(written))) == value
    assert max(sizes) <= 2 * PIECE + 2
    assert len(sizes) < 350_000 / 50  # short members are read many at a time


def test_a_late_error_gives_its_place_in_the_whole_text():
    for text in (
        "[" + "1," * 99_999 + "x]",
        '"' + "a" * 99_999 + '\n"',
        "[" + " " * 99_999 + "1 2]",
    ):
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(text)
        with pytest.raises(ValueError, match=f"at character {expected.value.pos}$"):
            read_pieces(slices(text))
