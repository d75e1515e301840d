"""Which values a schema's grammar admits, and what it gives up on."""

import json

import jsonschema
import pytest

from callwright.serve.errors import RequestError
from callwright.serve.prompts import JsonAnswer
from callwright.toolcalls import Call
from tests.serve.constraints.rig import function, required
from tests.toolcalls.helpers import BACKTRACKING, NEAR_MISS, fanning_out

INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
NODE = {"type": "object", "properties": {"a": INTEGER, "next": {"$ref": "#/properties/x"}}}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
MANY = {f"k{n}": INTEGER for n in range(70)}


def tagged(tag, **properties):
    return required(kind={"const": tag}, **properties)


def admits(rig, parameters, arguments):
    prompt = rig.build([function("f", parameters, strict=True)], tool_choice="required")
    matcher, text = prompt.constraint(9999), rig.dialect.write([Call("f", arguments)])
    for token in rig.tokenizer.encode(text + "<|im_end|>"):
        if not matcher.allows([token]):
            return False
        matcher.advance(token)
    parser = prompt.new_parser()
    return [*parser.feed(text), *parser.finish("eos")] == [Call("f", arguments)]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "number"}, [0, -1.5, 1e-07, 12345678901234567890, None]),
        ({"type": "integer", "minimum": 1, "maximum": 600}, [0, 1, 600, 601, 1.5]),
        (
            {"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
            [0, 1, 2**53 - 1, 2**53],
        ),
        ({"type": "number", "maximum": 1.7e308}, [3.5]),
        ({"type": "number", "exclusiveMinimum": 0}, [0, 1e-05, 0.5, 2.5e20, -1e-05]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [2**64 - 1, 2**64]),
        ({"type": "number", "multipleOf": 0.25}, [1.5, -0.75, 3, 0.3]),
        ({"type": "integer", "multipleOf": 5, "minimum": 3}, [0, 5, 12, 1850000000000000005]),
        ({"type": "array", "maxItems": 2**53 - 1, "items": INTEGER}, [[1], ["a"]]),
        ({"oneOf": [{"const": f"v{n}", "title": "t"} for n in range(300)]}, ["v299", "v300"]),
        ({"type": "string", "minLength": 1}, ["", "a", "\n", "<"]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["a", "ab", "天気😀", "abcd", "a\n<"]),
        ({"type": "string", "maxLength": 4000}, ["<a>\n" * 1000, "x" * 4001]),
        ({"type": "string", "pattern": "b+c"}, ["abbcd", "ac", "\nbc"]),
        ({"type": "string", "pattern": "^a|z$"}, ["ab", "bz", "ba"]),
        ({"type": "string", "pattern": r"^[\w/.-]+$"}, ["a/b.c", "a b"]),
        (
            {"type": "string", "format": "date"},
            ["2024-02-29", "2023-02-29", "2023-04-31", "1900-02-29"],
        ),
        ({"type": "string", "format": "ipv4"}, ["10.0.0.255", "10.0.0.256"]),
        ({"type": "string", "format": "ipv6"}, ["::1", "fe80::a:b", "1::2::3", "1:2:3:4:5:6:7:8"]),
        ({"type": "string", "format": "email"}, ["a.b@example.com", "ab"]),
        ({"enum": [f"v{n}" for n in range(3000)]}, ["v2999", "v3000"]),
        ({"enum": [1, 2, 3], "not": {"const": 2}}, [1, 2]),
        ({"type": ["integer", "null"]}, [3, None, [1]]),
        ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [[1], [1, 2], [1] * 4]),
        ({"type": "array", "prefixItems": [TEXT], "items": INTEGER}, [[], ["a", 1, 2], [1]]),
        ({"type": "array", "maxItems": 0}, [[], [1]]),
        ({"type": "array"}, [[[{"a": [None, "\\"]}], 1.5]]),
        ({"type": "object"}, [{}, {'q"': {"b": []}}]),
        (required(a=INTEGER, b=TEXT), [{"b": "x", "a": 1}, {"a": 1}]),
        (NODE, [{"next": {"next": {}, "a": 1}}, {"next": {"a": "1"}}]),
        (
            {"type": "object", "additionalProperties": INTEGER, "minProperties": 1},
            [{}, {"a": 1}, {"a": ""}],
        ),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, [{"ab": 1}, {"b": 1}]),
        (
            {"type": "object", "properties": MANY, "required": ["k69"]},
            [{"k3": 1, "k69": 1}, {"k3": 1}],
        ),
        (
            {"oneOf": [tagged("a", n=INTEGER), tagged("b")]},
            [{"n": 1, "kind": "a"}, {"kind": "b"}, {"kind": "a"}],
        ),
        ({"allOf": [required(a=INTEGER), required(b=INTEGER)]}, [{"b": 1, "a": 2}, {"a": 2}]),
    ],
)
def test_the_grammar_agrees_with_jsonschema(rig, schema, values):
    parameters = required(x=schema)
    judge = jsonschema.Draft202012Validator(parameters, format_checker=jsonschema.FormatChecker())
    for value in values:
        assert admits(rig, parameters, {"x": value}) == judge.is_valid({"x": value}), value


