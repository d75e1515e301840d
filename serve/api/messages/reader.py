"""Turns a Messages request into a Conversation."""

import dataclasses
import re
from typing import Any

from callwright.serve.api.common.content import (
    ContentReader,
    decode_reasoning,
    joined,
    merge_replies,
)
from callwright.serve.api.common.ignored_fields import ignored_field_diagnostics
from callwright.serve.api.common.tools import DeclaredTools, FunctionTool, ToolChoice
from callwright.serve.api.common.wire import Json, validated
from callwright.serve.api.messages import request
from callwright.serve.chat.conversation import Conversation, Message, NamedTool, PastCall
from callwright.serve.errors import RequestError
from callwright.toolcalls.events import Call
from callwright.toolcalls.history import arguments_as_object

# Claude Code starts its system prompt with this line. It varies, which would defeat prefix caching.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


class MessagesReader:
    def __init__(self, body: request.MessagesBody) -> None:
        self.tools, self._body, self._content = DeclaredTools(), body, ContentReader()
        self.eager_tools: dict[str, bool] = {}  # of those that say whether to stream arguments

    def read(self) -> Conversation:
        body = self._body
        for index, tool in enumerate(body.tools):
            self._declare(tool, f"tools[{index}]")
        if any(str(tool.get("type")).startswith("tool_search") for tool in body.tools):
            self.tools.stop_deferring()  # we cannot run the hosted search that would load them

        system = _BILLING_HEADER.sub("", self._content.text(body.system, "system"))
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(body.messages):
            path = f"messages[{index}].content"
            if turn.role == "assistant":
                messages.append(self._assistant(turn, path))
            else:
                messages += self._user_or_system(turn, path)
        messages = merge_replies(messages)
        return Conversation(
            self._content.with_media(messages),
            **self.tools.conversation_fields(self._tool_choice()),
            **body.conversation_fields(messages[-1]),
            # In this protocol, thinking is off unless the request turns it on.
            **body.thinking_fields(body.output_config.effort, by_default=False),
            parallel_calls=not body.tool_choice.disable_parallel_tool_use,
            **body.answer_fields(),
            diagnostics=[
                *ignored_field_diagnostics(body),
                *self.tools.diagnostics,
                *self._content.diagnostics,
            ],
        )

    def _declare(self, fields: Json, path: str, *, defer: bool = False) -> list[str]:
        if fields.get("type") not in (None, "custom"):
            self.tools.leave_out(fields["type"], fields.get("name"))
            return []
        tool = validated(request.ToolParam, fields, path)
        if tool.eager_input_streaming is not None:
            self.eager_tools[tool.name] = tool.eager_input_streaming
        function = FunctionTool(**tool.model_dump(), parameters=tool.input_schema)
        return [self.tools.add(function, defer=defer or tool.defer_loading)]

    def _tool_choice(self) -> ToolChoice:
        choice = self._body.tool_choice
        if choice.type != "tool":
            return "required" if choice.type == "any" else choice.type
        if choice.name is None:
            raise RequestError("tool_choice of type tool needs a name", param="tool_choice.name")
        return NamedTool(choice.name)

    def _assistant(self, turn: request.MessageParam, path: str) -> Message:
        texts, reasoning, calls = [], [], []
        for index, block in enumerate(turn.content):
            at = f"{path}[{index}]"
            if block.get("type") == "tool_use":
                use = validated(request.ToolUseBlock, block, at)
                calls.append(PastCall(use.id, Call(use.name, arguments_as_object(use.input))))
            elif block.get("type") == "thinking":
                thinking = validated(request.ThinkingBlock, block, at)
                reasoning.append(thinking.thinking or decode_reasoning(thinking.signature))
            else:
                texts.append(self._content.part(block, at))
        return Message("assistant", joined(texts), reasoning=joined(reasoning), calls=calls)

    def _user_or_system(self, turn: request.MessageParam, path: str) -> list[Message]:
        """Tool results arrive inside a user message. Templates want one message for each."""
        results, rest = [], []
        for index, block in enumerate(turn.content):
            if block.get("type") == "tool_result":
                results.append(self._result(block, f"{path}[{index}]"))
            else:
                rest.append(self._part(block, f"{path}[{index}]"))
        text = joined(rest)
        # A user message makes templates drop earlier reasoning, so reminders join the last result.
        if results and all(one.lstrip().startswith("<system-reminder>") for one in rest):
            last = results.pop()
            return [*results, dataclasses.replace(last, content=joined([last.content, text]))]
        return [*results, Message(turn.role, text)] if text or not results else results

    def _result(self, block: Json, path: str) -> Message:
        result = validated(request.ToolResultBlock, block, path)
        parts = enumerate(result.content)
        text = joined(self._part(one, f"{path}.content[{i}]") for i, one in parts)
        # Templates have no field for `is_error`, so the text has to say it.
        is_unmarked = result.is_error and "error" not in text[:100].lower()
        return Message("tool", "Error: " * is_unmarked + text, call_id=result.tool_use_id)

    def _part(self, block: Any, path: str) -> str:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return self.tools.load([name])
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                return self.tools.load([name])
            case {"type": "tool_addition", "tool": {"definition": dict(fields)}}:
                return self.tools.load(self._declare(fields, path, defer=True))
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return f"This tool can no longer be called: {name}"
        return self._content.part(block, path)
