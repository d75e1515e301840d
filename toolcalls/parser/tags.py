"""Reads tags, including misspelled ones: `<function=f>`, `<=f>`, `<function name="f">`, `<f>`."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from callwright.toolcalls.parser.cursor import Cursor, Resumable
from callwright.toolcalls.toolbox import Toolbox

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_WRAPPER = re.compile(r"(tool|function)[ _-]?(calls?|use)")
_FUNCTION_WORDS = ("function", "functions", "func", "fn", "invoke", "tool", "call")
_PARAMETER_WORDS = ("parameter", "parameters", "param", "argument", "arg")
_NAMED = re.compile(r"(?P<keyword>\w*?)(?:[ _]+name)? *(?:[=:]+| ) *(?P<name>.+)")
_TAG_END = re.compile(r"[<>\n]")
_BARE_END = re.compile(r"[<>\n{(]")
_LONGEST = 200


@dataclass(frozen=True)
class Tag:
    text: str
    is_closing: bool
    inner: str
    keyword: str
    name: str | None
    """What follows the keyword and its separator."""

    @classmethod
    def of(cls, text: str) -> "Tag":
        inner = text.strip("<>| \t\r")
        is_closing = inner.startswith("/")
        inner = inner.strip("/ ")
        if named := _NAMED.fullmatch(inner):
            return cls(
                text, is_closing, inner, named["keyword"].lower(), named["name"].strip("\"' ()")
            )
        return cls(text, is_closing, inner, inner.lower(), None)

    @property
    def is_wrapper(self) -> bool:
        return self.text.startswith("<") and _WRAPPER.fullmatch(self.inner.lower()) is not None

    @property
    def opens_wrapper(self) -> bool:
        return self.is_wrapper and not self.is_closing

    @property
    def closes_wrapper(self) -> bool:
        return self.is_wrapper and self.is_closing

    @property
    def opens_call(self) -> bool:
        names_function = self.text.startswith("<") and self.says_function and bool(self.name)
        return not self.is_closing and (self.is_wrapper or names_function)

    @property
    def is_unfinished(self) -> bool:
        return self.text.startswith("<") and not self.text.endswith(">")

    @property
    def says_function(self) -> bool:
        return self.keyword in _FUNCTION_WORDS or _WRAPPER.fullmatch(self.keyword) is not None

    @property
    def says_parameter(self) -> bool:
        return self.keyword in _PARAMETER_WORDS

    def closes_function(self, name: str) -> bool:
        lost_slash = self.text == "<function>"
        return lost_slash or (self.is_closing and (self.says_function or self.inner == name))

    def closes_parameter(self, name: str) -> bool:
        lost_slash = self.text == "<parameter>"
        return lost_slash or (self.is_closing and (self.says_parameter or self.inner in (name, "")))

    def function_name(self, tools: Toolbox) -> str | None:
        """The name in a function's opener. Misspelled forms count only for a declared tool."""
        if self.is_closing or self.is_wrapper or (self.says_parameter and self.name):
            return None
        if self.name and (self.says_function or (not self.keyword and " " not in self.name)):
            return self.name
        glued = self.inner.removeprefix("function").lstrip("_-")
        return next((n for n in (self.inner, self.name, glued) if n and tools.resolve(n)), None)

    def parameter_name(self, declared: Collection[str]) -> str | None:
        """The name in a parameter's opener. Misspelled forms count only for a declared one."""
        if self.is_closing or (self.says_function and self.name):
            return None
        if self.name and self.says_parameter:
            return self.name
        if not self.text.startswith("<") and not self.text.endswith(">"):
            return None
        glued = self.inner.removeprefix("parameter").lstrip("_-.")
        return next((n for n in (self.inner, self.name, glued) if n in declared), None)


def peek_tag(cursor: Cursor) -> Resumable[Tag | None]:
    """The next tag. Models drop either bracket, so any short phrase is returned as a tag."""
    first = yield from cursor.peek()
    if not first or first in "{[":
        return None
    text = yield from cursor.peek_before(_TAG_END if first == "<" else _BARE_END, _LONGEST)
    if text is None:
        return None
    closed = yield from cursor.peek(len(text) + 1)
    return Tag.of(closed if closed.endswith(">") else text)
