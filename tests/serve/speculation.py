"""Speculation and asynchronous scheduling must change nothing but the time."""

from unittest import mock

import pytest

from callwright.sampling import SamplingParams
from callwright.serve.engine import Request
from callwright.serve.engine.speculative.ngram_proposer import NgramProposer


def check_speculation(engine, requests):
    """With draft tokens from the true replies, in which every fifth token is wrong.

    Once with each step waiting for the last, and once with the next step given ahead.
    """
    with mock.patch.object(engine._speculator, "mode", "off"):
        plain, wholes, after_plain = run_and_follow_up(engine, requests)

    def propose(_, tokens, in_flight):
        whole = next(one for one in wholes if one[: len(tokens)] == tokens)
        skipped = 0 if in_flight is None else min(len(in_flight), -len(tokens) % 5) + 1
        overlapped.append(bool(in_flight))
        drafts = [token + (place % 5 == 0) for place, token in enumerate(whole)]
        return drafts[len(tokens) + skipped :][:15]

    for async_scheduling in (False, True):
        drafted, accepted, overlapped = engine.speculation.drafted, engine.speculation.accepted, []
        with (
            mock.patch.object(engine.speculation, "allows", return_value=True),
            mock.patch.object(engine._speculator, "mode", "lookup"),
            mock.patch.object(engine._loop, "async_scheduling", async_scheduling),
            mock.patch.object(NgramProposer, "propose", propose),
        ):
            quick, _, after_quick = run_and_follow_up(engine, requests)
        assert engine.speculation.drafted - drafted > engine.speculation.accepted - accepted > 10
        assert (sum(overlapped) > 3) == async_scheduling
        assert_same_runs(quick, after_quick, plain, after_plain)


def check_async_scheduling(engine, requests):
    loop = engine._loop
    plain, _, after_plain = run_and_follow_up(engine, requests)
    with (
        mock.patch.object(loop, "async_scheduling", True),
        mock.patch.object(engine._speculator, "mode", "off"),
        mock.patch.object(loop._runner, "forward", wraps=loop._runner.forward) as forward,
    ):
        quick, _, after_quick = run_and_follow_up(engine, requests)
    assert sum(call.args[1] is not None for call in forward.call_args_list) > 10
    assert_same_runs(quick, after_quick, plain, after_plain)


def assert_same_runs(quick, after_quick, plain, after_plain):
    for ours, theirs in zip(quick, plain, strict=True):
        assert (tokens_of(ours), ours.text) == (tokens_of(theirs), theirs.text)
        assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-4)
    for ours, theirs in zip(after_quick, after_plain, strict=True):
        assert ours.cached_tokens == theirs.cached_tokens >= 32
        assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-4)


def run_and_follow_up(engine, requests):
    """From an empty cache, so that the follow-ups read what this run wrote there."""
    pool = engine.scheduler.pools[0].blocks
    pool.release(pool.acquire(pool.free_count))
    outputs = engine.generate(requests)
    wholes = [[*one.prompt, *tokens_of(own)] for one, own in zip(requests, outputs, strict=True)]
    greedy = SamplingParams(temperature=0)
    later = [Request(whole, sampling=greedy, max_tokens=1) for whole in wholes]
    return outputs, wholes, engine.generate(later)


def tokens_of(output):
    return [one.token for one in output.tokens]


def logprobs_of(output):
    return [one.logprob for one in output.tokens]
