"""Stops a request's text, such as `<|im_end|>`, from being tokenized as a control token."""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from callwright.serve.tokenizer import Tokenizer


def random_marker() -> str:
    """Text that no request can contain, and that passes through a template's filters unchanged."""
    return secrets.token_hex(12)


class Escaper:
    """Inserts a random marker into each control token's text before the template is rendered.

    Whole control tokens in the result must then be the template's own. `encode` makes real tokens
    of those, and encodes the rest, without the markers, as ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer, exempt: Collection[str]) -> None:
        """`exempt` names the control tokens, such as <think>, that a request may write."""
        self._tokenizer = tokenizer
        self._marker = random_marker()
        self._control = _any_of(tokenizer.control_tokens)
        self._escapable = _any_of(tokenizer.control_tokens.keys() - set(exempt))

    def escape(self, value: Any, *, keep: str = "") -> Any:
        """Escapes the control tokens, other than `keep`, in every string of a JSON value."""

        def broken(match: re.Match[str]) -> str:
            return match[0] if match[0] == keep else match[0][0] + self._marker + match[0][1:]

        if isinstance(value, str):
            return self._escapable.sub(broken, value)
        if isinstance(value, Mapping):
            return {self.escape(k, keep=keep): self.escape(v, keep=keep) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, keep=keep) for item in value]
        return value

    def unescape(self, text: str) -> str:
        return text.replace(self._marker, "")

    def encode(self, rendered: str) -> list[int]:
        if self._marker not in rendered:
            return self._tokenizer.encode(rendered)
        tokens = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                tokens.append(self._tokenizer.control_tokens[piece])
            else:
                tokens += self._tokenizer.encode_literally(self.unescape(piece))
        return tokens


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
