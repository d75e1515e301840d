"""A message's content, in any protocol's parts, as the text that a template takes."""

import base64
import contextlib
from typing import Any

from callwright.serve.errors import RequestError
from callwright.toolcalls.events import Code, Diagnostic

_MEDIA = ("image", "image_url", "input_image", "input_audio", "file", "input_file", "document")
_SEAL = b"callwright:1:"


class ContentReader:
    def __init__(self, separator: str) -> None:
        """`separator` joins a message's parts."""
        self.diagnostics: list[Diagnostic] = []
        self._separator = separator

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
            case {"type": "search_result", "content": content}:
                return _titled(part, self.text(content, f"{path}.content", is_result=is_result))
            # The client would resend the result with every turn, so an error would end the task.
            case {"type": str(kind)} if is_result and kind in _MEDIA:
                self.leave_out(path, kind)
                return f"[The tool returned {kind!r} content, which you cannot read.]"
            case {"type": str(kind)} if kind in _MEDIA:
                message = f"{path} is not a text part, and this model reads only text"
                raise RequestError(message, param=path)
            case {"type": str(kind)} if "text" not in kind:
                self.leave_out(path, kind)
                return ""
        raise RequestError(f"{path} must be a part with a type and, if text, its text", param=path)

    def leave_out(self, path: str, kind: str) -> None:
        message = f"the model cannot read {path}, of type {kind[:100]!r}, and was not shown it"
        self.diagnostics.append(Diagnostic(Code.CONTENT_LEFT_OUT, message, ""))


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
