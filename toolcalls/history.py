"""Prepares the calls of earlier turns for the prompt."""

from typing import Any

from callwright.toolcalls.dialects import Dialect
from callwright.toolcalls.events import Code, Parsed
from callwright.toolcalls.json_text import read_strict_json
from callwright.toolcalls.parser.streaming import parse
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN
from callwright.toolcalls.toolbox import Toolbox

_NOT_REPAIRS = (
    *(Code.SCHEMA_BREACH, Code.EMPTY_PARAMETER, Code.RETYPED_ARGUMENT),
    *(Code.REHEARSED_CALL, Code.UNKNOWN_TOOL, Code.MALFORMED_CALL),
)


def arguments_as_object(arguments: Any) -> dict[str, Any]:
    """Templates need a mapping. Anything else that a client sends is kept, under "input"."""
    if isinstance(arguments, str):
        try:
            arguments = read_strict_json(arguments.strip() or "{}")
        except ValueError:
            return {"input": arguments}
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        return arguments_as_object(arguments)  # encoded twice
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"input": arguments}


def recover_calls(content: str, reasoning: str, tools: Toolbox, dialect: Dialect) -> Parsed | None:
    """Reread an earlier turn. None unless it holds a call that was malformed and can be repaired.

    A model imitates its history, so a malformed call that is left there leads to more of them.
    """
    text = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n{content}" if reasoning else content
    parsed = parse(text, tools, dialect)
    was_repaired = any(found.code not in _NOT_REPAIRS for found in parsed.diagnostics)
    return parsed if parsed.calls and was_repaired else None
