"""Processors with a `step`, in the engine."""

import itertools

import numpy as np
import pytest
import torch

from callwright.sampling import ByProcessor, Phase, SamplingParams, Span
from callwright.serve.engine import Request, RequestError
from callwright.serve.prompts import Conversation, Message
from examples.gumbel_watermark import p_value
from tests.checkpoints import random_tokens
from tests.scripted import wanting
from tests.serve.research.asking import asking, forward, generated
from tests.servers import WEATHER

PROMPT, NEGATIVE = random_tokens(20), random_tokens(150, 1)


def values(output, name):
    return [one.values.get(name) for one in output.tokens]


@pytest.mark.parametrize("is_overlapped", [False, True])
def test_what_a_processor_sees(engine, reference, is_overlapped):
    engine._loop.async_scheduling = is_overlapped
    probed, other = engine.generate([asking(PROMPT, 6, {"probe": {}}), asking(NEGATIVE)])
    tokens = PROMPT + probed.token_ids
    assert values(probed, "probe.position") == list(range(20, 26))
    assert values(probed, "probe.last") == tokens[19:25]
    assert set(values(probed, "probe.first")) == {PROMPT[0]}
    assert len(set(values(probed, "probe.noise"))) == 6
    layers = []
    with reference.model.layers[1].register_forward_hook(lambda *call: layers.append(call[2])):
        forward(reference, tokens)
    np.testing.assert_allclose(values(probed, "probe.hidden"), layers[0][0, 19:25, 3], atol=1e-3)
    assert not any(one.values for one in other.tokens)
    assert probed.token_ids == engine.generate([asking(PROMPT, 6)])[0].token_ids


def test_it_fires_a_span_and_sees_its_tokens(engine):
    (output,) = engine.generate([asking(PROMPT, 8, {"probe": {"at": 2}})])
    assert output.token_ids[2:5] == [7, 8, 9]
    assert [one.is_forced for one in output.tokens] == [False] * 2 + [True] * 3 + [False] * 3
    assert (values(output, "probe.last")[5], values(output, "probe.position")[5]) == (9, 25)


def test_it_ends_a_request(engine):
    (output,) = engine.generate([asking(PROMPT, 50, {"confidence": {"least": 0.8}})])
    *before, last = values(output, "confidence.window")
    assert (output.finish_reason, min(before) >= 0.8 > last) == ("stop", True)


def test_a_replaced_draw_cannot_break_a_call_and_phases_follow_the_reply(engine, prompts):
    turn = Conversation([Message("user", "Hi")], tools=[WEATHER], tool_choice="required")
    prompt, token = prompts.build(turn), engine.tokenizer.encode("x")[0]
    sampling = SamplingParams(seed=0, processors={"probe": {"token": token}})
    (output,) = engine.generate([prompt.request(sampling=sampling, max_tokens=160)])
    assert output.text.startswith("xxx")
    assert "<function=get_weather>\n<parameter=city>\nxxx" in output.text
    phases = (one.values["probe.phase"] for one in output.tokens if one.token == token)
    assert [phase for phase, _ in itertools.groupby(phases)] == [Phase.REASONING, Phase.VALUE]


def test_no_repeat_matches_transformers(engine, reference):
    prompt = (PROMPT[:6] * 3)[:-2]
    sizes = 1, 2, 3
    outputs = engine.generate([asking(prompt, 40, {"no_repeat": {"size": n}}, 0) for n in sizes])
    for size, output in zip(sizes, outputs, strict=True):
        assert [output.token_ids] == generated(
            reference, engine, prompt, 40, no_repeat_ngram_size=size
        )
    assert outputs[0].token_ids != outputs[2].token_ids


def guided(prompt, negative, count=12):
    return asking(prompt, count, {"guidance": {"scale": 3}}, 0, coupled=[Request(negative)])


def test_guidance_matches_transformers(engine, reference):
    pairs = [(PROMPT, NEGATIVE), (NEGATIVE, PROMPT[:3])]
    *outputs, plain = engine.generate(
        [*(guided(*one) for one in pairs), asking(PROMPT, 12, None, 0)]
    )
    for (prompt, negative), output in zip(pairs, outputs, strict=True):
        options = {"guidance_scale": 3, "negative_prompt_ids": torch.tensor([negative])}
        assert [output.token_ids] == generated(reference, engine, prompt, 12, **options)
    assert outputs[0].token_ids != plain.token_ids


def test_coupled_requests_outlast_a_full_batch_and_a_full_cache(engine):
    asked = [
        guided(random_tokens(9 + 7 * n, n), random_tokens(60 - 6 * n, 50 + n), 30) for n in range(7)
    ]
    alone = [engine.generate([one])[0].token_ids for one in asked]
    blocks, before = engine.scheduler.pools[0].blocks, engine.scheduler.preemptions
    spare = blocks.acquire(blocks.free_count - 14)
    together = engine.generate(asked)
    blocks.release(spare)
    assert [one.token_ids for one in together] == alone
    assert engine.scheduler.preemptions > before


def test_the_watermark_is_found_only_with_its_key(engine):
    marked, plain = engine.generate(
        [asking(PROMPT, 40, one) for one in ({"gumbel": {"key": 5}}, None)]
    )
    size = engine.vocabulary_size
    assert p_value(marked.token_ids, 5, size) < 1e-9
    assert min(p_value(marked.token_ids, 6, size), p_value(plain.token_ids, 5, size)) > 0.01


def test_a_step_after_temperature_leaves_a_greedy_request_greedy(engine):
    marked, plain = engine.generate([asking(PROMPT, 8, one, 0) for one in ({"gumbel": {}}, None)])
    assert marked.token_ids == plain.token_ids


def test_a_token_that_only_a_processor_could_pick_was_certain(engine):
    (output,) = engine.generate([asking(PROMPT, 1, {"probe": {"token": 7}}, sampling={"top_k": 1})])
    assert (output.token_ids, output.tokens[0].sampled_logprob) == ([7], 0)


def test_the_sampled_distribution_is_the_one_after_every_setting(engine, reference):
    asked = asking(PROMPT, 5, temperature=0.7, sampling={"top_k": 5})
    script = asking(PROMPT, 2, wanting(engine.tokenizer, "ab"))
    output, scripted = engine.generate([asked, script])
    logits = forward(reference, PROMPT + output.token_ids).logits[0, 19:-1, : engine.tokenizer.size]
    for row, token in zip(logits, output.tokens, strict=True):
        expected = row[token.token] / 0.7 - (row.topk(5).values / 0.7).logsumexp(0)
        assert token.sampled_logprob == pytest.approx(expected.item(), abs=1e-3)
    assert scripted.tokens[0].sampled_logprob == 0 > scripted.tokens[0].logprob


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (asking(PROMPT, 1, {"guidance": {}}), "take 1 coupled requests, but it has 0"),
        (asking(PROMPT, 1, coupled=[Request([1])]), "take 0 coupled"),
        (guided(PROMPT, [10**6]), "token id 1000000"),
        (guided([1] * 2047, [1] * 2047), "do not fit"),
        (asking(PROMPT, sampling={"spans": [Span([1], ByProcessor("probe"))]}), "not on"),
        (asking(PROMPT, 1, {"probe": {}}, returns=["hidden"], hidden_layer=0), "one layer"),
    ],
)
def test_a_request_that_does_not_suit_its_processors(engine, request_, words):
    with pytest.raises(RequestError, match=words):
        engine.check(request_)
