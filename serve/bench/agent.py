"""A scripted agent session, of ten turns and 30 tools, so that every server does equal work."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

_BYTES_PER_TOKEN = 3
_MODULES = ("orders", "invoices", "refunds")
_SOURCE = '''"""Totals for {name}."""

from decimal import Decimal


def total_of_{name}({name}, discount=0):
    total = Decimal(0)
    for entry in {name}:
        total += entry.price * entry.quantity
    return total - discount


def largest_of_{name}({name}):
    return max({name}, key=lambda entry: entry.price * entry.quantity)
'''
_BEFORE = """    for entry in {name}:
        total += entry.price * entry.quantity
    return total - discount"""
_AFTER = _BEFORE.replace("total - discount", "max(total - discount, Decimal(0))")


class AgentTurn(NamedTuple):
    messages: list[dict[str, Any]]
    max_tokens: int  # about the length of the call that the script makes in this turn


def tools() -> list[dict[str, Any]]:
    def tool(name: str, description: str, *parameters: str) -> dict[str, Any]:
        properties = {one: {"type": "string"} for one in parameters}
        schema = {"type": "object", "properties": properties, "required": list(parameters)}
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    others = itertools.product(
        ("open", "update", "close"),
        ("ticket", "branch", "review", "release", "alert", "note", "task", "report", "job"),
    )
    return [
        tool("read_file", "Read a file of the project.", "path"),
        tool("edit_file", "Replace exact text in a file.", "path", "old_text", "new_text"),
        tool("run_command", "Run a shell command, and return its output.", "command"),
        *(tool(f"{verb}_{noun}", f"{verb.title()} a {noun}.", "name") for verb, noun in others),
    ]


def turns(salt: str) -> Iterator[AgentTurn]:
    """`salt` begins the prompt, so that an earlier run gives no prefix cache hits."""
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": f"{salt}. You are a coding agent. Work through the tools."},
        {
            "role": "user",
            "content": "A discount can make a total negative. Fix that in shop/orders.py, "
            "shop/invoices.py and shop/refunds.py: read each file, edit it and run its tests.",
        },
    ]
    for number, (name, arguments, result) in enumerate(_calls()):
        function = {"name": name, "arguments": json.dumps(arguments)}
        yield AgentTurn(list(messages), len(json.dumps(function)) // _BYTES_PER_TOKEN)
        call = {"id": f"call_{number:04}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def _calls() -> Iterator[tuple[str, dict[str, str], str]]:
    for name in _MODULES:
        path, before, after = f"shop/{name}.py", _BEFORE.format(name=name), _AFTER.format(name=name)
        yield "read_file", {"path": path}, _SOURCE.format(name=name)
        yield "edit_file", {"path": path, "old_text": before, "new_text": after}, "Edited."
        yield "run_command", {"command": f"pytest tests/test_{name}.py"}, "6 passed"
    yield "run_command", {"command": "git commit -am 'Keep totals from going negative'"}, "Done."
