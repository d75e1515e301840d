"""Renders a conversation with a chat template, making up for features that the template lacks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from callwright.serve.chat.conversation import Message
from callwright.serve.errors import RequestError
from callwright.serve.offload import yielding
from callwright.serve.prompts.capabilities import TemplateCapabilities
from callwright.serve.prompts.control_tokens import RESULT_CLOSE, RESULT_OPEN, random_marker
from callwright.serve.prompts.template import ChatTemplate
from callwright.toolcalls.events import Call
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN

_Json = dict[str, Any]


class Renderer:
    """Its text has the real control tokens marked, for `ControlTokens.encode`."""

    def __init__(self, template: ChatTemplate, capabilities: TemplateCapabilities) -> None:
        self._template, self.capabilities = template, capabilities
        self._control = control = template.control
        dialect = capabilities.dialect
        self._call_tokens = control.all & ({dialect.opener, dialect.closer} if dialect else set())
        self._writable = {  # the control tokens that a message's own text may hold
            "system": control.tags,
            "user": control.tags,
            "assistant": control.tags | self._call_tokens,
        }
        self._result_open, self._result_close = map(control.mark, (RESULT_OPEN, RESULT_CLOSE))
        # A late system message is rendered as a user message with this text, and then put back. It
        # looks like a tool's response, since Qwen's templates drop reasoning before any other.
        self._placeholder = self._result_open + random_marker() + self._result_close

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        arguments: Mapping[str, Any],
    ) -> str:
        """The prompt, up to where the assistant's reply begins."""
        turns = [self._turn(message) for message in yielding(messages)]
        if tools:
            turns = self._with_instruction(turns, tools)
        if not turns or (self.capabilities.needs_user and not any(map(self._is_query, turns))):
            systems = itertools.takewhile(lambda turn: turn["role"] == "system", turns)
            turns.insert(len(list(systems)), {"role": "user", "content": ""})

        late_systems = []
        for index, turn in enumerate(turns):
            if index and turn["role"] == "system" and not self.capabilities.renders_late_system:
                late_systems.append(turn["content"])
                turns[index] = {"role": "user", "content": self._placeholder}
        assembled = self.capabilities.assembled_tokens
        text = self._control.mark_written(self._template.render, assembled, turns, tools, arguments)
        return self._restore_systems(text, late_systems)

    def continue_reply(self, prompt: str, message: Message) -> tuple[str, str]:
        """For an assistant prefill: returns the prompt, and the prefilled text that follows it."""
        is_thinking = self._control.unmark(prompt).rstrip().endswith(THINK_OPEN)
        text = message.content
        if message.reasoning:
            closer = f"\n{THINK_CLOSE}\n\n" if text else ""
            text = f"{THINK_OPEN}\n{message.reasoning}{closer}{text}"
        if is_thinking and text.startswith(THINK_OPEN):
            text = text.removeprefix(THINK_OPEN).removeprefix("\n")
        elif is_thinking and text and THINK_CLOSE not in text:
            prompt += self._control.mark(f"\n{THINK_CLOSE}\n\n")
        return prompt, self._own_text(text, message.role)

    def _turn(self, message: Message) -> _Json:
        capabilities, role = self.capabilities, message.role
        offsets = [0, *(picture.offset for picture in message.pictures), len(message.content)]
        spans = itertools.pairwise(offsets)
        texts = [self._own_text(message.content[start:end], role) for start, end in spans]
        if role == "tool" and not capabilities.renders_results:
            texts[0] = f"{self._result_open}\n{texts[0]}"
            texts[-1] = f"{texts[-1]}\n{self._result_close}"
            return {"role": "user", "content": _content(texts)}
        calls = [
            {
                "id": past.id or f"call{index:05}",
                "type": "function",
                "function": {"name": past.call.name, "arguments": past.call.arguments},
            }
            for index, past in enumerate(message.calls)
        ]
        if calls and not capabilities.renders_calls:
            calls, texts[-1] = [], "\n".join(filter(None, [texts[-1], self._write_calls(message)]))
        optional = {
            "reasoning_content": self._own_text(message.reasoning, role),
            "tool_calls": calls,
            "tool_call_id": message.call_id,
            "name": message.name,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": role, "content": _content(texts), **given}

    def _own_text(self, text: str, role: str) -> str:
        writable = self._writable.get(role)
        return self._control.mark(text, writable) if text and writable else text

    def _write_calls(self, message: Message) -> str:
        if (dialect := self.capabilities.dialect) is None:
            raise _no_dialect_error("messages")
        return self._control.mark_written(
            lambda *calls: dialect.write([Call(*call) for call in calls]),
            self._control.all,
            *((past.call.name, past.call.arguments) for past in message.calls),
        )

    def _is_query(self, turn: _Json) -> bool:
        text = turn["content"].strip() if isinstance(turn["content"], str) else ""
        is_result = text.startswith(self._result_open) and text.endswith(self._result_close)
        return turn["role"] == "user" and not is_result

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
            parts.append(self._control.mark(can.dialect.instruction))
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
            is_header = role and len(self._control.unmark(after)) < 32
            pieces += [before, "system", after, content] if is_header else [head, content]
        return "".join([*pieces, tail])


def _no_dialect_error(param: str) -> RequestError:
    text = "the chat template does not show how to call tools; start the server with --tool-format"
    return RequestError(text, param=param)


def _content(texts: Sequence[str]) -> str | list[_Json]:
    """A message's content, as templates take it, with an image between each two of these texts."""
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
    return parts[1:] if len(texts) > 1 else texts[0]
