"""Flattens a message's content parts, from any protocol, into text and images."""

import base64
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from callwright.serve.chat.conversation import Message, Picture
from callwright.serve.errors import RequestError
from callwright.serve.limits import check_limit
from callwright.serve.prompts.control_tokens import random_marker
from callwright.serve.prompts.history import newest_user_message
from callwright.toolcalls.events import Code, Diagnostic

_SEPARATOR = "\n\n"
_FILES_AND_AUDIO = ("input_audio", "file", "input_file", "document")
_REASONING_PREFIX = b"callwright:1:"


class _Unreadable(NamedTuple):
    path: str
    kind: str
    refusal: str


class ContentReader:
    """Reads each image, file or sound as a placeholder, which callers are free to join and move."""

    def __init__(self, separator: str = _SEPARATOR) -> None:
        self.diagnostics: list[Diagnostic] = []
        self._separator = separator
        self._marker = random_marker()
        self._media: list[Picture | _Unreadable] = []  # a string is the URL of an image
        self._image_count = 0

    def with_media(self, messages: Sequence[Message]) -> list[Message]:
        """Replaces the placeholders with images or notes, once the messages are in final form."""
        newest = newest_user_message(messages)
        return [self._with_media(one, index == newest) for index, one in enumerate(messages)]

    def text(self, content: Any, path: str) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        if not isinstance(content, list):
            raise RequestError(f"{path} must be a string or a list of parts", param=path)
        texts = (self.part(one, f"{path}[{index}]") for index, one in enumerate(content))
        return self._separator.join(filter(None, texts))

    def part(self, part: Any, path: str) -> str:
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
                return _titled(part, self.text(content, f"{path}.source.content"))
            case {"type": "search_result", "content": content}:
                return _titled(part, self.text(content, f"{path}.content"))
            case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}}:
                return self._image(url)
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                return self._image(url)
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                return self._image(f"data:;base64,{data}")
            case {"type": "image", "data": str(data), "mimeType": str()}:  # as MCP writes it
                return self._image(f"data:;base64,{data}")
            case {"type": "video_url" | "input_video", "video_url": str(url) | {"url": str(url)}}:
                return self._image(url, is_video=True)
            case {"type": "input_video", "input_video": {"url": str(url)}}:
                return self._image(url, is_video=True)
            case {"type": "input_video", "input_video": {"data": str(data)}}:  # as llama.cpp has it
                return self._image(f"data:;base64,{data}", is_video=True)
            case {"type": "video", "video": str(url)}:  # as Qwen's examples have it
                return self._image(url, is_video=True)
            case {"type": "video", "source": {"type": "url", "url": str(url)}}:
                return self._image(url, is_video=True)
            case {"type": "video", "source": {"type": "base64", "data": str(data)}}:
                return self._image(f"data:;base64,{data}", is_video=True)
            case {"type": str(kind)} if refusal := _refusal(kind):
                return self._placeholder(_Unreadable(path, kind, refusal))
            case {"type": str(kind)} if not kind.endswith("text"):
                self.leave_out(path, kind)
                return _note(kind) if "audio" in kind else ""
        raise RequestError(f"{path} must be a part with a type and, if text, its text", param=path)

    def leave_out(self, path: str, kind: str) -> None:
        message = f"the model cannot read {path}, of type {kind[:100]!r}, and was not shown it"
        self.diagnostics.append(Diagnostic(Code.CONTENT_LEFT_OUT, message, ""))

    def _image(self, url: str, *, is_video: bool = False) -> str:
        self._image_count += 1
        check_limit("images", self._image_count, "the number of images", "messages")
        return self._placeholder(Picture(url, is_video=is_video))

    def _placeholder(self, media: Picture | _Unreadable) -> str:
        self._media.append(media)
        return f"{self._marker}{len(self._media) - 1}{self._marker}"

    def _with_media(self, message: Message, is_newest: bool) -> Message:
        if self._marker not in message.content:
            return message
        gap = f"(?:{self._separator})?"
        text, *rest = re.split(rf"{gap}{self._marker}(\d+){self._marker}{gap}", message.content)
        pictures = []
        for index, following in zip(rest[::2], rest[1::2], strict=True):
            media = self._media[int(index)]
            if isinstance(media, Picture):
                pictures.append(dataclasses.replace(media, offset=len(text)))
            elif is_newest:
                raise RequestError(f"{media.path} {media.refusal}", param=media.path)
            else:
                # Clients resend their history with every turn, so a 400 would end the conversation.
                self.leave_out(media.path, media.kind)
                text += _SEPARATOR * bool(text) + _note(media.kind) + _SEPARATOR * bool(following)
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


def _refusal(kind: str) -> str | None:
    """Why a part of this type is refused in the newest user message, if it is."""
    if "image" in kind:
        return "must hold its image as a URL or in base64"
    if "video" in kind:
        return "must hold its video as a URL or in base64"
    if kind in _FILES_AND_AUDIO:
        return f"is of type {kind!r}, and this server reads only text, images and video"
    return None


def _note(kind: str) -> str:
    return f"[Content of type {kind[:100]!r} was here. You cannot read it.]"


def _titled(part: dict[str, Any], text: str) -> str:
    labels = (part.get(key) for key in ("title", "source", "context"))
    return "\n".join([*(label for label in labels if isinstance(label, str)), text])
