"""Random tool schemas, and markup that could derail a grammar or a parser."""

import json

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
