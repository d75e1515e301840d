"""Renders a conversation with a chat template, making up for features that the template lacks."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from callwright.serve.chat.conversation import Message
from callwright.serve.errors import RequestError
from callwright.serve.prompts.capabilities import TemplateCapabilities
from callwright.serve.prompts.escaping import Escaper, random_marker
from callwright.serve.prompts.template import ChatTemplate
from callwright.toolcalls.events import Call
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN

_Json = dict[str, Any]


class Renderer:
    def __init__(self, template: ChatTemplate, can: TemplateCapabilities, escaper: Escaper) -> None:
        self._template, self.capabilities, self._escaper = template, can, escaper
        # A late system message is rendered as a user message with this text, and then put back. It
        # looks like a tool's response, since Qwen's templates drop reasoning before any other.
        self._placeholder = f"<tool_response>{random_marker()}</tool_response>"

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        arguments: Mapping[str, Any],
    ) -> str:
        """The escaped prompt, up to where the assistant's reply begins."""
        tools, arguments = self._escaper.escape(tools), self._escaper.escape(arguments)
        turns = [self._turn(message) for message in messages]
        if tools:
            turns = self._with_instruction(turns, tools)
        if not turns or (self.capabilities.needs_user and not any(map(_is_query, turns))):
            systems = itertools.takewhile(lambda turn: turn["role"] == "system", turns)
            turns.insert(len(list(systems)), {"role": "user", "content": ""})

        late_systems = []
        for index, turn in enumerate(turns):
            if index and turn["role"] == "system" and not self.capabilities.renders_late_system:
                late_systems.append(turn["content"])
                turns[index] = {"role": "user", "content": self._placeholder}
        return self._restore_systems(self._template.render(turns, tools, arguments), late_systems)

    def continue_reply(self, prompt: str, message: Message) -> tuple[str, str]:
        """For an assistant prefill: returns the prompt, and the prefilled text that follows it."""
        if message.pictures:
            raise RequestError("a reply to continue cannot hold an image", param="messages")
        is_thinking = prompt.rstrip().endswith(THINK_OPEN)
        text = self._escape_reply(message.content)
        if message.reasoning:
            closer = f"\n{THINK_CLOSE}\n\n" if text else ""
            text = f"{THINK_OPEN}\n{self._escape_reply(message.reasoning)}{closer}{text}"
        if is_thinking and text.startswith(THINK_OPEN):
            return prompt, text.removeprefix(THINK_OPEN).removeprefix("\n")
        if is_thinking and text and THINK_CLOSE not in text:
            return f"{prompt}\n{THINK_CLOSE}\n\n", text
        return prompt, text

    def _turn(self, message: Message) -> _Json:
        escape, capabilities = self._escaper.escape, self.capabilities
        is_reply = message.role == "assistant"
        content = self._escape_reply(message.content) if is_reply else escape(message.content)
        if message.pictures:
            return self._turn_with_pictures(message)
        if message.role == "tool" and not capabilities.renders_results:
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        calls = [
            {
                "id": past.id or f"call{index:05}",
                "type": "function",
                "function": {"name": past.call.name, "arguments": past.call.arguments},
            }
            for index, past in enumerate(message.calls)
        ]
        if calls and not capabilities.renders_calls:
            calls, content = [], "\n".join(filter(None, [content, self._write_calls(message)]))
        optional = {
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.call_id,
            "name": message.name,
        }
        given = escape({key: value for key, value in optional.items() if value})
        return {"role": message.role, "content": content, **given}

    def _turn_with_pictures(self, message: Message) -> _Json:
        if message.role not in ("user", "tool"):
            refusal = f"an image can be in a user's message or a tool's, not the {message.role}'s"
            raise RequestError(refusal, param="messages")
        offsets = [0, *(picture.offset for picture in message.pictures), len(message.content)]
        parts: list[_Json] = []
        for start, end in itertools.pairwise(offsets):
            text = self._escaper.escape(message.content[start:end])
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        turn = self._turn(dataclasses.replace(message, pictures=()))
        return turn | {"content": parts[1:]}

    def _write_calls(self, message: Message) -> str:
        if (dialect := self.capabilities.dialect) is None:
            raise _no_dialect_error("messages")
        escape = self._escaper.escape
        calls = [Call(escape(p.call.name), escape(p.call.arguments)) for p in message.calls]
        return dialect.write(calls)

    def _escape_reply(self, text: str) -> str:
        """An assistant's text keeps the tag that opens a tool call."""
        dialect = self.capabilities.dialect
        return str(self._escaper.escape(text, keep=dialect.opener if dialect else ""))

    def _with_instruction(self, turns: list[_Json], tools: Sequence[Any]) -> list[_Json]:
        """Adds the tools, and how to call them, to the system message if the template does not."""
        can = self.capabilities
        if can.dialect is None:
            raise _no_dialect_error("tools")
        has_system = bool(turns) and turns[0]["role"] == "system"
        parts = []
        if not (
            can.explains_calls_with_system if has_system else can.explains_calls_without_system
        ):
            parts.append(can.dialect.instruction)
        if not can.lists_tools:
            parts.append("\n".join(["Tools:", *map(write_json, tools)]))
        if not parts:
            return turns
        system, rest = (turns[0], turns[1:]) if has_system else ({"role": "system"}, turns)
        content = "\n\n".join(filter(None, [system.get("content"), *parts]))
        return [{**system, "content": content}, *rest]

    def _restore_systems(self, rendered: str, contents: list[str]) -> str:
        """Replaces each placeholder with its system message, and the role in the header above."""
        *heads, tail = rendered.split(self._placeholder)
        if len(heads) != len(contents):
            message = "the chat template cannot show a system message that is not the first"
            raise RequestError(message, param="messages")
        pieces = []
        for head, content in zip(heads, contents, strict=True):
            before, role, after = head.rpartition("user")
            is_header = role and len(after) < 32
            pieces += [before, "system", after, content] if is_header else [head, content]
        return "".join([*pieces, tail])


def _no_dialect_error(param: str) -> RequestError:
    text = "the chat template does not show how to call tools; start the server with --tool-format"
    return RequestError(text, param=param)


def _is_query(turn: _Json) -> bool:
    text = turn["content"].strip() if isinstance(turn["content"], str) else ""
    is_response = text.startswith("<tool_response>") and text.endswith("</tool_response>")
    return turn["role"] == "user" and not is_response
