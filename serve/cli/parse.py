"""`callwright parse`: runs the server's tool-call parser on text from a file or the terminal."""

import argparse
import dataclasses
import functools
import json
import sys
import textwrap
from pathlib import Path
from typing import Any

import pydantic

from callwright.serve.cli.flags import flag_adder
from callwright.serve.cli.plugins import load_dialect
from callwright.toolcalls.dialects import DIALECTS
from callwright.toolcalls.events import Parsed
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.streaming import Stopped, parse
from callwright.toolcalls.toolbox import Toolbox

_HELP = {
    "--text": "read one raw model output in place of JSON Lines, and explain it",
    "--tools": "a JSON file with a list of tools, or with a request that has one",
    "--tool": "declare a tool by its name alone; repeatable",
    "--format": f"the format of tool calls: {', '.join(DIALECTS)} or file.py:NAME",
    "--starts-in-reasoning": "the prompt ended inside <think>",
    "--stopped": "whether the output ended at an end token or at the token limit",
    "--unknown-tools-as-calls": "return a call of an undeclared tool as a call, as the server does",
}


class _Case(pydantic.BaseModel):
    text: str
    tools: list[dict[str, Any]]
    format: str
    starts_in_reasoning: bool
    stopped: Stopped
    unknown_tools_as_calls: bool


def add_parse_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Reads JSON Lines of {text, tools, format, starts_in_reasoning, stopped} on standard "
        "input, and writes {content, reasoning, calls, diagnostics} for each. The flags give the "
        "values that a line leaves out."
    )
    add = flag_adder(parser, _HELP)
    add("--text", action="store_true")
    add("--tools", type=Path, metavar="FILE")
    add("--tool", action="append", default=[], metavar="NAME")
    add("--format", default="qwen_xml")
    add("--starts-in-reasoning", action="store_true")
    add("--stopped", choices=("eos", "length"), default="eos")
    add("--unknown-tools-as-calls", action="store_true")


def run_parse(options: argparse.Namespace) -> int:
    try:
        defaults = vars(options) | {"tools": _declared_tools(options)}
        del defaults["text"]
        # A line of data may name a dialect, but only the command line may load code.
        dialects = DIALECTS | {options.format: load_dialect(options.format)}
        dialects[dialects[options.format].name] = dialects[options.format]
        parse_case = functools.partial(_parse_case, defaults=defaults, dialects=dialects)
        if options.text:
            if sys.stdin.isatty():
                print("Paste the model's output, then press Ctrl-D.", file=sys.stderr)
            print(_explain(parse_case({"text": sys.stdin.buffer.read().decode("utf-8-sig")})))
            return 0
    except (OSError, ValueError) as error:
        source = "standard input is not UTF-8: " * isinstance(error, UnicodeError)
        print(f"callwright: error: {source}{error}", file=sys.stderr)
        return 1

    status = 0
    for number, line in enumerate(sys.stdin.buffer, 1):
        if not line.strip():
            continue
        try:
            result = dataclasses.asdict(parse_case(json.loads(line)))
        except (ValueError, RecursionError) as error:
            # Write a line anyway, so that output lines keep matching input lines.
            result, status = {"error": f"line {number}: {error}"}, 1
            hint = " (for a raw model output, use --text)" * isinstance(error, json.JSONDecodeError)
            print(f"callwright: error: {result['error']}{hint}", file=sys.stderr)
        print(json.dumps(result), flush=True)
    return status


def _declared_tools(options: argparse.Namespace) -> list[Any]:
    try:
        tools = json.loads(options.tools.read_bytes()) if options.tools else []
        if isinstance(tools, dict):
            tools = tools.get("tools", [tools])
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise ValueError("it must hold a list of tools")
        Toolbox(tools)  # a faulty tool is this file's fault, and not that of each line of input
    except (OSError, ValueError, RecursionError) as error:
        is_syntax = isinstance(error, json.JSONDecodeError | UnicodeError)
        cause = f"it is not valid JSON: {error}" if is_syntax else error
        raise ValueError(f"cannot read the tools in {options.tools}: {cause}") from error
    return [*tools, *({"name": name} for name in options.tool)]


def _parse_case(fields: Any, defaults: dict[str, Any], dialects: dict[str, Any]) -> Parsed:
    if not isinstance(fields, dict):
        raise ValueError("expected a JSON object")
    try:
        case = _Case.model_validate(defaults | {k: v for k, v in fields.items() if v is not None})
    except pydantic.ValidationError as error:
        faults = (f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        raise ValueError("; ".join(faults)) from error
    if case.format not in dialects:
        raise ValueError(f"format must be one of {', '.join(dialects)}, not {case.format!r}")
    return parse(
        case.text,
        Toolbox(case.tools),
        dialects[case.format],
        starts_in_reasoning=case.starts_in_reasoning,
        stopped=case.stopped,
        unknown_tools_as_calls=case.unknown_tools_as_calls,
    )


def _explain(parsed: Parsed) -> str:
    sections = {
        "Reasoning": parsed.reasoning,
        "Content": parsed.content,
        "Calls": "\n".join(f"{c.name} {write_json(c.arguments)}" for c in parsed.calls) or "(none)",
        "Diagnostics": "\n".join(f"{d.code}: {d.message}" for d in parsed.diagnostics),
    }
    shown = (f"{title}\n{textwrap.indent(text, '  ')}" for title, text in sections.items() if text)
    return "\n".join(shown)
