"""The tools that a request declares."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jsonschema
import referencing

from callwright.toolcalls.events import Call
from callwright.toolcalls.schema import Schema

_PREFIX_END = re.compile(r"[.:/]")


class Toolbox:
    def __init__(self, tools: Iterable[Mapping[str, Any]] = ()) -> None:
        """Each tool is `{name, parameters}`, bare or under `function` as OpenAI nests it."""
        functions = [tool.get("function", tool) for tool in tools]
        if not all(isinstance(f, Mapping) and isinstance(f.get("name"), str) for f in functions):
            raise ValueError("every tool needs a name")
        self._parameters = {one["name"]: one.get("parameters") or {} for one in functions}
        self.names = tuple(self._parameters)
        self.schema = functools.cache(lambda name: Schema(self._parameters.get(name)))

    def resolve(self, written: str) -> str | None:
        """The declared name that the model meant. A near miss is not guessed at: it would run."""
        if written in self._parameters:
            return written
        endings = (written[prefix.end() :] for prefix in _PREFIX_END.finditer(written[:256]))
        matches = [ending for ending in endings if ending in self._parameters]
        return matches[0] if len(matches) == 1 else None

    def breach(self, call: Call) -> str | None:
        """How the arguments break the tool's schema, if they do."""
        schema = self._parameters[call.name]
        try:
            validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
            # With a registry of its own, a remote $ref is an error and never a download.
            errors = validator(schema, registry=referencing.Registry()).iter_errors(call.arguments)
            found = [f"{error.json_path}: {error.message[:200]}" for error in errors]
        except Exception:  # a faulty schema fails in many ways, and is no fault of the call
            return None
        return "; ".join(found[:10]) or None
