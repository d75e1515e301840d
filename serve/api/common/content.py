"""Flattens a message's content parts, from any protocol, into text and images."""

import base64
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any

from callwright.serve.chat.conversation import Message, Picture
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.serve.prompts.control_tokens import random_marker
from callwright.toolcalls.events import Code, Diagnostic

_SEPARATOR = "\n\n"
_MEDIA = ("input_audio", "file", "input_file", "document")
_REASONING_PREFIX = b"callwright:1:"


class ContentReader:
    """Reads each image as a placeholder in the text, which callers are free to join and move."""

    def __init__(self, separator: str = _SEPARATOR) -> None:
        self.diagnostics: list[Diagnostic] = []
        self._separator = separator
        self._marker = random_marker()
        self._sources: list[str] = []

    def with_pictures(self, messages: Iterable[Message]) -> list[Message]:
        """Replaces the placeholders with images, once the messages have their final text."""
        return list(map(self._with_pictures, messages))

    def text(self, content: Any, path: str, *, is_result: bool = False) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        if not isinstance(content, list):
            raise RequestError(f"{path} must be a string or a list of parts", param=path)
        parts = enumerate(content)
        texts = (self.part(one, f"{path}[{i}]", is_result=is_result) for i, one in parts)
        return self._separator.join(filter(None, texts))

    def part(self, part: Any, path: str, *, is_result: bool = False) -> str:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                return text
            case {"type": "refusal", "refusal": str(text)}:
                return text
            case {"type": "compaction", "content": str(text)}:
                return text
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _titled(part, text)
            case {"type": "document", "source": {"type": "content", "content": content}}:
                path += ".source.content"
                return _titled(part, self.text(content, path, is_result=is_result))
            case {"type": "search_result", "content": content}:
                return _titled(part, self.text(content, f"{path}.content", is_result=is_result))
            case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}}:
                return self._placeholder(url)
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                return self._placeholder(url)
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                return self._placeholder(f"data:;base64,{data}")
            case {"type": str(kind)} if "image" in kind:
                raise RequestError(f"{path} must hold its image as a URL or in base64", param=path)
            case {"type": str(kind)} if "video" in kind:
                raise RequestError(f"{path} is a video, which this server cannot read", param=path)
            # Clients resend a tool result with every turn, so a 400 would end the conversation.
            case {"type": str(kind)} if is_result and kind in _MEDIA:
                self.leave_out(path, kind)
                return f"[The tool returned {kind!r} content, which you cannot read.]"
            case {"type": str(kind)} if kind in _MEDIA:
                message = f"{path} is of type {kind!r}, and this server reads only text and images"
                raise RequestError(message, param=path)
            case {"type": str(kind)} if not kind.endswith("text"):
                self.leave_out(path, kind)
                return ""
        raise RequestError(f"{path} must be a part with a type and, if text, its text", param=path)

    def leave_out(self, path: str, kind: str) -> None:
        message = f"the model cannot read {path}, of type {kind[:100]!r}, and was not shown it"
        self.diagnostics.append(Diagnostic(Code.CONTENT_LEFT_OUT, message, ""))

    def _placeholder(self, url: str) -> str:
        self._sources.append(url)
        check_limit("images", len(self._sources), "the number of images", "messages")
        return f"{self._marker}{len(self._sources) - 1}{self._marker}"

    def _with_pictures(self, message: Message) -> Message:
        gap = f"(?:{self._separator})?"
        text, *rest = re.split(rf"{gap}{self._marker}(\d+){self._marker}{gap}", message.content)
        pictures = []
        for index, following in zip(rest[::2], rest[1::2], strict=True):
            pictures.append(Picture(self._sources[int(index)], len(text)))
            text += following
        return dataclasses.replace(message, content=text, pictures=pictures)


def joined(texts: Iterable[str]) -> str:
    return _SEPARATOR.join(filter(None, texts))


def merge_replies(messages: Iterable[Message]) -> list[Message]:
    """Merges adjacent assistant messages, which are pieces of one reply."""
    merged = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            content = joined(one.content for one in run)
            reasoning = joined(one.reasoning for one in run)
            calls = [call for one in run for call in one.calls]
            run = [Message(role, content, reasoning=reasoning, calls=calls)]
        merged += run
    return merged


def encode_reasoning(reasoning: str) -> str:
    """For `signature` and `encrypted_content`. This is base64: neither signed nor encrypted."""
    return base64.b64encode(_REASONING_PREFIX + reasoning.encode(errors="replace")).decode()


def decode_reasoning(encoded: str | None) -> str:
    """Returns an empty string for a value that another server wrote."""
    with contextlib.suppress(ValueError):
        if (data := base64.b64decode(encoded or "")).startswith(_REASONING_PREFIX):
            return data.removeprefix(_REASONING_PREFIX).decode()
    return ""


def _titled(part: dict[str, Any], text: str) -> str:
    labels = (part.get(key) for key in ("title", "source", "context"))
    return "\n".join([*(label for label in labels if isinstance(label, str)), text])
