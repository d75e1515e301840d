"""The parts of a reply that OpenAI's routes have in common."""

import math
import time

from callwright.serve.api.common.errors import ErrorInfo
from callwright.serve.api.common.handler import GenerationHandler
from callwright.serve.api.common.wire import Json, dump, new_id
from callwright.serve.chat.usage import Usage
from callwright.serve.engine.request import ScoredToken
from callwright.serve.tokenizer import Tokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf, so OpenAI sends this


class BaseCompletionHandler(GenerationHandler):
    trailer = "data: [DONE]\n\n"

    def error_event(self, error: ErrorInfo) -> Json:
        return error.for_openai()

    def to_sse(self, event: Json) -> str:
        return f"data: {dump(event)}\n\n"


def reply_header(id_prefix: str, kind: str, model: str) -> Json:
    return {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": model}


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def logprob_json(tokenizer: Tokenizer, score: ScoredToken) -> Json:
    def entry(token: int, logprob: float) -> Json:
        label, data = tokenizer.token_label(token), tokenizer.token_bytes(token)
        return {"token": label, "logprob": finite(logprob), "bytes": list(data)}

    top = [entry(*alternative) for alternative in score.top]
    fields = {"top_logprobs": top, "forced": score.is_forced}
    values = {"values": values_json(score)} if score.values else {}
    return entry(score.token, score.logprob) | fields | values


def values_json(score: ScoredToken) -> Json:
    """JSON has only finite numbers, so any other is null."""
    return {name: value if math.isfinite(value) else None for name, value in score.values.items()}


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
