"""The measurements. Each prompt is new, so that only the agent's turns hit a prefix cache."""

import random
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from callwright.serve.bench import agent
from callwright.serve.bench.client import Client, Timing

# One token each, after a space, in most vocabularies.
_COMMON = "time year people way day man thing world life hand part child eye place work week case"
WORDS = _COMMON.split()
_SHORT_PROMPT = 16

Figures = dict[str, Any]


def prompt_of(word_count: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": " ".join(random.choices(WORDS, k=word_count))}]


def prefill(client: Client, word_count: int, rounds: int) -> Figures:
    timings = [client.chat(prompt_of(word_count), 1) for _ in range(rounds)]
    computed = (one.prompt_tokens - (one.cached_tokens or 0) for one in timings)
    rates = [count / one.first_token for count, one in zip(computed, timings, strict=True)]
    return {
        "prompt_tokens": timings[-1].prompt_tokens,
        "first_token_ms": 1000 * statistics.median(one.first_token for one in timings),
        "tokens_per_second": statistics.median(rates),
    }


def streams(client: Client, count: int, output_tokens: int, rounds: int) -> Figures:
    """Throughput is output tokens over wall time, which includes the short prompts' prefill."""
    timings: list[Timing] = []
    rates = []
    with ThreadPoolExecutor(count) as pool:
        for _ in range(rounds):
            prompts, start = [prompt_of(_SHORT_PROMPT) for _ in range(count)], time.perf_counter()
            own = list(pool.map(lambda prompt: client.chat(prompt, output_tokens), prompts))
            rates.append(sum(one.output_tokens for one in own) / (time.perf_counter() - start))
            timings += own
    gaps = [
        1000 * (one.last_token - one.first_token) / (one.output_tokens - 1)
        for one in timings
        if one.output_tokens > 1
    ]
    return {
        "streams": count,
        "first_token_ms": 1000 * statistics.median(one.first_token for one in timings),
        "ms_per_token": statistics.median(gaps) if gaps else None,
        "tokens_per_second": statistics.median(rates),
    }


def agent_turns(client: Client) -> Figures:
    salt, tools, start = secrets.token_hex(4), agent.tools(), time.perf_counter()
    # Salt the tools too, since some templates put them before the system message.
    tools[0]["function"]["description"] += f" ({salt})"
    timings = [client.chat(*turn, tools=tools) for turn in agent.turns(salt)]
    cached = [one.cached_tokens for one in timings if one.cached_tokens is not None]
    return {
        "seconds": time.perf_counter() - start,
        "turns": len(timings),
        "prompt_tokens": sum(one.prompt_tokens for one in timings),
        "cached_tokens": sum(cached) if cached else None,
        "output_tokens": sum(one.output_tokens for one in timings),
    }
