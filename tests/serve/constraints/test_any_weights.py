"""Random schemas against logits that try to break the call. jsonschema is the judge."""

import json
import os
import random

import jsonschema
import numpy as np

from callwright.sampling import SamplingParams
from callwright.serve.prompts import JsonAnswer, NamedTool
from tests.serve.constraints.rig import function
from tests.toolcalls.schemas import MARKUP, random_parameters

SEEDS = range(30 * int(os.environ.get("PROPERTY_SCALE", 1)))
THOUGHT = 30  # tokens of reasoning, which leave the time for the calls
NAMES = ["get", "get_all", "get.all", "a b", "f(x)", "x\\y", "天気"]


def hostile(tokenizer, generator):
    """Noise, and bursts of markup that would derail a careless grammar or parser."""
    noise, burst = np.random.default_rng(generator.getrandbits(32)), []
    scale = generator.choice([0.1, 3, 1000])

    def logits():
        values = noise.standard_normal(tokenizer.size) * scale
        if not burst and generator.random() < 0.7:
            burst.extend(tokenizer.encode(generator.choice(MARKUP)))
        if burst:
            values[burst.pop(0)] = 1e6
        return values

    return logits


def validate(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def test_a_forced_reply_that_ends_holds_only_valid_calls(rig):
    ended = 0
    for seed in SEEDS:
        generator = random.Random(seed)
        schemas = {name: random_parameters(generator) for name in generator.sample(NAMES, 3)}
        allowed = generator.sample(list(schemas), generator.choice([1, 2]))
        reply = rig.run(
            hostile(rig.tokenizer, generator),
            SamplingParams(seed=seed, temperature=generator.choice([0, 1, 100])),
            [function(name, schema, strict=True) for name, schema in schemas.items()],
            think=generator.random() < 0.5,
            thinking_budget=THOUGHT,
            tool_choice=NamedTool(allowed[0]) if len(allowed) == 1 else "required",
            allowed_tools=allowed,
            parallel_calls=generator.random() < 0.5,
            max_tokens=500,
        )
        context = f"seed {seed}: {reply.text!r} gave {reply.calls} {reply.codes}"
        assert reply.calls or reply.finish == "length", context
        assert not reply.parsed.content, context
        assert "schema_breach" not in reply.codes, context
        for name, arguments in reply.calls:
            assert name in allowed, context
            validate(arguments, schemas[name])
        ended += reply.finish == "stop"
    assert ended > len(SEEDS) / 2, "too few replies ended for this to show anything"


def test_an_answer_that_ends_fits_its_schema(xml):
    ended = 0
    for seed in range(40):
        generator = random.Random(seed)
        schema = random_parameters(generator)
        logits, params = hostile(xml.tokenizer, generator), SamplingParams(seed=seed)
        fields = {"answer": JsonAnswer(schema, strict=True), "thinking_budget": THOUGHT}
        reply = xml.run(logits, params, think=seed % 2, max_tokens=500, **fields)
        if reply.finish == "stop":
            validate(json.loads(reply.parsed.content), schema)
            ended += 1
    assert ended > 28
