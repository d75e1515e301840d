"""JSON Schema's patterns and formats, as terminals over raw text."""

import re

import llguidance

from callwright.toolcalls.grammar.rules import ANY_TEXT, TooLargeError, either
from callwright.toolcalls.schema.patterns import LONGEST_PATTERN

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_TEXT = rf"([A-Za-z0-9._~:/?@!$&'()*+,;=\[\]-]|%{_HEX}{_HEX})*"


def _groups(fewest: int, most: int) -> str:
    some = f"({_GROUP}(:{_GROUP}){{{max(fewest - 1, 0)},{most - 1}}})" if most else ""
    return f"{some}?" if some and not fewest else some


_SHORT_IPV6 = "|".join(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_groups(8, 8)}|{_SHORT_IPV6}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|.", re.DOTALL)


def format_pattern(name: str) -> str | None:
    return f"^({_FORMATS[name]})$" if name in _FORMATS else None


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
