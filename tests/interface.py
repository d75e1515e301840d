"""Describes the public interface as JSON, to compare it with the list of an earlier release."""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

# Written from commit c3c1409 with the functions below. Entries may be added, but never changed.
PINNED = json.loads((Path(__file__).parent / "fixtures" / "interface.json").read_text())


def parameters_of(function):
    """Each as in a signature: `name` or `name=DEFAULT`, with `*` before the keyword-only ones."""
    described = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.KEYWORD_ONLY and "*" not in described:
            described.append("*")
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        default = "" if one.default is one.empty else f"={_literal(one.default)}"
        described.append(f"{stars}{one.name}{default}")
    return described


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        return [one.name for one in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def flags_of(parser):
    """For each command and flag, as `serve --port`, its default and its choices."""
    (commands,) = (one for one in parser._actions if isinstance(one, argparse._SubParsersAction))
    return {
        f"{name} {flag}": {
            "default": _literal(action.default),
            "takes_value": action.nargs != 0,
            "required": action.required,
            "choices": list(action.choices or ()),
        }
        for name, command in commands.choices.items()
        for action in command._actions
        for flag in action.option_strings or [f"<{action.dest}>"]
        if not isinstance(action, argparse._HelpAction)
    }


def _literal(value):
    is_plain = value is None or type(value) in (bool, int, float, str) or value == ()
    return repr(value) if is_plain else "..."
