"""Loads what the operator names on the command line as `module:NAME` or `file.py:NAME`."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import TypeVar

from callwright.toolcalls.dialects import DIALECTS, Dialect

_T = TypeVar("_T")


def load_plugin(reference: str, kind: type[_T]) -> _T:
    source, _, name = reference.rpartition(":")
    if not source:
        raise ValueError(f"{reference!r} must be module:NAME or file.py:NAME")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # an installed command does not search the working directory
    try:
        file = source.endswith(".py") and str(Path(source).expanduser())
        names = runpy.run_path(file) if file else vars(importlib.import_module(source))
    except Exception as error:  # loading runs the operator's code, which can fail in any way
        raise ValueError(f"cannot load {reference!r}: {type(error).__name__}: {error}") from error
    if not isinstance(found := names.get(name), kind):
        raise ValueError(f"{source} has no {kind.__name__} named {name}")
    return found


def load_dialect(reference: str) -> Dialect:
    """Takes the name of a built-in dialect, or a plugin reference."""
    if ":" in reference:
        return load_plugin(reference, Dialect)
    if reference not in DIALECTS:
        known = ", ".join(DIALECTS)
        raise ValueError(f"unknown tool format {reference!r}; use {known}, or file.py:NAME")
    return DIALECTS[reference]
