"""Forks, stepwise requests, scores, traces and steering."""

import asyncio
import collections
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import torch

from callwright.sampling import AtBudget, SamplingParams, Span
from callwright.serve.engine import (
    AsyncEngine,
    GenerationError,
    Request,
    RequestError,
    Steering,
)
from callwright.serve.engine.request import fold
from callwright.serve.prompts import Conversation, Grammar, Message
from examples.beam_search import beam_search
from examples.sequential_monte_carlo import sample
from examples.steering import steering
from tests.checkpoints import random_tokens
from tests.serve.research.asking import asking, forward, generated
from tests.servers import WEATHER

PROMPT = random_tokens(37, 3)


def assert_same(output, expected):
    assert (output.token_ids, output.text) == (expected.token_ids, expected.text)
    logprobs = ([one.logprob for one in own.tokens] for own in (output, expected))
    np.testing.assert_allclose(*logprobs, atol=1e-3)


def counting_tokens(engine):
    runner = engine._loop._runner
    return mock.patch.object(runner, "forward", wraps=runner.forward)


def tokens_in(forward):
    return sum(chunk.size for call in forward.call_args_list for chunk in call.args[0])


@pytest.mark.parametrize("is_overlapped", [False, True])
def test_a_fork_at_any_step_matches_an_unforked_sequence(engine, prompts, is_overlapped):
    """Through prefill, reasoning and a forced call, with a penalty and a processor's state."""
    turn = Conversation([Message("user", "Hi")], tools=[WEATHER], tool_choice="required")
    settings = {"presence_penalty": 1, "processors": {"confidence": {"least": 0}}}
    asked = prompts.build(turn).request(sampling=SamplingParams(seed=1, **settings), max_tokens=70)
    (expected,) = engine.generate([asked])
    engine._loop.async_scheduling = is_overlapped
    engine._loop.clear_cache()
    parent, pieces, steps = engine.submit(asked), collections.defaultdict(list), 0
    while not engine.is_idle:
        if steps % 5 == 0 and not any(one.finish_reason for one in pieces[parent]):
            engine.fork(parent)
        for piece in engine.step():
            pieces[piece.request_id].append(piece)
        steps += 1
    assert len(pieces) > engine.limits.max_batch  # so some had to wait
    for output in map(fold, pieces.values()):
        assert_same(output, expected)
        last = [one.values["confidence.window"] for one in expected.tokens if one.values][-1]
        assert [one.values["confidence.window"] for one in output.tokens if one.values][
            -1
        ] == pytest.approx(last, abs=1e-4)


@pytest.mark.parametrize("is_overlapped", [False, True])
def test_a_fork_straight_after_injected_tokens(engine, is_overlapped):
    asked = asking(PROMPT, 10, sampling={"spans": [Span([7, 8, 9], AtBudget(2))]})
    (expected,) = engine.generate([asked])
    engine._loop.async_scheduling, parent = is_overlapped, engine.submit(asked)
    while len(engine._loop.sequences[parent].tokens) < len(PROMPT) + 5:
        engine.step()
    child = engine.fork(parent)
    pieces = [one for _ in range(20) for one in engine.step() if one.request_id == child]
    assert_same(fold(pieces), expected)


def test_a_failure_loses_no_other_requests_output(engine):
    engine.submit(asking(PROMPT, 6))
    doomed = engine.submit(asking(PROMPT, 6))
    step, count = engine.step, itertools.count()

    def step_or_fail():
        if next(count) == 3:
            engine._loop.sequences[doomed].fail(ValueError("it broke"))
        return step()

    with mock.patch.object(engine, "step", step_or_fail), pytest.raises(GenerationError):
        engine.run()
    assert [len(one.tokens) for one in engine.run()] == [6]


def test_a_fork_with_a_seed_of_its_own_goes_another_way_and_outlives_its_parent(engine):
    parent, start = engine.submit(asking(PROMPT, 20)), []
    while len(start) < 5:
        start += [token for piece in engine.step() for token in piece.token_ids]
    with counting_tokens(engine) as forward:
        for seed in (1, 2):
            engine.fork(parent, seed=seed)
        engine.cancel(parent)
        first, second = engine.run()
    assert first.token_ids[:5] == second.token_ids[:5] == start
    assert first.token_ids != second.token_ids
    assert tokens_in(forward) == 2 * 15


@pytest.mark.parametrize("returns", [[], ["hidden", "logits", "routed_experts"]])
def test_the_choices_of_one_prompt_prefill_it_once(engine, returns):
    prompt = random_tokens(93, 4)
    asked = [asking(prompt, 3, seed=seed, returns=returns) for seed in range(4)]
    with counting_tokens(engine) as forward:
        outputs = engine.generate(asked)
    assert tokens_in(forward) == 92 + 4 * 3
    for one, output in zip(asked, outputs, strict=True):
        assert_same(output, alone := engine.generate([one])[0])
        for name in returns:
            np.testing.assert_allclose(getattr(output, name), getattr(alone, name), atol=1e-3)


def test_twins_go_on_when_the_first_is_cancelled(engine):
    asked = asking(random_tokens(150, 5), 3)
    first = engine.submit(asked)
    ids = [engine.submit(asked, beside=first) for _ in range(3)]
    engine.step()
    for request_id in (ids[0], first):
        engine.cancel(request_id)
    assert [len(one.tokens) for one in engine.run()] == [3, 3]


@pytest.mark.parametrize("width", [3, 9])
def test_beam_search_matches_transformers(engine, reference, width):
    """9 beams do not fit in the batch."""
    with counting_tokens(engine) as forward:
        beams = beam_search(engine, asking(PROMPT, 10), width)
    options = {"num_beams": width, "num_return_sequences": width}
    assert [tokens for _, tokens in beams] == generated(reference, engine, PROMPT, 10, **options)
    assert width > 4 or tokens_in(forward) <= len(PROMPT) + 9 * width


