"""Where later prompts of a conversation will part from this one."""

import itertools
from collections.abc import Callable, Sequence

from callwright.serve.chat.conversation import Message
from callwright.serve.errors import RequestError

_NEXT_EXCHANGE = (Message("assistant", "."), Message("user", "."))


def lasting_text(text: str, render: Callable[[Sequence[Message]], str]) -> str:
    """The start of a prompt that outlives the user's next message.

    Templates drop earlier reasoning then. `render` gives the prompt with more messages after it.
    """
    try:
        pairs = zip(text, render(_NEXT_EXCHANGE), strict=False)
    except RequestError:
        return ""
    return "".join(one for one, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def message_boundaries(tokens: Sequence[int], end_token: int, lasting_messages: int) -> list[int]:
    """After the first message, after the last that lasts, and after the last."""
    if not (ends := [index + 1 for index, token in enumerate(tokens) if token == end_token]):
        return []
    return sorted({ends[0], ends[: max(lasting_messages, 1)][-1], ends[-1]})
