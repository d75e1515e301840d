"""The tools that a request declares."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from callwright.toolcalls.events import Call
from callwright.toolcalls.schema.document import Schema

_PREFIX_END = re.compile(r"[.:/]")
_NAME = re.compile(r"[\w.:/ -]{1,128}")


class Toolbox:
    def __init__(
        self, tools: Iterable[Mapping[str, Any]] = (), *, allowed: Collection[str] | None = None
    ) -> None:
        """Each tool is `{name, parameters}`, bare or under `function` as OpenAI nests it.

        `allowed` names those that may be called, if not all may.
        """
        functions = [tool.get("function", tool) for tool in tools]
        if not all(isinstance(f, Mapping) and isinstance(f.get("name"), str) for f in functions):
            raise ValueError("every tool needs a name")
        self._parameters = {one["name"]: one.get("parameters") or {} for one in functions}
        self.names = tuple(name for name in self._parameters if allowed is None or name in allowed)
        self.strict = {one["name"] for one in functions if one.get("strict") is True}
        self.schema = functools.cache(lambda name: Schema(self._parameters.get(name)))

    def resolve(self, written: str) -> str | None:
        """The declared name, less any prefix. Typos are not corrected: the wrong tool might run."""
        matches = self._matches(written)
        return matches[0] if len(matches) == 1 and matches[0] in self.names else None

    def is_undeclared(self, written: str) -> bool:
        """False for a tool that is declared but not allowed, which a client would run."""
        return bool(_NAME.fullmatch(written)) and not self._matches(written)

    def breach(self, call: Call) -> str | None:
        """How the arguments break the tool's schema, if they do."""
        schema = self.schema(call.name)
        return "; ".join(schema.errors(call.arguments, schema.root)) or None

    def _matches(self, written: str) -> list[str]:
        endings = (written[prefix.end() :] for prefix in _PREFIX_END.finditer(written[:256]))
        candidates = [written] if written in self._parameters else endings
        return [name for name in candidates if name in self._parameters]
