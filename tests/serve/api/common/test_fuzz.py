"""Seeded mutations of valid requests never give a 500. FUZZ_REQUESTS sets how many a route gets."""

import collections
import copy
import json
import os
import random

import pytest

from tests.serve.api.bodies import (
    CHAT,
    COMPLETIONS,
    GENERATING,
    MESSAGES,
    RESPONSES,
    choice_for,
    format_for,
    limit_field,
    round_trip,
    tool_for,
)

REQUESTS = int(os.environ.get("FUZZ_REQUESTS", 150))
COUNTERS = {
    CHAT: ["/apply-template", "/tokenize"],
    RESPONSES: ["/v1/responses/input_tokens"],
    MESSAGES: ["/v1/messages/count_tokens"],
    COMPLETIONS: ["/tokenize", "/detokenize"],
}
ODD = [
    *(None, True, False, 0, 1, -1, 1.0, 0.5, 1e-320, 2**31, 2**64, -(2**63), 1e308, 10**300),
    *("", " ", "\n", "\0", "\ud800", "天😀", "<|im_end|>", "<think>", "<tool_call>\n<function=f>"),
    *("#", "#/", "#/$defs", "(", "[a-", "\\", "a{9999999}", "(a+)+$", '"', "{", "1", "a" * 300),
    *([], {}, [[]], [{}], [None], [""], {"": None}, {"type": []}, {"type": {}}, {"$ref": "#"}),
]
SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "x": {"type": "string", "pattern": "^a", "minLength": 1, "maxLength": 9},
        "n": {"type": "integer", "minimum": 0, "exclusiveMaximum": 50, "multipleOf": 5},
        "l": {"prefixItems": [{"const": 1}], "items": {"$ref": "#/$defs/d"}, "minItems": 1},
        "o": {"patternProperties": {"^b": {"enum": [1, "a"]}}, "propertyNames": {"maxLength": 3}},
    },
    "required": ["x"],
    "additionalProperties": False,
    "$defs": {
        "d": {"oneOf": [{"type": "null"}, {"allOf": [{"type": "string", "format": "date"}]}]}
    },
}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a+"}
SAMPLING = {"temperature": 1, "top_k": 5, "top_p": 0.9, "logit_bias": {"5": 1}, "seed": 1}
EXTRAS = {"stream": True, "cache_salt": "s", "processors": {"script": {"tokens": [5]}}}
TURN = {"thinking_budget": 2, "stream_arguments": True, "chat_template_kwargs": {"think": True}}
MALFORMED = {"role": "assistant", "content": "<function=f>\n<parameter=x>\na\n</parameter>"}


def own_fields(route):
    """What only this protocol has."""
    if route == CHAT:
        parts = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
        custom = {"type": "custom", "custom": {"name": "g", "format": GRAMMAR}}
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [custom]}}
        return {
            "messages": [{"role": "developer", "content": parts, "name": "n"}, MALFORMED],
            "tools": [custom, tool_for(route), {"type": "web_search"}],
            "tool_choice": allowed,
            "reasoning_effort": "low",
            "stream_options": {"include_usage": True},
            "logprobs": True,
            "top_logprobs": 2,
            "stop": ["z"],
            "n": 2,
        }
    if route == RESPONSES:
        custom = {"type": "custom", "name": "g", "format": GRAMMAR}
        return {
            "instructions": "Be brief.",
            "input": [
                {"type": "additional_tools", "tools": [tool_for(route, "h", defer_loading=True)]},
                {"type": "reasoning", "summary": [{"text": "a"}], "encrypted_content": "YQ=="},
                {"type": "custom_tool_call", "name": "g", "namespace": "s", "input": "a"},
                {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "a"}},
                {"type": "tool_search_output", "call_id": "c", "tools": [tool_for(route)]},
                {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            ],
            "tools": [
                {"type": "namespace", "name": "s", "description": "d", "tools": [custom]},
                {"type": "tool_search", "execution": "client"},
            ],
            "tool_choice": {"type": "namespace", "name": "s"},
            "reasoning": {"effort": "low"},
            "metadata": {"a": "b"},
        }
    parts = [
        {"type": "document", "title": "t", "source": {"type": "content", "content": "a"}},
        {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "f"}]},
        {"type": "tool_addition", "tool": {"definition": tool_for(route, "g")}},
    ]
    thought = [{"type": "thinking", "thinking": "", "signature": "YQ=="}]
    return {
        "system": [{"type": "text", "text": "a"}],
        "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": thought}],
        "tools": [tool_for(route, defer_loading=True), {"type": "bash_20250124", "name": "bash"}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 2, "display": "omitted"},
        "stop_sequences": ["z"],
    }


def valid_bodies(route):
    answer = format_for(route, SCHEMA)[0]
    if route == COMPLETIONS:
        scored = {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "n": 2, "tokens": [5]}
        return [scored | SAMPLING | EXTRAS, {"prompt": "a", "stop": "z"} | answer]
    field = "input" if route == RESPONSES else "messages"
    history = {field: [MALFORMED, *round_trip(route, "a")]}
    forced = {"tools": [tool_for(route, "f", SCHEMA)], "tool_choice": choice_for(route, "f")}
    return [history | forced, history | answer | SAMPLING | EXTRAS | TURN, own_fields(route)]


def places(node):
    keys = range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def mutate(body, donors, generator):
    holder, key = generator.choice(list(places(body)))
    donor, donor_key = generator.choice(donors)
    match generator.randrange(8):
        case 0 if holder is not body:
            del holder[key]
        case 1:
            holder[key] = [holder[key], copy.deepcopy(holder[key])]
        case 2:
            holder[key] = copy.deepcopy(donor[donor_key])
        case 3 if isinstance(holder, dict):
            holder[str(donor_key)] = copy.deepcopy(donor[donor_key])
        case 4 if isinstance(holder, dict):
            holder[str(generator.choice(ODD))] = holder.pop(key)
        case 5:
            alike = [one for one in ODD if isinstance(one, str) == isinstance(holder[key], str)]
            holder[key] = copy.deepcopy(generator.choice(alike))
        case _:
            holder[key] = copy.deepcopy(generator.choice(ODD))


@pytest.mark.parametrize("route", GENERATING)
def test_no_mutation_gives_a_500(http, serve, templates, route):
    urls = [serve(), serve(chat_template=templates("Qwen3"))]
    bodies, limit = valid_bodies(route), {limit_field(route): 6}
    for body in bodies:
        assert (response := http.post(route, json=body | limit)).is_success, response.text
    donors = list(places([valid_bodies(one) for one in GENERATING]))
    statuses, faults = collections.Counter(), []
    for seed in range(REQUESTS):
        generator = random.Random(f"{route} {seed}")
        body = copy.deepcopy(generator.choice(bodies))
        for _ in range(generator.choice([1, 1, 2, 4])):
            mutate(body, donors, generator)
        content = bytearray(json.dumps(body | limit).encode())
        if seed % 20 == 0:
            content[generator.randrange(len(content) - 25)] = generator.randrange(256)
        path = generator.choice(COUNTERS[route]) if seed % 7 == 0 else route
        response = http.post(generator.choice(urls) + path, content=bytes(content))
        statuses[response.status_code] += 1
        broke = '"server_error"' in response.text or '"api_error"' in response.text
        if response.status_code not in (200, 400) or broke:
            faults.append((seed, response.text[-200:]))
    print(route, dict(statuses))
    assert faults == []
    assert min(statuses[200], statuses[400]) > REQUESTS // 10
