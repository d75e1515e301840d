import random

import pytest

from callwright.serve.engine.detokenizer import Detokenizer


def test_a_character_is_never_split():
    stream, text = Detokenizer([]), "é日本🙂"
    pieces = [stream.push(bytes([byte])) for byte in text.encode()]
    assert [piece for piece in pieces if piece] == list(text)


def test_half_a_character_at_the_end_is_marked_not_dropped():
    assert Detokenizer([]).push("a日".encode()[:-1], final=True) == "a\ufffd"


def test_only_a_possible_stop_string_is_held_and_it_is_released_at_the_end():
    stream = Detokenizer(["END"])
    assert [stream.push(piece) for piece in (b"a E", b"N", b"x E")] == ["a ", "", "ENx "]
    assert stream.push(b"", final=True) == "E"
    assert not stream.stops.found


@pytest.mark.parametrize("stop", [["ab"], ["aab", "é"], ["abab"]])
def test_text_ends_before_the_first_stop_string_however_it_is_split(stop):
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices("abcé", k=12))
        stream, data, sent = Detokenizer(stop), text.encode(), ""
        while data and not stream.stops.found:
            size = generator.randint(1, 4)
            sent += stream.push(data[:size], final=size >= len(data))
            data = data[size:]
        assert sent == text[: min((text.find(s) for s in stop if s in text), default=None)]
