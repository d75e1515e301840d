"""Ranges of numbers, against Python's own comparison of what the text is read as."""

import itertools
import json
import operator
import random

import llguidance
import pytest

from callwright.toolcalls.grammar.calls import UnenforceableError, answer_grammar

BYTES = llguidance.LLTokenizer("byte")
BOUNDS = [-100, -1.05, -1, -0.5, 0, 0.001, 0.25, 0.75, 0.95, 1, 9, 10, 99.99, 600, 2**64]
MAGNITUDES = [
    *("0", "0.0", "0.00099", "0.001", "0.2", "0.25", "0.250", "0.50", "0.7", "0.9", "0.951", "1"),
    *("0.99999999999999999999", "1.0", "1.0501", "9", "10", "99.9", "99.99", "100", "599", "601"),
    *("18446744073709551616", "18446744073709551617"),
]
WITH_EXPONENT = ["1e-05", "2.5E-1", "9.9e1", "1e2", "7e+30"]
TESTS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_a_range_takes_every_plain_spelling_within_it_and_nothing_else(kind):
    generator = random.Random(0)
    for _ in range(150):
        limits = {key: generator.choice(BOUNDS) for key in generator.sample(list(TESTS), 2)}
        try:
            matcher = llguidance.LLMatcher(BYTES, answer_grammar({"type": kind, **limits}).text)
        except UnenforceableError:
            matcher = None
        for sign, magnitude in itertools.product(("", "-"), MAGNITUDES + WITH_EXPONENT):
            value, tokens = json.loads(text := sign + magnitude), [*text.encode(), BYTES.eos_token]
            is_valid = all(TESTS[key](value, bound) for key, bound in limits.items())
            is_valid &= kind == "number" or isinstance(value, int)
            is_taken = matcher is not None and matcher.validate_tokens(tokens) == len(tokens)
            assert is_valid or not is_taken, (limits, text)
            is_plain = (
                magnitude not in WITH_EXPONENT and len(magnitude) < 20 and (value or not sign)
            )
            assert is_taken or not (is_valid and is_plain), (limits, text)
