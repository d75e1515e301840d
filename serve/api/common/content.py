"""A message's content, in any protocol's parts, as the text that a template takes."""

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
from callwright.serve.prompts.escaping import unguessable_mark
from callwright.toolcalls.events import Code, Diagnostic

SEPARATOR = "\n\n"
_MEDIA = ("input_audio", "file", "input_file", "document")
_SEAL = b"callwright:1:"


class ContentReader:
    def __init__(self, separator: str) -> None:
        """`separator` joins a message's parts."""
        self.diagnostics: list[Diagnostic] = []
        self._separator = separator
        self._mark = unguessable_mark()
        self._sources: list[str] = []

    def with_pictures(self, messages: Iterable[Message]) -> list[Message]:
        """Until now an image has been a mark in the text, which survives being joined and moved."""
        return list(map(self._with_pictures, messages))

    def text(self, content: Any, path: str, *, is_result: bool = False) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        if not isinstance(content, list):
            raise RequestError(f"{path} must be a string or a list of parts", param=path)
        texts = (
            self.part(one, f"{path}[{i}]", is_result=is_result) for i, one in enumerate(content)
        )
        return self._separator.join(filter(None, texts))

    def part(self, part: Any, path: str, *, is_result: bool = False) -> str:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                return text
            case {"type": "refusal", "refusal": str(text)}:
                return text
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _titled(part, text)
            case {"type": "document", "source": {"type": "content", "content": content}}:
                return _titled(
                    part, self.text(content, f"{path}.source.content", is_result=is_result)
                )
            case {"type": "compaction", "content": str(text)}:
                return text
            case {"type": "search_result", "content": content}:
                return _titled(part, self.text(content, f"{path}.content", is_result=is_result))
            case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}}:
                return self._picture(url)
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                return self._picture(url)
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                return self._picture(f"data:;base64,{data}")
            case {"type": str(kind)} if "image" in kind:
                raise RequestError(f"{path} must hold its image as a URL or in base64", param=path)
            case {"type": str(kind)} if "video" in kind:
                raise RequestError(f"{path} is a video, which this server cannot read", param=path)
            # The client would resend the result with every turn, so an error would end the task.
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

    def _picture(self, url: str) -> str:
        self._sources.append(url)
        check_limit("images", len(self._sources), "the number of images", "messages")
        return f"{self._mark}{len(self._sources) - 1}{self._mark}"

    def _with_pictures(self, message: Message) -> Message:
        separator = f"(?:{self._separator})?"
        text, *rest = re.split(
            rf"{separator}{self._mark}(\d+){self._mark}{separator}", message.content
        )
        pictures = []
        for index, following in zip(rest[::2], rest[1::2], strict=True):
            pictures.append(Picture(self._sources[int(index)], len(text)))
            text += following
        return dataclasses.replace(message, content=text, pictures=pictures)


def joined(texts: Iterable[str]) -> str:
    return SEPARATOR.join(filter(None, texts))


def merge_replies(messages: Iterable[Message]) -> list[Message]:
    """Adjacent pieces from the assistant are one turn of the model's."""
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


def seal(reasoning: str) -> str:
    """For clients that send back only an opaque field. It is encoded, not encrypted or signed."""
    return base64.b64encode(_SEAL + reasoning.encode(errors="replace")).decode()


def unseal(sealed: str | None) -> str:
    """Another server's field gives nothing."""
    with contextlib.suppress(ValueError):
        if (data := base64.b64decode(sealed or "")).startswith(_SEAL):
            return data.removeprefix(_SEAL).decode()
    return ""


def _titled(part: dict[str, Any], text: str) -> str:
    labels = (part.get(key) for key in ("title", "source", "context"))
    return "\n".join([*(label for label in labels if isinstance(label, str)), text])
