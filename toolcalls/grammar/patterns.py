"""JSON Schema's patterns, as terminals over raw text."""

import re

import llguidance

from callwright.toolcalls.grammar.rules import ANY_TEXT, TooLargeError, either
from callwright.toolcalls.schema.patterns import LONGEST_PATTERN

_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|.", re.DOTALL)


def check_length(pattern: str) -> None:
    """llguidance takes time quadratic in a pattern's length, and cannot be interrupted."""
    if len(pattern) > LONGEST_PATTERN:
        raise TooLargeError(f"a pattern has more than {LONGEST_PATTERN} characters")


def unanchored(pattern: str) -> str:
    """A terminal for any text that contains a match, as JSON Schema's patterns are searches."""
    check_length(pattern)
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return either(map(_unanchored_branch, branches))


def _unanchored_branch(pieces: list[str]) -> str:
    from_start, to_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    body = "".join(pieces[from_start : len(pieces) - to_end])
    # In JSON Schema, as in JavaScript, \d and \w are ASCII.
    regex = f"/(?:{llguidance.regex_to_lark(body, 'dw')})/"
    return " ".join([ANY_TEXT] * (not from_start) + [regex] + [ANY_TEXT] * (not to_end))
