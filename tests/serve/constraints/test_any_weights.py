"""Random schemas against logits that try to break the call. jsonschema is the judge."""

import json
import os
import random

import jsonschema
import numpy as np
import pytest

from callwright.sampling import SamplingParams
from callwright.serve.prompts import JsonAnswer, NamedTool
from tests.serve.constraints.rig import function

SEEDS = range(int(os.environ.get("PROPERTY_CASES", 40)))
NAMES = ["get", "get_all", "get.all", "a b", "f(x)", "x\\y", "天気"]
KEYS = ["a", "ab", "name", "arguments", "x y", 'q"', "é", "<b>", "parameter"]
MARKUP = [
    *("</parameter>\n", "\n</parameter>\n", "\n<parameter=a>\n", "<parameter=", "</function>"),
    *("\n</function>\n</tool_call>", "<tool_call>\n<function=get>\n", "</think>", "<think>", "```"),
    *('"', '"}}', "}", "]", ", ", "\\", "\\u00", "null", "true", "1e999", "-0.", "7", "\n", "\r\n"),
    *("<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>", '{"name": "get"', "😀"),
]
SCALARS = [
    {},
    {"type": "string"},
    {"type": "string", "minLength": 1},
    {"type": "string", "maxLength": 4},
    {"type": "string", "minLength": 3, "maxLength": 40},
    {"type": "string", "minLength": 20},
    {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
    {"type": "string", "pattern": "^x|y$", "maxLength": 30},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv6"},
    {"type": "string", "format": "uuid"},
    {"type": ["string", "null"], "maxLength": 5},
    {"type": ["integer", "null"]},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 70, "multipleOf": 7},
    {"type": "integer", "exclusiveMinimum": 0},
    {"type": "number"},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": "boolean"},
    {"enum": ["1", 1, None, "null", "", "a\nb", [1], {"k": True}]},
    {"type": "string", "enum": ["up", "upper", 3, "</parameter>"]},
    {"const": "<|im_end|> e\u0301"},
    {"oneOf": [{"const": "all"}, {"type": "string", "pattern": "^[1-9][0-9]?$"}]},
    {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 500}]},
    {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 500}]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {"$ref": "#/$defs/tree"},
]
TREE = {"type": "object", "properties": {"left": {"$ref": "#/$defs/tree"}, "n": {"enum": [1]}}}


def random_value(generator, depth):
    def inner():
        return random_value(generator, depth - 1)

    match generator.randrange(14) if depth else None:
        case 0:
            return random_object(generator, depth - 1)
        case 1:
            fewest = generator.randrange(3)
            return {"type": "array", "items": inner(), "minItems": fewest, "maxItems": fewest + 1}
        case 2:
            return {
                "type": "array",
                "prefixItems": [inner(), inner()],
                "items": False,
                "minItems": 1,
            }
        case 3:
            return {"anyOf": [inner(), inner()]}
    return json.loads(json.dumps(generator.choice(SCALARS)))


def random_object(generator, depth):
    keys = generator.sample(KEYS, generator.randrange(4))
    schema = {
        "type": "object",
        "properties": {key: random_value(generator, depth) for key in keys},
        "required": [key for key in keys if generator.random() < 0.7],
    }
    patterned = {"patternProperties": {"^z.$": {"type": "boolean"}}, "additionalProperties": False}
    extras = [{"additionalProperties": {"type": "integer"}}, patterned]
    return schema | generator.choice([{}, {}, {"additionalProperties": False}, *extras])


def random_parameters(generator):
    one, other = random_object(generator, 2), random_object(generator, 1)
    root = {"anyOf": [one, other]} if generator.random() < 0.2 else one
    return root | {"$defs": {"tree": TREE}}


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


@pytest.mark.parametrize("think", [False, True])
def test_an_answer_that_ends_fits_its_schema(xml, think):
    ended = 0
    for seed in range(40):
        generator = random.Random(seed)
        schema = random_parameters(generator)
        logits, params = hostile(xml.tokenizer, generator), SamplingParams(seed=seed)
        reply = xml.run(
            logits, params, think=think, answer=JsonAnswer(schema, strict=True), max_tokens=500
        )
        if reply.finish == "stop":
            validate(json.loads(reply.parsed.content), schema)
            ended += 1
    assert ended > 28
