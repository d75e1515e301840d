"""Turns a Responses request, with the stored responses that it refers to, into a Conversation."""

from collections.abc import Iterator
from typing import Any

from callwright.serve.api.common.content import (
    ContentReader,
    decode_reasoning,
    joined,
    merge_replies,
)
from callwright.serve.api.common.ignored_fields import ignored_field_diagnostics
from callwright.serve.api.common.tools import AllowedTools, DeclaredTools, FunctionTool
from callwright.serve.api.common.wire import Json, dump, validated, without_nulls
from callwright.serve.api.responses import request
from callwright.serve.api.responses.request import ToolGroup
from callwright.serve.api.responses.store import NOT_STORED, ResponseStore
from callwright.serve.chat.conversation import INPUT, Conversation, Message, NamedTool, PastCall
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.toolcalls.events import Call
from callwright.toolcalls.history import arguments_as_object
from callwright.toolcalls.json_text import write_json

_TOOL_SEARCH = "tool_search"


class ResponsesReader:
    def __init__(self, body: request.ResponsesBody, store: ResponseStore) -> None:
        self.tools, self._body, self._content = DeclaredTools(), body, ContentReader()
        self._earlier = _earlier_items(body.previous_response_id, store)
        self.items = [*self._earlier, *_resolve_references(body.input, store)]
        self._messages = [Message("system", body.instructions)] if body.instructions else []

    def read(self) -> Conversation:
        body = self._body
        for name in ("background", "conversation", "prompt"):
            if getattr(body, name):
                raise RequestError(f"{name} is not supported by this server", param=name)
        self._declare(body.tools, "tools")
        for index, item in enumerate(self.items, -len(self._earlier)):
            self._read_item(item, f"input[{index}]")
            if index == -1:  # the last response may have had no output
                self._extend_reply()
        if not self._messages:
            raise RequestError("input is empty", param="input")
        if self.tools.name_of(_TOOL_SEARCH) not in self.tools.identities:
            self.tools.stop_deferring()  # there is no search that could load them
        messages = merge_replies(self._messages)
        return Conversation(
            self._content.with_media(messages),
            **self._tool_fields(),
            **body.conversation_fields(messages[-1], continues_by_default=False),
            **body.thinking_fields(),
            parallel_calls=body.parallel_tool_calls,
            **body.answer_fields(),
            diagnostics=[
                *ignored_field_diagnostics(body),
                *self.tools.diagnostics,
                *self._content.diagnostics,
            ],
        )

    def _declare(
        self, tools: list[Json], path: str, group: ToolGroup | None = None, *, defer: bool = False
    ) -> list[str]:
        names, namespace = [], group.name if group else None
        # Namespaces go last, so that a tool outside them keeps its bare name in a clash.
        ordered = sorted(enumerate(tools), key=lambda one: one[1].get("type") == "namespace")
        for index, tool in ordered:
            at, kind = f"{path}[{index}]", tool.get("type")
            is_deferred = defer or tool.get("defer_loading") is True
            if group:
                about = f"In {group.name}. {group.description * (index == 0)}".strip()
                tool = tool | {"description": f"[{about}] {tool.get('description') or ''}"}
            if kind == "namespace" and group is None:
                inner = validated(ToolGroup, tool, at)
                names += self._declare(inner.tools, f"{at}.tools", inner, defer=defer)
            elif kind == "custom":
                names.append(self.tools.add_custom(tool, at, namespace, defer=is_deferred))
            elif kind in ("function", None):
                function = validated(FunctionTool, tool, at)
                names.append(self.tools.add(function, namespace, defer=is_deferred))
            elif kind == _TOOL_SEARCH and tool.get("execution") == "client":
                function = validated(FunctionTool, tool | {"name": kind}, at)
                names.append(self.tools.add(function, kind="tool_search", defer=defer))
            else:
                self.tools.leave_out(kind)
        return names

    def _read_item(self, item: Json, path: str) -> None:
        match kind := item.get("type") or "message":
            case "message":
                message = validated(request.MessageItem, item, path)
                text = self._content.text(message.content, f"{path}.content")
                if message.role == "assistant":
                    self._extend_reply(content=text)
                else:
                    is_user = message.role == "user"
                    self._messages.append(Message("user" if is_user else "system", text))
            case "reasoning":
                reasoning = validated(request.ReasoningItem, item, path)
                self._extend_reply(reasoning=_reasoning_text(reasoning))
            case "function_call" | "custom_tool_call":
                self._read_call(item, path)
            case "tool_search_call":
                self._read_call(item | {"name": _TOOL_SEARCH}, path)
            case "function_call_output" | "custom_tool_call_output":
                result = validated(request.ResultItem, item, path)
                output = result.output
                output = output if isinstance(output, str | list | None) else write_json(output)
                text = self._content.text(output, f"{path}.output")
                self._messages.append(Message("tool", text, call_id=result.call_id))
            case "tool_search_output":
                call_id = validated(request.ResultItem, item, path).call_id
                self._messages.append(Message("tool", self._load(item, path), call_id=call_id))
            case "additional_tools" if all(one.role == "system" for one in self._messages):
                self._declare(validated(ToolGroup, item, path).tools, f"{path}.tools")
            case "additional_tools":
                self._messages.append(Message("system", self._load(item, path)))
            case _:
                self._content.leave_out(path, str(kind))

    def _read_call(self, item: Json, path: str) -> None:
        call = validated(request.CallItem, item, path)
        is_custom = call.input is not None
        arguments = {INPUT: call.input} if is_custom else arguments_as_object(call.arguments)
        name = self.tools.name_of(call.name, call.namespace)
        self._extend_reply(calls=[PastCall(call.call_id, Call(name, arguments))])

    def _load(self, item: Json, path: str) -> str:
        tools = validated(ToolGroup, item, path).tools
        return self.tools.load(self._declare(tools, f"{path}.tools", defer=True))

    def _extend_reply(self, content: str = "", **fields: Any) -> None:
        # Past ids stand for all up to the last reply, so there even an empty one counts.
        if content or any(fields.values()) or self._body.past_token_ids:
            self._messages.append(Message("assistant", content, **fields))

    def _tool_fields(self) -> Json:
        match choice := self._body.tool_choice:
            case "auto" | "none" | "required":
                return self.tools.conversation_fields(choice)
            case {"type": "allowed_tools"}:
                allowed = validated(AllowedTools, choice, "tool_choice")
                names = [name for one in allowed.tools for name in self._names(one)]
                return self.tools.conversation_fields(allowed.mode, names)
            case {"type": "namespace"}:
                return self.tools.conversation_fields("required", self._names(choice))
        return self.tools.conversation_fields(NamedTool(self._names(choice)[0]))

    def _names(self, choice: Any) -> list[str]:
        match choice:
            case {"type": "function" | "custom", "name": str(name)}:
                namespace = choice.get("namespace")
                return [self.tools.name_of(name, str(namespace) if namespace else None)]
            case {"type": "namespace", "name": str(name)}:
                tools = self.tools.identities.items()
                return [own for own, tool in tools if tool.namespace == name] or [name]
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                return [kind]
        named = '{"type": "function", "name": ...}'
        message = f'tool_choice must be "auto", "none", "required", allowed_tools, or {named}'
        raise RequestError(message, param="tool_choice")


def _earlier_items(response_id: str | None, store: ResponseStore) -> list[Json]:
    if response_id is None:
        return []
    if stored := store.get(response_id):
        return stored.items
    message = f"previous_response_id {response_id!r} {NOT_STORED}"
    raise RequestError(message, param="previous_response_id", code="previous_response_not_found")


def _resolve_references(items: list[Json], store: ResponseStore) -> Iterator[Json]:
    characters = 0
    for item in items:
        if item.get("type") != "item_reference" and without_nulls(item).keys() != {"id"}:
            yield item
        elif found := store.output_item(str(item.get("id"))):
            characters += len(dump(found))
            check_limit("body_bytes", characters, "the size of the items referred to", "input")
            yield found
        else:
            raise RequestError(f"the item {item.get('id')!r:.200} {NOT_STORED}", param="input")


def _reasoning_text(item: request.ReasoningItem) -> str:
    content, summary = (joined(one.text for one in parts) for parts in (item.content, item.summary))
    return content or decode_reasoning(item.encrypted_content) or summary
