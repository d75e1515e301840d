import itertools
import os

from hypothesis import HealthCheck, settings

from callwright.toolcalls.dialects import QWEN_XML
from callwright.toolcalls.events import Content, Parsed, Reasoning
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


def seeded(examples):
    """The same examples on every run. PROPERTY_SCALE multiplies their number."""
    return settings(
        max_examples=examples * int(os.environ.get("PROPERTY_SCALE", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def events_of(pieces, tools=TOOLS, dialect=QWEN_XML, stopped="eos", **options):
    """The parser's events in order, with each run of text joined into one."""
    parser = Parser(Toolbox(tools), dialect, **options)
    events = [event for piece in pieces for event in parser.feed(piece)]
    joined = []
    for kind, run in itertools.groupby([*events, *parser.finish(stopped)], type):
        some = list(run)
        joined += [kind("".join(e.text for e in some))] if kind in (Content, Reasoning) else some
    return joined


def parse_pieces(*arguments, **options):
    return Parsed.of(events_of(*arguments, **options))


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
