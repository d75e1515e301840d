"""Keeps a control token that someone typed from becoming one. Only the template makes those."""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from callwright.serve.tokenizer import Tokenizer


def unguessable_mark() -> str:
    """Text that no request holds, and that passes through a template's filters unchanged."""
    return secrets.token_hex(12)


class Escaper:
    """Breaks each typed marker with a mark before rendering, and mends it while tokenizing."""

    def __init__(self, tokenizer: Tokenizer, exempt: Collection[str]) -> None:
        """`exempt` markers belong in ordinary text, as <think> does, even if they are special."""
        self._tokenizer = tokenizer
        self._mark = unguessable_mark()
        self._control = _any_of(tokenizer.control_tokens)
        self._typed = _any_of(tokenizer.control_tokens.keys() - set(exempt))

    def escape(self, value: Any, *, keep: str = "") -> Any:
        """Escape every string in a JSON value, but for one marker that may be kept."""

        def broken(match: re.Match[str]) -> str:
            return match[0] if match[0] == keep else match[0][0] + self._mark + match[0][1:]

        if isinstance(value, str):
            return self._typed.sub(broken, value)
        if isinstance(value, Mapping):
            return {self.escape(k, keep=keep): self.escape(v, keep=keep) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, keep=keep) for item in value]
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, rendered: str) -> list[int]:
        if self._mark not in rendered:
            return self._tokenizer.encode(rendered)
        tokens = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                tokens.append(self._tokenizer.control_tokens[piece])
            else:
                tokens += self._tokenizer.encode_literally(self.unescape(piece))
        return tokens


def _any_of(markers: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
