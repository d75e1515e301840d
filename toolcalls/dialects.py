"""Tool-call formats. One `Dialect` drives detection, grammars, parsing and history rendering."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from callwright.toolcalls.events import Call
from callwright.toolcalls.json_text import write_json


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    opener: str
    closer: str
    """Empty if a block ends by itself, as a JSON list does."""
    body: Literal["xml", "json"] | Callable[[str], Sequence[Call]]
    """The syntax between the markers, or a function that reads it and raises if it cannot."""
    signature: str
    """A regular expression that finds this dialect in a rendered prompt."""
    begin_call: Callable[[str], str]
    """The text from the opener to where the named tool's arguments start."""
    write: Callable[[Sequence[Call]], str]
    """One turn's calls, for a template that does not render them."""
    instruction: str
    """Tells the model how to call, for a template that does not."""


def _write_xml(calls: Sequence[Call]) -> str:
    def parameters(call: Call) -> str:
        texts = {k: v if isinstance(v, str) else write_json(v) for k, v in call.arguments.items()}
        return "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in texts.items())

    return "\n".join(
        f"{QWEN_XML.begin_call(call.name)}{parameters(call)}</function>\n</tool_call>"
        for call in calls
    )


def _as_object(call: Call) -> str:
    return write_json({"name": call.name, "arguments": call.arguments})


def _begin_object(name: str) -> str:
    # No trailing space: it belongs to the next token, ` {"`.
    return f'{{"name": {write_json(name)}, "arguments":'


QWEN_XML = Dialect(
    name="qwen_xml",
    opener="<tool_call>",
    closer="</tool_call>",
    body="xml",
    signature=r"<function=",
    begin_call=lambda name: f"<tool_call>\n<function={name}>\n",
    write=_write_xml,
    instruction=(
        "To call a tool, write:\n<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n"
        "</parameter>\n</function>\n</tool_call>"
    ),
)
HERMES_JSON = Dialect(
    name="hermes_json",
    opener="<tool_call>",
    closer="</tool_call>",
    body="json",
    signature=r"<tool_call>\s*\{",
    begin_call=lambda name: f"<tool_call>\n{_begin_object(name)}",
    write=lambda calls: "\n".join(f"<tool_call>\n{_as_object(c)}\n</tool_call>" for c in calls),
    instruction=(
        'To call a tool, write:\n<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>'
    ),
)
GRANITE_JSON = Dialect(
    name="granite_json",
    opener="<|tool_call|>",
    closer="",
    body="json",
    signature=r"<\|tool_call\|>",
    begin_call=lambda name: f"<|tool_call|>[{_begin_object(name)}",
    write=lambda calls: f"<|tool_call|>[{', '.join(map(_as_object, calls))}]",
    instruction=(
        "You have access to the following tools. When the user's query needs one, respond with "
        "<|tool_call|> followed by a JSON list of the tools used."
    ),
)
DIALECTS = {dialect.name: dialect for dialect in (QWEN_XML, HERMES_JSON, GRANITE_JSON)}


def detect_dialect(prompt: str, known: Sequence[Dialect] = ()) -> Dialect | None:
    """The dialect that a rendered prompt shows, trying the known ones before the built-in."""
    candidates = (*known, *DIALECTS.values())
    return next((one for one in candidates if re.search(one.signature, prompt)), None)
