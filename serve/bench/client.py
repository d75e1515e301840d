"""Times one streamed chat completion."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from callwright.serve.startup_errors import BenchError

_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Timing:
    """Times are in seconds from the request's start. The server reports the token counts."""

    first_token: float
    last_token: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


class Client:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/chat/completions")
        self.url += "/v1" * (self.url.count("/") == 2)
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.model = model or self._first_model()
        self.can_ignore_eos = True  # without it, replies end early and servers do unequal work

    def chat(self, messages: list[Any], max_tokens: int, **fields: Any) -> Timing:
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        try:
            return self._timed(body | ({"ignore_eos": True} if self.can_ignore_eos else {}))
        except BenchError as error:
            if not self.can_ignore_eos or "ignore_eos" not in str(error):
                raise
        self.can_ignore_eos = False
        return self._timed(body)

    def _timed(self, body: dict[str, Any]) -> Timing:
        arrivals: list[float] = []
        usage, start = None, perf_counter()
        for line in self._lines("chat/completions", body):
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = json.loads(line[5:])
            if chunk.get("error"):
                raise BenchError(f"{self.url} failed during a reply: {chunk['error']}")
            usage = chunk.get("usage") or usage
            if any(map(_has_tokens, chunk.get("choices") or [])):
                arrivals.append(perf_counter() - start)
        if not usage or not arrivals:
            raise BenchError(f"{self.url} did not stream a reply with its usage, so none was timed")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        prompt, output = usage["prompt_tokens"], usage["completion_tokens"]
        return Timing(arrivals[0], arrivals[-1], prompt, output, cached)

    def _first_model(self) -> str:
        try:
            return str(json.loads(b"".join(self._lines("models")))["data"][0]["id"])
        except (LookupError, TypeError, json.JSONDecodeError) as error:
            raise BenchError(f"{self.url}/models names no model; give --model") from error

    def _lines(self, route: str, body: Any = None) -> Iterator[bytes]:
        url, data = f"{self.url}/{route}", None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(url, data, self._headers)
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                yield from response
        except urllib.error.HTTPError as error:
            detail = error.read(500).decode(errors="replace")
            raise BenchError(f"{url} answered {error.code}: {detail}") from error
        except (OSError, http.client.HTTPException) as error:
            raise BenchError(f"cannot reach {url}: {error}") from error


def _has_tokens(choice: dict[str, Any]) -> bool:
    """A first chunk that has only the role may come before any token."""
    delta = choice.get("delta") or {}
    return bool(choice.get("finish_reason") or any(v for k, v in delta.items() if k != "role"))