@pytest.mark.parametrize(
    ("parameters", "arguments", "expected"),
    [
        (None, {}, True),
        (None, {"a": "b"}, False),
        ({"type": "object"}, {"a": "b"}, True),
        (required(a=INTEGER), {"a": 1, "typo": 1}, False),
        (required(a=INTEGER) | {"additionalProperties": INTEGER}, {"other": 2, "a": 1}, True),
        (required(a=INTEGER | {"nullable": True}), {"a": None}, True),
        (required(a={"allOf": [INTEGER], "nullable": True}), {"a": None}, True),
        (
            required(a={"type": "number", "multipleOf": 0.01}) | {"$schema": DRAFT_7},
            {"a": 19.99},
            True,
        ),
        (
            {
                "oneOf": [required(k={"$ref": "#/$defs/a"}), required(k={"const": 2})],
                "$defs": {"a": {"const": 1}},
            },
            {"k": 1},
            True,
        ),
        ({"$ref": "#/$defs/a", "$defs": {"a": required(n=INTEGER)}}, {"n": 1}, True),
        ({"oneOf": [tagged("a", n=INTEGER), tagged("b", n=TEXT)]}, {"kind": "b", "n": "1"}, True),
        ({"enum": [{"a": 1}, {"b": "x"}]}, {"b": "x"}, True),
    ],
)
def test_forms_of_the_parameters(rig, parameters, arguments, expected):
    assert admits(rig, parameters, arguments) == expected


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern"),
        ({"type": "string", "not": {"const": "a"}}, "not"),
        ({"type": "string", "maxLength": "5"}, "maxLength"),
        ({"type": "number", "multipleOf": 0.3}, "multipleOf"),
        ({"type": "integer", "multipleOf": 2**31}, "multipleOf"),
        ({"type": "text"}, "type"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"type": "object", "maxProperties": 2}, "maxProperties"),
        ({"$ref": "urn:elsewhere"}, "$ref"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"type": "integer", "minimum": 5, "maximum": 4}, "minimum"),
    ],
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_otherwise_reported(rig, schema, keyword):
    parameters = required(x=schema)
    for strictly in (
        {"tools": [function("f", parameters, strict=True)]},
        {"tools": [function("f", parameters, strict=True)], "auto_constraint": False},
        {"answer": JsonAnswer(parameters, strict=True)},
    ):
        with pytest.raises(RequestError) as refusal:
            rig.build(**strictly)
        assert f'"{keyword}"' in str(refusal.value)
    (found,) = rig.build([function("f", parameters)]).diagnostics
    assert (found.code, f'"{keyword}"' in found.message) == ("relaxed_schema", True)


def test_only_the_part_that_cannot_be_enforced_is_relaxed(xml):
    tool = function("f", required(x={"type": "string", "pattern": "^(?!a)", "maxLength": 3}))
    reply = xml.say(xml.dialect.write([Call("f", {"x": "~~~~~"})]), [tool])
    assert reply.calls == [("f", {"x": "~~~"})]
    assert "#/properties/x" in reply.parsed.diagnostics[0].message


@pytest.mark.parametrize("value", [3, "a", [1], {"deep": {"er": None}}])
def test_a_reference_to_nothing_admits_any_value(rig, value):
    tool = function("f", required(x={"$ref": "#/nowhere"}))
    reply = rig.say(rig.dialect.write([Call("f", {"x": value})]), [tool], tool_choice="required")
    assert (reply.calls, reply.codes) == ([("f", {"x": value})], ["relaxed_schema"])


@pytest.mark.parametrize("name", ["path", "binary", "file-path", "password", "uuid4"])
def test_a_strict_tool_may_name_any_format(rig, name):
    value, schema = "0c8e6c7e-8f55-4c8a-9a53-0d1f6d1a2b3c", {"type": "string", "format": name}
    tools = [function("f", required(x=schema), strict=True)]
    reply = rig.say(rig.dialect.write([Call("f", {"x": value})]), tools, tool_choice="required")
    assert (reply.calls, reply.codes) == ([("f", {"x": value})], [])
    assert admits(rig, required(x=schema), {"x": "other text"}) == (name != "uuid4")


def test_every_tool_of_the_real_clients_is_enforced_whole(rig, shared):
    def schemas(node):
        if isinstance(node, dict):
            yield from (node[key] for key in ("parameters", "input_schema") if key in node)
        for child in (
            node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        ):
            yield from schemas(child)

    requests = [json.loads(path.read_text()) for path in (shared / "clients/requests").iterdir()]
    tools = [function(f"f{n}", schema) for n, schema in enumerate(schemas(requests))]
    assert len(tools) > 80
    assert rig.build(tools).diagnostics == []


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (fanning_out(7), "takes too long"),
        (required(x={"enum": [NEAR_MISS], "pattern": BACKTRACKING}), "takes too long"),
        (required(x={"type": "string", "pattern": "a?" * 50_000}), "more than 10000 characters"),
    ],
)
def test_a_schema_that_would_take_years_is_not_enforced(xml, monkeypatch, schema, reason):
    monkeypatch.setattr("callwright.toolcalls.grammar.calls._SECONDS", 0.2)
    (found,) = xml.build([function("f", schema)]).diagnostics
    assert (found.code, reason in found.message) == ("relaxed_schema", True)


def test_thousands_of_properties_do_not_overflow_the_stack(xml):
    schema = required(**{f"k{n}": {"type": "null"} for n in range(6000)})
    assert xml.build(answer=JsonAnswer(schema, strict=True)).diagnostics == []
