"""Whatever a call's grammar admits, the parser reads back as one valid call."""

import random

import jsonschema
import llguidance
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from callwright.toolcalls import DIALECTS, Call
from callwright.toolcalls.grammar.calls import CallForm, CallSyntax, arguments_grammar
from tests.toolcalls.helpers import events_of, seeded
from tests.toolcalls.schemas import MARKUP, random_parameters

BYTES = llguidance.LLTokenizer("byte")
LONGEST = 400  # steps of a walk


def random_sentence(grammar, generator):
    """A random walk through the grammar that takes markup wherever it can. None if it runs on."""
    matcher, data = llguidance.LLMatcher(BYTES, grammar), b""
    for _ in range(LONGEST):
        if matcher.is_accepting():
            return data.decode()
        step = list(generator.choice(MARKUP).encode())
        if matcher.validate_tokens(step) < len(step):
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            step = [generator.choice([byte for byte in range(255) if mask >> byte & 1])]
        assert matcher.consume_tokens(step), matcher.get_error()
        data += bytes(step)
    return None


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@seeded(80)
@given(st.randoms().map(random_parameters), st.integers())
def test_what_the_grammar_admits_the_parser_reads_back(dialect, schema, seed):
    grammar = arguments_grammar(CallSyntax.of(dialect), schema, CallForm())
    arguments = random_sentence(grammar.text, random.Random(seed))
    assume(arguments is not None)
    text, tools = dialect.begin_call("f") + arguments, [{"name": "f", "parameters": schema}]
    events = events_of([text], tools, dialect, constrained="forced")
    assert [type(event) for event in events] == [Call], text
    jsonschema.validate(events[0].arguments, schema, format_checker=jsonschema.FormatChecker())
