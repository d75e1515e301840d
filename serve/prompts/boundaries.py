"""Finds where a conversation's later prompts will diverge from this one.

Prefix caching for a hybrid model needs a snapshot of the recurrent state at those positions.
"""

import os.path
from collections.abc import Callable, Sequence

from callwright.serve.chat.conversation import Message
from callwright.serve.errors import RequestError

_NEXT_EXCHANGE = (Message("assistant", "."), Message("user", "."))


def stable_prefix(text: str, render: Callable[[Sequence[Message]], str]) -> str:
    """The part of a prompt that stays the same once the user has sent another message.

    Templates drop earlier reasoning at that point. `render` renders with extra messages appended.
    """
    try:
        return os.path.commonprefix([text, render(_NEXT_EXCHANGE)])  # noqa: RUF071
    except RequestError:
        return ""


def message_boundaries(tokens: Sequence[int], end_token: int, stable_messages: int) -> list[int]:
    """The token positions after the first message, the last stable one, and the last one."""
    if not (ends := [index + 1 for index, token in enumerate(tokens) if token == end_token]):
        return []
    return sorted({ends[0], ends[: max(stable_messages, 1)][-1], ends[-1]})
