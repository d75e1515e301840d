"""The parts of a reply that are the same in Chat Completions and Completions."""

import time

from callwright.serve.api.common.errors import ErrorInfo
from callwright.serve.api.common.handler import GenerationHandler
from callwright.serve.api.common.wire import Json, dump, new_id
from callwright.serve.chat.usage import Usage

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


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
