"""Requests that run together: on one prompt, or coupled so that they get the same tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

from callwright.sampling.errors import as_ints
from callwright.serve.engine.request import Request
from callwright.serve.engine.runner.limits import EngineLimits
from callwright.serve.engine.sequence import SequenceState
from callwright.serve.errors import RequestError

_INPUTS = "images", "adapter", "steering", "cache_salt"


def is_twin(last: Request | None, request: Request) -> bool:
    """Whether a request has the prompt of the one before it, but for a part that is scored."""
    if last is None or not isinstance(request, Request):
        return False
    end = request.scored_from if request.prompt_logprobs else None
    return last.prompt is request.prompt or last.prompt[:end] == request.prompt[:end]


def check_ends_by_itself(request: Request) -> None:
    if isinstance(request, Request) and request.stepwise:
        raise RequestError("a stepwise request needs submit, run and extend", param="stepwise")


def scoring_requests(
    prompt: Sequence[int], continuations: Iterable[Sequence[int]], **fields: Any
) -> list[Request]:
    start = Request(prompt).prompt
    fields |= {"max_tokens": 0, "prompt_logprobs": True, "scored_from": len(start)}
    return [Request([*start, *as_ints("continuations", one)], **fields) for one in continuations]


def coupled_requests(request: Request, limits: EngineLimits) -> list[Request]:
    """Those coupled to a request, with only the fields that reach the model."""
    if request.coupled and len(request.coupled) >= limits.max_batch:
        message = f"it and its coupled requests need a --max-batch of {len(request.coupled) + 1}"
        raise RequestError(message, param="coupled")
    if request.coupled and _room([request, *request.coupled], limits) < 1:
        message = "its prompt and those of its coupled requests do not fit in the cache together"
        raise RequestError(message, param="coupled", code="context_length_exceeded")
    turn: dict[str, Any] = {"client": request.client, "priority": request.priority}
    return [
        Request(one.prompt, **{name: getattr(one, name) for name in _INPUTS}, **turn)
        for one in request.coupled
    ]


def couple(leader: SequenceState, others: list[SequenceState], limits: EngineLimits) -> None:
    """The reply is limited to what all of them have room for at once."""
    if others:
        room = _room([one.request for one in (leader, *others)], limits)
        leader.coupled = others
        leader.max_length = min(leader.max_length, len(leader.tokens) + room)
    for one in others:
        one.leader = leader


def _room(requests: Sequence[Request], limits: EngineLimits) -> int:
    lengths = [len(one.prompt) for one in requests]
    in_cache = (
        (limits.page_count * limits.page_size - sum(lengths)) // len(lengths) - limits.page_size + 1
    )
    return min(in_cache, limits.max_context - max(lengths))
