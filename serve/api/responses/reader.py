"""From a Responses request and its items to a conversation."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from callwright.serve.api.common.content import (
    SEPARATOR,
    ContentReader,
    joined,
    merge_replies,
    unseal,
)
from callwright.serve.api.common.tools import (
    AllowedTools,
    DeclaredTools,
    Function,
    Origin,
    ToolFields,
)
from callwright.serve.api.common.wire import Fields, Json, Many, validated
from callwright.serve.api.responses.request import ResponsesBody
from callwright.serve.chat.conversation import INPUT, Conversation, Message, NamedTool, PastCall
from callwright.serve.errors import RequestError
from callwright.toolcalls.events import Call
from callwright.toolcalls.history import arguments_as_object
from callwright.toolcalls.json_text import write_json

_TOOL_SEARCH = "tool_search"


class MessageItem(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None


class TextPart(Fields):
    text: str = ""


class ReasoningItem(Fields):
    content: Many[TextPart] = Field([])
    summary: Many[TextPart] = Field([])
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        content, summary = (
            joined(one.text for one in parts) for parts in (self.content, self.summary)
        )
        return content or unseal(self.encrypted_content) or summary


class CallItem(Fields):
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None


class ResultItem(Fields):
    call_id: str | None = None
    output: Any = None


class ToolList(Fields):
    name: str = ""
    description: str = ""
    tools: ToolFields = Field([])


class ResponsesReader:
    def __init__(self, body: ResponsesBody) -> None:
        self.tools = DeclaredTools()
        self._body, self._content = body, ContentReader(SEPARATOR)
        self._messages = [Message("system", body.instructions)] if body.instructions else []

    def read(self, items: Sequence[Json], first_index: int) -> Conversation:
        """`items` are those of earlier responses, and from `first_index` the request's own."""
        body = self._body
        for name in ("background", "conversation", "prompt"):
            if getattr(body, name):
                raise RequestError(f"{name} is not supported by this server", param=name)
        self._declare(body.tools, "tools")
        for index, item in enumerate(items, -first_index):
            self._read_item(item, f"input[{index}]")
        if not self._messages:
            raise RequestError("input is empty", param="input")
        if self.tools.name_of(_TOOL_SEARCH) not in self.tools.origins:
            self.tools.show_at_once()
        return Conversation(
            self._content.with_pictures(merge_replies(self._messages)),
            **self._choose(),
            **body.conversation_fields(),
            parallel_calls=body.parallel_tool_calls,
            answer=body.answer_form(body.text.format.to_answer("text.format")),
            effort=body.reasoning.effort,
            diagnostics=self.tools.diagnostics + self._content.diagnostics,
        )

    def _declare(
        self, tools: list[Json], path: str, group: ToolList | None = None, *, is_late: bool = False
    ) -> list[str]:
        names, namespace = [], group.name if group else None
        # A tool outside any namespace has the first claim on its name.
        for index, tool in sorted(
            enumerate(tools), key=lambda one: one[1].get("type") == "namespace"
        ):
            at, kind = f"{path}[{index}]", tool.get("type")
            is_deferred = is_late or tool.get("defer_loading") is True
            if group:
                about = f"In {group.name}. {group.description * (index == 0)}".strip()
                tool = tool | {"description": f"[{about}] {tool.get('description') or ''}"}
            if kind == "namespace" and group is None:
                inner = validated(ToolList, tool, at)
                names += self._declare(inner.tools, f"{at}.tools", inner, is_late=is_late)
            elif kind == "custom":
                names.append(self.tools.add_custom(tool, at, namespace, is_deferred=is_deferred))
            elif kind in ("function", None):
                function = validated(Function, tool, at)
                origin = Origin(function.name, namespace)
                names.append(self.tools.add_function(function, origin, is_deferred=is_deferred))
            elif kind == _TOOL_SEARCH and tool.get("execution") == "client":
                function = validated(Function, tool | {"name": kind}, at)
                origin = Origin(_TOOL_SEARCH, kind="tool_search")
                names.append(self.tools.add_function(function, origin, is_deferred=is_late))
            else:
                self.tools.leave_out(kind)
        return names

    def _read_item(self, item: Json, path: str) -> None:
        match kind := item.get("type") or "message":
            case "message":
                message = validated(MessageItem, item, path)
                text = self._content.text(message.content, f"{path}.content")
                if message.role == "assistant":
                    self._extend_reply(content=text)
                else:
                    self._messages.append(
                        Message("user" if message.role == "user" else "system", text)
                    )
            case "reasoning":
                self._extend_reply(reasoning=validated(ReasoningItem, item, path).text)
            case "function_call" | "custom_tool_call":
                self._read_call(item, path)
            case "tool_search_call":
                self._read_call(item | {"name": _TOOL_SEARCH}, path)
            case "function_call_output" | "custom_tool_call_output":
                result = validated(ResultItem, item, path)
                output = result.output
                output = output if isinstance(output, str | list | None) else write_json(output)
                text = self._content.text(output, f"{path}.output", is_result=True)
                self._messages.append(Message("tool", text, call_id=result.call_id))
            case "tool_search_output":
                call_id = validated(ResultItem, item, path).call_id
                self._messages.append(Message("tool", self._load(item, path), call_id=call_id))
            case "additional_tools" if all(one.role == "system" for one in self._messages):
                self._declare(validated(ToolList, item, path).tools, f"{path}.tools")
            case "additional_tools":
                self._messages.append(Message("system", self._load(item, path)))
            case _:
                self._content.leave_out(path, str(kind))

    def _read_call(self, item: Json, path: str) -> None:
        call = validated(CallItem, item, path)
        arguments = (
            arguments_as_object(call.arguments) if call.input is None else {INPUT: call.input}
        )
        name = self.tools.name_of(call.name, call.namespace)
        self._extend_reply(calls=[PastCall(call.call_id, Call(name, arguments))])

    def _load(self, item: Json, path: str) -> str:
        tools = validated(ToolList, item, path).tools
        return self.tools.load(self._declare(tools, f"{path}.tools", is_late=True))

    def _extend_reply(self, content: str = "", **fields: Any) -> None:
        if content or any(fields.values()):
            self._messages.append(Message("assistant", content, **fields))

    def _choose(self) -> Json:
        match choice := self._body.tool_choice:
            case "auto" | "none" | "required":
                return self.tools.conversation_fields(choice)
            case {"type": "allowed_tools"}:
                allowed = validated(AllowedTools, choice, "tool_choice")
                names = [name for one in allowed.tools for name in self._chosen(one)]
                return self.tools.conversation_fields(allowed.mode, names)
            case {"type": "namespace"}:
                return self.tools.conversation_fields("required", self._chosen(choice))
        return self.tools.conversation_fields(NamedTool(self._chosen(choice)[0]))

    def _chosen(self, choice: Any) -> list[str]:
        match choice:
            case {"type": "function" | "custom", "name": str(name)}:
                namespace = choice.get("namespace")
                return [self.tools.name_of(name, str(namespace) if namespace else None)]
            case {"type": "namespace", "name": str(name)}:
                origins = self.tools.origins.items()
                return [own for own, origin in origins if origin.namespace == name] or [name]
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                return [kind]
        message = (
            'tool_choice must be "auto", "none", "required", allowed_tools, or '
            '{"type": "function", "name": ...}'
        )
        raise RequestError(message, param="tool_choice")
