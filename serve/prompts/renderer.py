"""Renders any conversation with a template, supplying what the template cannot do itself."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from callwright.serve.chat.conversation import Message
from callwright.serve.errors import RequestError
from callwright.serve.prompts.abilities import Abilities
from callwright.serve.prompts.escaping import Escaper, unguessable_mark
from callwright.serve.prompts.template import ChatTemplate
from callwright.toolcalls.events import Call
from callwright.toolcalls.json_text import write_json
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN

_Turn = dict[str, Any]


class Renderer:
    def __init__(self, template: ChatTemplate, abilities: Abilities, escaper: Escaper) -> None:
        self._template, self.abilities, self._escaper = template, abilities, escaper
        self._mark = unguessable_mark()
        # Qwen's templates drop the reasoning before each user turn, unless it is a tool's response.
        self._stand_in = f"<tool_response>{self._mark}</tool_response>"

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
        if not turns or (self.abilities.needs_user and not any(map(_is_query, turns))):
            place = next(
                (i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns)
            )
            turns.insert(place, {"role": "user", "content": ""})

        late_systems = []
        for index, turn in enumerate(turns):
            if index and turn["role"] == "system" and not self.abilities.renders_late_system:
                late_systems.append(turn["content"])
                turns[index] = {"role": "user", "content": self._stand_in}
        return self._restore_systems(self._template.render(turns, tools, arguments), late_systems)

    def continue_reply(self, prompt: str, message: Message) -> tuple[str, str]:
        """Append the start of the reply. Returns the prompt before that text, and the text."""
        if message.pictures:
            raise RequestError("a reply to continue cannot hold an image", param="messages")
        is_thinking = prompt.rstrip().endswith(THINK_OPEN)
        text = self._escape_own(message.content)
        if message.reasoning:
            closer = f"\n{THINK_CLOSE}\n\n" if text else ""
            text = f"{THINK_OPEN}\n{self._escape_own(message.reasoning)}{closer}{text}"
        if is_thinking and text.startswith(THINK_OPEN):
            return prompt, text.removeprefix(THINK_OPEN).removeprefix("\n")
        if is_thinking and text and THINK_CLOSE not in text:
            return f"{prompt}\n{THINK_CLOSE}\n\n", text
        return prompt, text

    def _turn(self, message: Message) -> _Turn:
        escape, abilities = self._escaper.escape, self.abilities
        is_own = message.role == "assistant"
        content = self._escape_own(message.content) if is_own else escape(message.content)
        if message.pictures:
            return self._turn_with_pictures(message)
        if message.role == "tool" and not abilities.renders_results:
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        calls = [
            {
                "id": past.id or f"call{index:05}",
                "type": "function",
                "function": {"name": past.call.name, "arguments": past.call.arguments},
            }
            for index, past in enumerate(message.calls)
        ]
        if calls and not abilities.renders_calls:
            calls, content = [], "\n".join(filter(None, [content, self._write_calls(message)]))
        optional = {
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.call_id,
            "name": message.name,
        }
        given = escape({key: value for key, value in optional.items() if value})
        return {"role": message.role, "content": content, **given}

    def _turn_with_pictures(self, message: Message) -> _Turn:
        if message.role not in ("user", "tool"):
            refusal = f"an image can be in a user's message or a tool's, not the {message.role}'s"
            raise RequestError(refusal, param="messages")
        offsets = [0, *(picture.offset for picture in message.pictures), len(message.content)]
        parts: list[_Turn] = []
        for start, end in itertools.pairwise(offsets):
            text = self._escaper.escape(message.content[start:end])
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        turn = self._turn(dataclasses.replace(message, pictures=()))
        return turn | {"content": parts[1:]}

    def _write_calls(self, message: Message) -> str:
        if (dialect := self.abilities.dialect) is None:
            raise _no_dialect_error("messages")
        escape = self._escaper.escape
        calls = [Call(escape(p.call.name), escape(p.call.arguments)) for p in message.calls]
        return dialect.write(calls)

    def _escape_own(self, text: str) -> str:
        """The assistant's own text may hold the opener of a call."""
        dialect = self.abilities.dialect
        return str(self._escaper.escape(text, keep=dialect.opener if dialect else ""))

    def _with_instruction(self, turns: list[_Turn], tools: Sequence[Any]) -> list[_Turn]:
        abilities = self.abilities
        if abilities.dialect is None:
            raise _no_dialect_error("tools")
        has_system = bool(turns) and turns[0]["role"] == "system"
        parts = []
        if not (abilities.instructs_with_system if has_system else abilities.instructs_alone):
            parts.append(abilities.dialect.instruction)
        if not abilities.lists_tools:
            parts.append("\n".join(["Tools:", *map(write_json, tools)]))
        if not parts:
            return turns
        system, rest = (turns[0], turns[1:]) if has_system else ({"role": "system"}, turns)
        content = "\n\n".join(filter(None, [system.get("content"), *parts]))
        return [{**system, "content": content}, *rest]

    def _restore_systems(self, rendered: str, contents: list[str]) -> str:
        """Turn each stand-in user turn into the system turn that it held the place of."""
        *heads, tail = rendered.split(self._stand_in)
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
    message = (
        "the chat template does not show how to call tools; start the server with --tool-format"
    )
    return RequestError(message, param=param)


def _is_query(turn: _Turn) -> bool:
    text = turn["content"].strip() if isinstance(turn["content"], str) else ""
    is_response = text.startswith("<tool_response>") and text.endswith("</tool_response>")
    return turn["role"] == "user" and not is_response
