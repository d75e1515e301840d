import pytest

from callwright.toolcalls.dialects import QWEN_XML
from callwright.toolcalls.events import Call
from callwright.toolcalls.parser.streaming import parse
from callwright.toolcalls.schema.document import Schema
from callwright.toolcalls.schema.patterns import matches
from callwright.toolcalls.toolbox import Toolbox
from tests.toolcalls.helpers import BACKTRACKING, NEAR_MISS, fanning_out

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DEFINITIONS = {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({}, "1", 1),
        ({"description": "Any."}, "[1]", [1]),
        ({}, "007", "007"),
        ({"maxLength": 3}, "1", "1"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "9007199254740993.0", 9007199254740993),
        ({"type": "integer"}, "1e3", 1000),
        ({"type": "integer"}, "1.5", "1.5"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "integer"}, "+007", 7),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "array"}, "not a list", "not a list"),
        ({"type": "object"}, "{'a': None, 'b': 'it\\'s \"so\"'}", {"a": None, "b": 'it\'s "so"'}),
        ({"type": "object"}, '{"a": "\\d+"}', {"a": "\\d+"}),
        ({"type": ["string", "integer"]}, "42", 42),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": ["string", "array"]}, "[draft", "[draft"),
        ({"type": ["string", "null"]}, '"quoted"', '"quoted"'),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"anyOf": [{"enum": ["None"]}, {"type": "null"}]}, "None", "None"),
        ({"oneOf": [{"const": True}, {"$ref": "#/$defs/count"}]}, "4", 4),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "4", "4"),
        ({"allOf": [{"$ref": "#/$defs/count"}, {"minimum": 1}]}, "4", 4),
        ({"properties": {}}, "{}", {}),
        ({"$ref": "#/$defs/loop"}, "4", 4),
        ({"$ref": "#/nowhere/0"}, "4", 4),
        ({"type": [[]], "anyOf": 3}, "4", 4),
    ],
)
def test_the_type_comes_from_the_schema(schema, text, value):
    typed = Schema({"properties": {"x": schema}, "$defs": DEFINITIONS}).typed("x", text)
    assert (typed, type(typed)) == (value, type(value))


@pytest.mark.parametrize(
    "root",
    [
        {"additionalProperties": {"type": "integer"}},
        {"patternProperties": {"^x": {"type": "integer"}, "(": {}}},
        {"oneOf": [{"properties": {"y": {}}}, {"properties": {"x": {"type": "integer"}}}]},
        {"$ref": "#/definitions/a", "definitions": {"a": {"properties": {"x": {"enum": [4]}}}}},
    ],
)
def test_a_parameter_is_found_wherever_the_schema_declares_it(root):
    assert Schema(root).typed("x", "4") == 4


def test_a_breach_names_the_argument():
    schema = {"properties": {"x": {"maximum": 3}}, "required": ["y"]}
    breach = Toolbox([{"name": "f", "parameters": schema}]).breach(Call("f", {"x": 4}))
    assert "$.x: 4 is greater" in breach
    assert "'y' is a required" in breach


def test_a_remote_reference_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text('{"required": ["x"]}')
    tools = Toolbox([{"name": "f", "parameters": {"$ref": (tmp_path / "schema.json").as_uri()}}])
    assert tools.breach(Call("f", {})) is None


@pytest.mark.parametrize(
    "root",
    [
        {"additionalProperties": {"pattern": BACKTRACKING}},
        {"additionalProperties": {"pattern": BACKTRACKING, "$schema": DRAFT_7}},
        {"patternProperties": {BACKTRACKING: {}}},
        {"additionalProperties": False, "patternProperties": {BACKTRACKING: {}}},
        {"unevaluatedProperties": False, "patternProperties": {BACKTRACKING: {}}},
        fanning_out(7),
    ],
)
def test_a_schema_that_would_take_years_is_given_up_on(root, monkeypatch):
    monkeypatch.setattr("callwright.toolcalls.schema.document._LIMIT_SECONDS", 0.05)
    arguments = {NEAR_MISS: NEAR_MISS, "x": 4 if "$defs" in root else "four"}
    tools = Toolbox([{"name": "f", "parameters": root}])
    for constrained in ("nothing", "calls"):
        text = QWEN_XML.write([Call("f", arguments)])
        assert parse(text, tools, QWEN_XML, constrained=constrained).calls[0].arguments == arguments
    assert tools.schema("f").is_too_slow


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (r"^(?!\.)\p{L}+$", "é", True),
        (r"^(?!\.).+$", ".a", False),
        ("^(ab){3}$", "ababab", True),
        ("^a{1,999999}$", "aa", True),
        ("((a{999}){999}){999}", "a", None),
        ("(", "a", None),
    ],
)
def test_patterns(pattern, text, expected):
    assert matches(pattern, text) is expected


def test_keys_are_judged_by_their_patterns():
    root = {"patternProperties": {"^n": {"type": "integer"}}, "additionalProperties": False}
    assert Schema(root).errors({"n1": 1, "n2": "a", "b": 1}, root) == [
        "$.n2: 'a' is not of type 'integer'",
        "$: 'b' is not among the allowed properties",
    ]


def test_a_reference_to_nothing_allows_any_value():
    root = {"properties": {"a": {"$ref": "#/absent"}, "b": {"type": "integer"}}}
    assert Schema(root).errors({"a": [1], "b": "x"}, root) == ["$.b: 'x' is not of type 'integer'"]
