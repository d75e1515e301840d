"""Every protocol's kinds of tool, as the plain functions that a template can show."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator

from callwright.serve.api.common.wire import Fields, Json, Many, limited, validated, without_nulls
from callwright.serve.chat.conversation import INPUT, Grammar, NamedTool
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit, check_prompt_text
from callwright.toolcalls.events import Code, Diagnostic
from callwright.toolcalls.json_text import write_json

ToolFields = Annotated[Many[Json], limited("tools")]

_NAME = re.compile(r"[^<>\"\r\n]{1,128}")
_DEFAULT_NAMESPACE = "functions"


class Origin(NamedTuple):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "tool_search"] = "function"


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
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


class Custom(Fields):
    name: str
    description: str = ""
    format: InputFormat = InputFormat()


class DeclaredTools:
    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}
        """By the name that the model is shown."""
        self.diagnostics: list[Diagnostic] = []
        self._tools: dict[str, Json] = {}
        self._deferred: set[str] = set()
        self._unseen: set[str] = set()
        self._names: dict[tuple[str | None, str], str] = {}
        self._grammars: dict[str, Grammar] = {}
        self._left_out: list[str] = []
        self._loaded_characters = 0

    def add(self, tool: Json, origin: Origin, *, is_deferred: bool = False) -> str:
        """A deferred tool stays out of the prompt's head, so that loading it keeps the cache."""
        if not _NAME.fullmatch(origin.name) or not _NAME.fullmatch(origin.namespace or "_"):
            message = 'tools: a name must have 1 to 128 characters, and no <, >, " or line break'
            raise RequestError(f"{message}, unlike {origin.name[:200]!r}", param="tools")
        if (key := _key(origin.name, origin.namespace)) in self._names:
            if not is_deferred:
                raise RequestError(f"tools declares {origin.name!r} twice", param="tools")
            if (name := self._names[key]) in self._deferred:
                self._tools[name] = _named(tool, name)
            return name
        check_limit("tools", len(self._tools) + 1, "the number of tools", "tools")
        # Under its bare name, a tool is found whether or not the model writes its namespace.
        name = origin.name
        while name in self._tools:
            name = f"{origin.namespace or _DEFAULT_NAMESPACE}.{name}"
        self._names[key], self.origins[name] = name, origin
        self._tools[name] = _named(tool, name)
        if is_deferred:
            self._deferred.add(name)
            self._unseen.add(name)
        return name

    def add_function(self, function: Function, origin: Origin, *, is_deferred: bool = False) -> str:
        fields = function.model_dump() | {"strict": function.strict or None}
        return self.add({"type": "function", "function": fields}, origin, is_deferred=is_deferred)

    def add_custom(
        self, fields: Any, path: str, namespace: str | None = None, *, is_deferred: bool = False
    ) -> str:
        """The model knows only functions, so this becomes one with a single string."""
        custom, text = validated(Custom, fields, path), {"type": "string"}
        form, has_grammar = custom.format, custom.format.type == "grammar"
        if has_grammar:
            rules = f"It must follow this {form.syntax} grammar:\n{form.definition}"
            text |= {"format": form.syntax, "description": rules}
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        function = Function(name=custom.name, description=custom.description, parameters=parameters)
        origin = Origin(custom.name, namespace, "custom")
        name = self.add_function(function, origin, is_deferred=is_deferred)
        if has_grammar:
            self._grammars[name] = Grammar(form.definition, form.syntax)
        return name

    def leave_out(self, kind: Any, name: Any = None) -> None:
        self._left_out += [one for one in (kind, name) if isinstance(one, str)]
        message = (
            f"this server cannot run a tool of type {kind!r:.100}, so the model was not shown it"
        )
        self.diagnostics.append(Diagnostic(Code.TOOL_LEFT_OUT, message, ""))

    def show_at_once(self, names: Iterable[str] | None = None) -> None:
        """Stop deferring tools that nothing has loaded: these, or all."""
        shown = set(self._unseen if names is None else self._unseen.intersection(names))
        self._deferred -= shown
        self._unseen -= shown

    def load(self, names: Sequence[str]) -> str:
        """Text that shows the model these tools, for the place where they were loaded."""
        self._unseen -= set(names)
        lines = [write_json(self._tools[name]) for name in names if name in self._deferred]
        # A reference of a few bytes stands for a whole definition, and may be repeated.
        self._loaded_characters += sum(map(len, lines))
        check_prompt_text(self._loaded_characters, "tools")
        head = f"These tools can now be called: {', '.join(names) or 'none'}"
        return "\n".join([head, "<tools>", *lines, "</tools>"]) if lines else head

    def name_of(self, name: str, namespace: str | None = None) -> str:
        """The model's name for a tool, which need not be declared."""
        if namespace is None and (None, name) not in self._names:
            matches = [own for own, origin in self.origins.items() if name in _spellings(origin)]
            return matches[0] if len(matches) == 1 else name
        return self._names.get(_key(name, namespace), name)

    def conversation_fields(
        self,
        choice: Literal["auto", "none", "required"] | NamedTool,
        allowed: Sequence[str] | None = None,
    ) -> Json:
        forced = [choice.name] if isinstance(choice, NamedTool) else allowed
        own = [name for name in forced or self._tools if name in self._tools]
        hosted = [name for name in forced or self._left_out if name in self._left_out]
        if hosted and not own and choice not in ("auto", "none"):
            message = f"tool_choice forces {hosted[0]!r}, a hosted tool that this server cannot run"
            raise RequestError(message, param="tool_choice")
        if allowed is not None:
            allowed = [name for name in allowed if name in own or name not in hosted]
        if len(self._deferred) == len(self._tools):
            self.show_at_once()
        elif choice not in ("auto", "none"):
            self.show_at_once(forced or ())
        if choice == "required" and allowed is None and self._unseen:
            allowed = [name for name in self._tools if name not in self._unseen]
        return {
            "tools": [tool for name, tool in self._tools.items() if name not in self._deferred],
            "deferred_tools": [
                tool for name, tool in self._tools.items() if name in self._deferred
            ],
            "input_grammars": self._grammars,
            "tool_choice": choice,
            "allowed_tools": allowed,
        }

    @property
    def function_names(self) -> list[str]:
        return [name for name, origin in self.origins.items() if origin.kind == "function"]


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: ToolFields = Field([])


def custom_input(arguments: Json) -> str:
    """An unconstrained model may have named its one argument otherwise, or given several."""
    value = arguments.get(
        INPUT, next(iter(arguments.values())) if len(arguments) == 1 else arguments
    )
    return value if isinstance(value, str) else write_json(value)


def _named(tool: Json, name: str) -> Json:
    return tool | {"function": without_nulls(tool["function"]) | {"name": name}}


def _key(name: str, namespace: str | None) -> tuple[str | None, str]:
    return None if namespace == _DEFAULT_NAMESPACE else namespace, name


def _spellings(origin: Origin) -> tuple[str, str]:
    return origin.name, f"{origin.namespace}.{origin.name}"