def test_search_and_particles_under_a_constraint(engine, prompts):
    """No token has two of these marks, so there are four replies."""
    constraint, _ = prompts.constrain(Grammar("[#$][%&]", "regex"))
    asked = Request(PROMPT, constraint=constraint, max_tokens=2)
    beams = beam_search(engine, asked, 4)
    texts = [engine.tokenizer.decode(tokens) for _, tokens in beams]
    assert sorted(texts) == ["#%", "#&", "$%", "$&"]
    scores = engine.score(PROMPT, [tokens for _, tokens in beams])
    expected = [sum(one.logprob for one in own.prompt_scores) for own in scores]
    np.testing.assert_allclose([score for score, _ in beams], expected, atol=1e-3)
    drawn = collections.Counter(one.text for one in sample(engine, asked, 100))
    shares = np.exp(expected) / np.exp(expected).sum()
    np.testing.assert_allclose([drawn[text] / 100 for text in texts], shares, atol=0.2)


def test_scores_logits_hidden_states_and_routes_match_transformers(engine, reference):
    prompt, continuations = random_tokens(70, 6), [random_tokens(n, n) for n in (1, 5, 80)]
    with counting_tokens(engine) as counted:
        scored = engine.score(prompt, continuations, returns=["logits"])
    assert tokens_in(counted) == 69 + 3 + 86
    for tokens, output in zip(continuations, scored, strict=True):
        logits = forward(reference, prompt + tokens).logits[0, 69:]
        np.testing.assert_allclose(output.logits, logits, atol=1e-3)
        expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
        np.testing.assert_allclose(
            [one.logprob for one in output.prompt_scores], expected, atol=1e-3
        )

    wanted = {"returns": ["logits", "hidden", "routed_experts"]}
    final, first = engine.generate([asking(prompt, 4, **wanted, hidden_layer=n) for n in (-1, 0)])
    whole = forward(
        reference,
        prompt + final.token_ids[:-1],
        output_hidden_states=True,
        output_router_logits=True,
    )
    np.testing.assert_allclose(final.logits, whole.logits[0, 69:], atol=1e-3)
    np.testing.assert_allclose(final.hidden, whole.hidden_states[-1][0], atol=1e-3)
    np.testing.assert_allclose(first.hidden, whole.hidden_states[1][0], atol=1e-3)
    routes = torch.stack(whole.router_logits, 1).topk(2).indices
    np.testing.assert_array_equal(final.routed_experts, routes)


def test_steering_matches_a_hook_and_has_its_own_cache_entries(engine, reference):
    vector = steering(engine, ["yes", "sure"], ["no"], layer=0, strength=2)
    plain, steered = (engine.generate([asking(PROMPT, steering=one)])[0] for one in (None, vector))
    assert steered.cached_tokens == 0
    assert steered.token_ids != plain.token_ids
    with reference.model.layers[0].register_forward_hook(
        lambda *call: call[2] + torch.tensor(vector.vector)
    ):
        logprobs = forward(reference, PROMPT + steered.token_ids).logits[0, 36:-1].log_softmax(-1)
    expected = logprobs[range(8), steered.token_ids]
    np.testing.assert_allclose([one.logprob for one in steered.tokens], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda engine, _: engine.fork(10**6), "has ended, or was never"),
        (lambda engine, own: engine.extend(own, 5), "only a stepwise request"),
        (lambda engine, own: engine.fork(own, -1), "ids run from 0"),
        (lambda engine, _: engine.check(asking([1], steering=Steering(2, [0] * 72))), "0 to 1"),
        (lambda engine, _: engine.check(asking([1], steering=Steering(0, [0]))), "needs 72"),
        (lambda *_: Steering(0, [1e99]), "finite numbers"),
        (lambda *_: asking([1], returns=["attention"]), "may have only logits"),
    ],
)
def test_a_mistake_is_named(engine, act, words):
    own = engine.submit(asking(PROMPT))
    with pytest.raises(RequestError, match=words):
        act(engine, own)
    assert len(engine.run()[0].tokens) == 8


def test_the_async_interface(engine):
    asked = [asking(PROMPT, seed=seed) for seed in range(2)]
    expected = engine.generate(asked)

    async def main():
        async with AsyncEngine(engine) as running:
            with pytest.raises(RequestError, match="token id"):
                await running.results([asking([10**6])])
            return await asyncio.gather(
                running.results(asked), running.score(PROMPT, [expected[0].token_ids])
            )

    outputs, (scored,) = asyncio.run(main())
    assert_same(outputs[1], expected[1])
    assert scored.prompt_scores[-1].logprob == pytest.approx(
        expected[0].tokens[-1].logprob, abs=1e-3
    )


def test_a_search_on_the_engines_thread_leaves_other_tasks_their_outputs(engine):
    search = functools.partial(beam_search, request=asking(PROMPT, 4), width=2)
    asked = [asking(PROMPT, 200), asking(PROMPT, 2)]
    expected = engine.generate(asked), search(engine)

    async def main():
        async with AsyncEngine(engine) as running:
            outputs = asyncio.create_task(running.results(asked))
            while not engine.scheduler.running and not outputs.done():
                await asyncio.sleep(0)
            update = asyncio.create_task(running.update_weights(engine.checkpoint.folder))
            await asyncio.sleep(0)
            beams = await running.call(search)
            await update
            return await outputs, beams

    outputs, beams = asyncio.run(asyncio.wait_for(main(), 60))
    assert [one.token_ids for one in outputs] == [one.token_ids for one in expected[0]]
    assert [tokens for _, tokens in beams] == [tokens for _, tokens in expected[1]]
