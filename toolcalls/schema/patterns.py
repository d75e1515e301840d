"""Matches schema patterns. It uses `regex`, which unlike `re` has a timeout and frees the GIL."""

import functools
import re

import regex

from callwright.toolcalls.schema.deadline import seconds_left

LONGEST_PATTERN = 10_000
_SECONDS = 1.0
_PIECE = re.compile(r"\{(\d{1,99})(?:,\d*)?\}|\\.|\[(?:\\.|[^\]\\])*+\]|.", re.DOTALL)


def matches(pattern: str, text: str) -> bool | None:
    """None for a pattern that cannot be read. Raises TimeoutError for one that takes too long."""
    seconds = min(seconds_left(), _SECONDS)
    if (compiled := _compile(pattern)) is None:
        return None
    return compiled.search(text, concurrent=True, timeout=seconds) is not None


@functools.lru_cache(256)
def _compile(pattern: str) -> "regex.Pattern[str] | None":
    if len(pattern) > LONGEST_PATTERN or _unrolled_length(pattern) > LONGEST_PATTERN:
        return None
    try:
        return regex.compile(pattern, cache_pattern=False)
    except Exception:  # not every fault in a pattern gives a regex.error
        return None


def _unrolled_length(pattern: str) -> int:
    """`regex` unrolls each repeat to its minimum count, so `(a{9999}){9999}` takes gigabytes."""
    groups, last = [0], 0
    for piece in _PIECE.finditer(pattern):
        if piece[0] == "(":
            groups.append(0)
        elif piece[1]:
            groups[-1] += last * max(int(piece[1]) - 1, 0)
        else:
            last = groups.pop() if piece[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)
