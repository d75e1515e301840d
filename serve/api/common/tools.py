"""Converts every protocol's kinds of tool into the plain functions that templates expect."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field, model_validator

from callwright.serve.api.common.fields import ToolList
from callwright.serve.api.common.wire import Fields, Json, validated, without_nulls
from callwright.serve.chat.conversation import INPUT, Grammar, NamedTool
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit, check_prompt_text
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.json_text import write_json

ToolChoice = Literal["auto", "none", "required"] | NamedTool
ToolKind = Literal["function", "custom", "tool_search"]
_NAME = re.compile(r"[^<>\"\r\n]{1,128}")
_DEFAULT_NAMESPACE = "functions"


class ToolIdentity(NamedTuple):
    """A tool as the client knows it. The model may be shown another name, to keep names unique."""

    name: str
    namespace: str | None
    kind: ToolKind


class FunctionTool(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @model_validator(mode="before")
    @classmethod
    def _unnest(cls, value: Any) -> Any:
        is_nested = isinstance(value, dict) and isinstance(value.get("grammar"), dict)
        return value | value["grammar"] if is_nested else value


class CustomTool(Fields):
    name: str
    description: str = ""
    format: InputFormat = InputFormat()


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: ToolList = Field([])


class DeclaredTools:
    """A request's tools, each under the name that the model is shown.

    A deferred tool is not listed at the start of the prompt. Its definition appears where a tool
    search loads it, so that loading it does not invalidate the prefix cache.
    """

    def __init__(self) -> None:
        self.identities: dict[str, ToolIdentity] = {}
        self.diagnostics: list[Diagnostic] = []
        self._tools: dict[str, Json] = {}
        self._deferred: set[str] = set()
        self._unloaded: set[str] = set()  # the deferred tools that no search has loaded yet
        self._names: dict[tuple[str | None, str], str] = {}  # by the client's namespace and name
        self._grammars: dict[str, Grammar] = {}
        self._hosted: list[str] = []  # the types and names of the tools that we cannot run
        self._loaded_characters = 0

    def add(
        self,
        tool: Json | FunctionTool,
        namespace: str | None = None,
        kind: ToolKind = "function",
        *,
        defer: bool = False,
    ) -> str:
        """Returns the name that the model is shown."""
        if isinstance(tool, FunctionTool):
            function = tool.model_dump() | {"strict": tool.strict or None}
            tool = {"type": "function", "function": function}
        given: str = tool["function"]["name"]
        if not _NAME.fullmatch(given) or not _NAME.fullmatch(namespace or "_"):
            message = 'tools: a name must have 1 to 128 characters, and no <, >, " or line break'
            raise RequestError(f"{message}, unlike {given[:200]!r}", param="tools")
        if (key := _key(given, namespace)) in self._names:
            if not defer:
                raise RequestError(f"tools declares {given!r} twice", param="tools")
            if (name := self._names[key]) in self._deferred:
                self._tools[name] = _named(tool, name)
            return name
        check_limit("tools", len(self._tools) + 1, "the number of tools", "tools")
        # Prefer the bare name: the parser finds it whether or not the model writes the namespace.
        name = given
        while name in self._tools:
            name = f"{namespace or _DEFAULT_NAMESPACE}.{name}"
        self._names[key], self.identities[name] = name, ToolIdentity(given, namespace, kind)
        self._tools[name] = _named(tool, name)
        if defer:
            self._deferred.add(name)
            self._unloaded.add(name)
        return name

    def add_custom(
        self, fields: Any, path: str, namespace: str | None = None, *, defer: bool = False
    ) -> str:
        """Models know only functions, so a custom tool becomes one with a single string."""
        tool, text = validated(CustomTool, fields, path), {"type": "string"}
        form, has_grammar = tool.format, tool.format.type == "grammar"
        if has_grammar:
            rules = f"It must follow this {form.syntax} grammar:\n{form.definition}"
            text |= {"format": form.syntax, "description": rules}
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        function = FunctionTool(name=tool.name, description=tool.description, parameters=parameters)
        name = self.add(function, namespace, "custom", defer=defer)
        if has_grammar:
            self._grammars[name] = Grammar(form.definition, form.syntax)
        return name

    def leave_out(self, kind: Any, name: Any = None) -> None:
        self._hosted += [one for one in (kind, name) if isinstance(one, str)]
        note = f"this server cannot run a tool of type {kind!r:.100}, so the model was not shown it"
        self.diagnostics.append(Diagnostic(Code.TOOL_LEFT_OUT, note, ""))

    def stop_deferring(self, names: Iterable[str] | None = None) -> None:
        """Lists these tools, or all, at the start of the prompt, unless a search loaded them."""
        shown = set(self._unloaded if names is None else self._unloaded.intersection(names))
        self._deferred -= shown
        self._unloaded -= shown

    def load(self, names: Sequence[str]) -> str:
        """Returns the text that shows the model these tools where a search loaded them."""
        self._unloaded -= set(names)
        lines = [write_json(self._tools[name]) for name in names if name in self._deferred]
        # A small request could repeat a reference to a large definition many times.
        self._loaded_characters += sum(map(len, lines))
        check_prompt_text(self._loaded_characters, "tools")
        head = f"These tools can now be called: {', '.join(names) or 'none'}"
        return "\n".join([head, "<tools>", *lines, "</tools>"]) if lines else head

    def name_of(self, name: str, namespace: str | None = None) -> str:
        """The name that the model is shown for a tool. An undeclared tool keeps its own."""
        if namespace is None and (None, name) not in self._names:
            tools = self.identities.items()
            matches = [own for own, t in tools if name in (t.name, f"{t.namespace}.{t.name}")]
            return matches[0] if len(matches) == 1 else name
        return self._names.get(_key(name, namespace), name)

    def identity(self, name: str) -> ToolIdentity:
        """The client's name for a tool that the model called, which may not have been declared."""
        return self.identities.get(name, ToolIdentity(name, None, "function"))

    def conversation_fields(self, choice: ToolChoice, allowed: Sequence[str] | None = None) -> Json:
        """The fields of a Conversation that describe its tools."""
        forced = [choice.name] if isinstance(choice, NamedTool) else allowed
        own = [name for name in forced or self._tools if name in self._tools]
        hosted = [name for name in forced or self._hosted if name in self._hosted]
        if hosted and not own and choice not in ("auto", "none"):
            message = f"tool_choice forces {hosted[0]!r}, a hosted tool that this server cannot run"
            raise RequestError(message, param="tool_choice")
        if allowed is not None:
            allowed = [name for name in allowed if name in own or name not in hosted]
        if len(self._deferred) == len(self._tools):
            self.stop_deferring()
        elif choice not in ("auto", "none"):
            self.stop_deferring(forced or ())
        if choice == "required" and allowed is None and self._unloaded:
            allowed = [name for name in self._tools if name not in self._unloaded]
        tools = self._tools.items()
        return {
            "tools": [tool for name, tool in tools if name not in self._deferred],
            "deferred_tools": [tool for name, tool in tools if name in self._deferred],
            "input_grammars": self._grammars,
            "tool_choice": choice,
            "allowed_tools": allowed,
        }

    @property
    def function_names(self) -> list[str]:
        return [name for name, tool in self.identities.items() if tool.kind == "function"]


def custom_input(arguments: Json) -> str:
    """An unconstrained model may have misnamed a custom tool's one argument, or written several."""
    fallback = next(iter(arguments.values())) if len(arguments) == 1 else arguments
    value = arguments.get(INPUT, fallback)
    return value if isinstance(value, str) else write_json(value)


def _named(tool: Json, name: str) -> Json:
    return tool | {"function": without_nulls(tool["function"]) | {"name": name}}


def _key(name: str, namespace: str | None) -> tuple[str | None, str]:
    return None if namespace == _DEFAULT_NAMESPACE else namespace, name
