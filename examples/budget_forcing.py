"""Budget forcing (Muennighoff et al., 2025): a model that stops thinking early is told to wait.

callwright serve MODEL --processor examples/budget_forcing.py:KEEP_THINKING
{"processors": {"keep_thinking": {"min_tokens": 2000}}, "thinking_budget": 4000}
"""

from collections.abc import Callable, Mapping
from typing import Any

from callwright.sampling import InsteadOfToken, Processor, Span


def spans(settings: Mapping[str, Any], encode: Callable[[str], list[int]]) -> list[Span]:
    end_of_thought, *others = encode("</think>")
    if others:
        raise ValueError("this model has no </think> token")
    wait = Span(
        encode(settings["text"]),
        InsteadOfToken(end_of_thought),
        times=settings["times"],
        before=settings["min_tokens"],
    )
    return [wait]


KEEP_THINKING = Processor(
    name="keep_thinking",
    settings={"text": "Wait", "min_tokens": 1000, "times": 4},
    spans=spans,
)
