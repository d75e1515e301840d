"""Continues a conversation from the very tokens that the model has seen and written.

Rendering and encoding it again could give other tokens, which would spoil a rollout for training.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

from callwright.serve.chat.conversation import Message
from callwright.serve.errors import RequestError
from callwright.serve.prompts.control_tokens import random_marker
from callwright.serve.tokenizer import Tokenizer


def text_after_last_reply(
    messages: Sequence[Message],
    render: Callable[[Sequence[Message]], str],
    closers: Mapping[int, str],
    last_token: int,
) -> str:
    """What the template writes after the assistant's last message.

    That begins with the message's end token, unless the reply's `last_token` was one already.
    """
    last = max((n for n, one in enumerate(messages) if one.role == "assistant"), default=None)
    if last is None:
        raise RequestError("past_token_ids needs a message from the assistant", param="messages")
    marked, marker = list(messages), random_marker()
    marked[last] = dataclasses.replace(messages[last], content=marker)
    _, _, rest = render(marked).partition(marker)
    if not (ends := [(rest.index(one), one) for one in closers.values() if one in rest]):
        message = "past_token_ids needs a chat template that ends a message with an end token"
        raise RequestError(message, param="past_token_ids")
    start, closer = min(ends)
    return rest[start + len(closer) * (last_token in closers) :]


def begun_reply(
    prompt: str, past: Sequence[int], end_tokens: Collection[int], tokenizer: Tokenizer
) -> str:
    """What the model has written after this prompt. Its message would lack the markup."""
    turn = [*itertools.takewhile(lambda token: token not in end_tokens, reversed(past))][::-1]
    closers = (tokenizer.decode([one]) for one in end_tokens)
    header = min((prompt.rpartition(one)[2] for one in closers), key=len, default=prompt)
    if not (text := tokenizer.decode(turn)).startswith(header):
        message = "past_token_ids must end in a reply to these messages, with the same settings"
        raise RequestError(message, param="past_token_ids")
    return text.removeprefix(header)
