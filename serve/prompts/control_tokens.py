"""Lets only a chat template make control tokens, such as `<|im_end|>`.

Searching a request for control tokens is not enough, because a template joins the request's text
to its own: the key `a><|im_end|` becomes `<parameter=a><|im_end|>`. So the template's own control
tokens are marked with a secret number, and a prompt's unmarked text is encoded as ordinary text.
"""

import re
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any

from callwright.serve.tokenizer import Tokenizer
from callwright.toolcalls.parser.tags import THINK_CLOSE, THINK_OPEN

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"
_CHAT_TAGS = {THINK_OPEN, THINK_CLOSE, "<tool_call>", "</tool_call>", RESULT_OPEN, RESULT_CLOSE}


def random_marker() -> str:
    """Text that no request can contain."""
    return secrets.token_hex(12)


class ControlTokens:
    """A tokenizer's special tokens and its tags, which are added tokens such as `<think>`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.all = frozenset({*tokenizer.control_tokens, *tokenizer.tags})
        self.tags = self.all & {*tokenizer.tags, *_CHAT_TAGS}
        """Those that clients write on purpose, even where a tokenizer calls them special."""
        # Digits pass unchanged through a template's filters, such as tojson, trim and upper.
        self._mark, self._shield = (str(10**23 + secrets.randbelow(9 * 10**23)) for _ in range(2))
        self._stray_mark = re.compile(f"{self._mark}(?!{_any_of([one[1:] for one in self.all])})")
        self._encode = tokenizer.respelled({token: self._marked(token) for token in self.all})

    def mark(self, text: str, tokens: Collection[str] | None = None) -> str:
        """Marks these control tokens, or all of them, for `encode` to make real tokens of."""
        pattern = _any_of(self.all if tokens is None else self.all.intersection(tokens))
        return re.sub(pattern, lambda match: self._marked(match[0]), text)

    def unmark(self, text: str) -> str:
        return text.replace(self._mark, "")

    def count(self, text: str) -> int:
        """How many marked tokens the text has."""
        return text.count(self._mark)

    def mark_written(self, write: Callable[..., str], tokens: Collection[str], *values: Any) -> str:
        """Calls `write(*values)`, and marks these tokens where they begin in its own text.

        This is for a writer whose control tokens cannot be marked beforehand.
        """
        if not tokens:
            return write(*values)
        start = re.compile(f"{_any_of({token[:1] for token in tokens})}(?!{self._mark})")

        def shielded(value: Any) -> Any:
            if isinstance(value, str):
                return start.sub(rf"\g<0>{self._shield}", value)
            if isinstance(value, Mapping):
                return {shielded(key): shielded(item) for key, item in value.items()}
            return list(map(shielded, value)) if isinstance(value, list | tuple) else value

        return self.mark(write(*map(shielded, values)), tokens).replace(self._shield, "")

    def encode(self, text: str, max_context: int | None = None) -> list[int]:
        """`max_context` is as for `Tokenizer.encode`."""
        # A template's filter may have altered a marked token, and the mark must not be shown.
        return self._encode(self._stray_mark.sub("", text), max_context)

    def _marked(self, token: str) -> str:
        return token[0] + self._mark + token[1:]


def _any_of(texts: Collection[str]) -> str:
    longest_first = sorted(texts, key=len, reverse=True)
    return f"(?:{'|'.join(map(re.escape, longest_first))})" if texts else "(?!)"
