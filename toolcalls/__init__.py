"""Dialects of tool calls, and the parser that reads them. Pure Python: no JAX."""

from callwright.toolcalls.dialects import DIALECTS, Dialect
from callwright.toolcalls.events import Call, Content, Diagnostic, Parsed, Reasoning
from callwright.toolcalls.parser.streaming import Parser, parse
from callwright.toolcalls.toolbox import Toolbox

__all__ = [
    "DIALECTS",
    "Call",
    "Content",
    "Diagnostic",
    "Dialect",
    "Parsed",
    "Parser",
    "Reasoning",
    "Toolbox",
    "parse",
]
