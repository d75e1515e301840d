from callwright.toolcalls.dialects import QWEN_XML
from callwright.toolcalls.events import Parsed
from callwright.toolcalls.parser.streaming import Parser
from callwright.toolcalls.toolbox import Toolbox


def tool(name, **properties):
    schemas = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    parameters = {"type": "object", "properties": schemas}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("get_tide", port="string", days="integer"),
    tool("save", path="string", body="string"),
    tool("list_jobs"),
    tool("summary", text="string"),
]


def parse_pieces(pieces, tools=TOOLS, dialect=QWEN_XML, stopped="eos", **options):
    parser = Parser(Toolbox(tools), dialect, **options)
    events = [event for piece in pieces for event in parser.feed(piece)]
    return Parsed.of([*events, *parser.finish(stopped)])


def parse_both_ways(text, *arguments, **options):
    """Whole, and a character at a time, which must agree."""
    whole = parse_pieces([text], *arguments, **options)
    assert parse_pieces(text, *arguments, **options) == whole
    return whole


def calls_of(parsed):
    return [(call.name, call.arguments) for call in parsed.calls]


def codes_of(parsed):
    return [found.code for found in parsed.diagnostics]


BACKTRACKING = "^(a|aa)+$"
NEAR_MISS = "a" * 60 + "!"


def fanning_out(levels):
    refer = [{"$ref": f"#/$defs/{level}"} for level in range(levels + 1)]
    definitions = {str(level): {"allOf": [refer[level + 1]] * 30} for level in range(levels)}
    return {"properties": {"x": refer[0]}, "$defs": definitions | {str(levels): {"enum": [4]}}}
