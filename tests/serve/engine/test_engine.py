import dataclasses

import jax
import numpy as np
import pytest

from callwright.model.checkpoint import Checkpoint
from callwright.sampling.params import SamplingParams
from callwright.serve.engine.defaults import default_sampling
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.request import Request
from callwright.serve.errors import RequestError
from callwright.serve.options import EngineOptions
from tests.checkpoints import (
    TOKENIZER_SIZE,
    VOCABULARY_SIZE,
    edit_json,
    random_tokens,
    reference_logprobs,
    write_checkpoint,
)

GREEDY = SamplingParams(temperature=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"))
    edit_json(folder / "generation_config.json", eos_token_id=[0, 7], temperature=0.6, top_k=20)
    return folder


@pytest.fixture(scope="module")
def warm_engine(folder):
    options = EngineOptions(dtype="float32", max_batch=4, step_tokens=32, cache_tokens=192)
    return Engine(folder, options)


@pytest.fixture
def engine(warm_engine):
    """Every test here also shows that nothing compiles and that every page comes back."""
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield warm_engine
        assert not [event for event in events if "/compile/" in event]
        jax.jit(lambda x: x + 1)(1)
        assert any("/compile/" in event for event in events), "the listener hears nothing"
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert warm_engine.is_idle
    assert warm_engine.scheduler.pool.free_count == warm_engine.limits.page_count


def request(length, seed, sampling=GREEDY, **fields):
    fields = {"max_tokens": 12, "ignore_eos": True} | fields
    return Request(random_tokens(length, seed), sampling=sampling, **fields)


def ids(output):
    return [score.token for score in output.tokens]


def assert_same(left, right):
    assert ids(left) == ids(right)
    for field in ("tokens", "prompt_scores"):
        logprobs = ([score.logprob for score in getattr(one, field)] for one in (left, right))
        np.testing.assert_allclose(*logprobs, atol=1e-4)


def test_logprobs_match_transformers_whatever_the_sampling(engine, folder):
    sampling = SamplingParams(temperature=2, top_k=50, logit_bias={5: 4}, frequency_penalty=1)
    asked = request(100, 1, sampling, prompt_logprobs=True, top_logprobs=3)
    (output,) = engine.generate([asked])

    tokens = [*asked.prompt, *ids(output)]
    (reference,) = reference_logprobs(folder, tokens)
    scores = [*output.prompt_scores, *output.tokens]
    assert [score.token for score in scores] == tokens[1:]
    for score, expected in zip(scores, reference[:-1], strict=True):
        assert score.logprob == pytest.approx(expected[score.token], abs=1e-3)
        assert [token for token, _ in score.top] == list(np.argsort(-expected)[:3])


def test_batch_mates_chunking_and_preemption_change_nothing(engine):
    def varied(seed):
        return SamplingParams(seed=seed, top_p=0.9, repetition_penalty=1.3, presence_penalty=1)

    requests = [
        request(length, seed, varied(seed), max_tokens=40, prompt_logprobs=seed % 2 == 0)
        for seed, length in enumerate([1, 16, 33, 47, 70, 31, 90], start=10)
    ]
    before = engine.scheduler.preemptions
    together = engine.generate(requests)
    assert engine.scheduler.preemptions > before
    for one, output in zip(requests, together, strict=True):
        assert_same(engine.generate([one])[0], output)


def test_a_prompt_that_is_preempted_while_it_is_scored_loses_no_score(engine):
    scored = request(170, 21, max_tokens=0, prompt_logprobs=True)
    before = engine.scheduler.preemptions
    _, output = engine.generate([request(14, 20), scored])
    assert engine.scheduler.preemptions > before
    assert len(output.prompt_scores) == 169
    assert_same(engine.generate([scored])[0], output)


def test_a_prefix_hit_changes_nothing(engine):
    asked = request(70, 30)
    cold, warm = engine.generate([asked])[0], engine.generate([asked])[0]
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 64)
    assert_same(cold, warm)
    next_turn = dataclasses.replace(asked, prompt=[*asked.prompt, *ids(cold), 5])
    assert engine.generate([next_turn])[0].cached_tokens == 80


def test_every_step_size_is_compiled_already(engine):
    for length in range(1, 34):
        assert len(engine.generate([request(length, 100 + length, max_tokens=1)])[0].tokens) == 1


def test_cancelling_frees_running_and_waiting_requests(engine):
    request_ids = [engine.submit(request(60, seed)) for seed in range(40, 46)]
    engine.step()
    assert engine.scheduler.running
    assert engine.scheduler.waiting
    for request_id in request_ids * 2:
        engine.cancel(request_id)
    assert engine.step() == []


def test_padding_ids_are_never_sampled(engine):
    bias = dict.fromkeys(range(TOKENIZER_SIZE, VOCABULARY_SIZE), 100)
    requests = [request(5, 50, SamplingParams(temperature=t, logit_bias=bias)) for t in (0, 1)]
    assert max(max(ids(output)) for output in engine.generate(requests)) < TOKENIZER_SIZE


def test_unseeded_requests_differ(engine):
    first, second = engine.generate([request(5, 51, SamplingParams())] * 2)
    assert ids(first) != ids(second)


@pytest.mark.parametrize("end", [0, 2, 7])
def test_an_end_token_from_any_of_the_checkpoints_files_stops(engine, end):
    sampling = SamplingParams(forced_prefix=(*engine.tokenizer.encode("hi"), end))
    stopped, ignored = engine.generate(
        [request(3, 52, sampling, ignore_eos=b) for b in (False, True)]
    )
    assert (stopped.text, stopped.finish_reason, stopped.stop_string) == ("hi", "stop", None)
    assert (len(ignored.tokens), ignored.finish_reason) == (12, "length")


def test_a_stop_string_across_tokens(engine):
    sampling = SamplingParams(forced_prefix=tuple(engine.tokenizer.encode("a 日本語 b")))
    (output,) = engine.generate([request(3, 53, sampling, stop=["本語"], max_tokens=50)])
    assert (output.text, output.finish_reason, output.stop_string) == ("a 日", "stop", "本語")


def test_the_context_bounds_prompt_and_reply(engine):
    (output,) = engine.generate([request(190, 54, max_tokens=1000)])
    assert (len(output.tokens), output.finish_reason) == (2, "length")
    with pytest.raises(RequestError, match="prompt is too long: 192 tokens > 191 maximum"):
        engine.generate([request(3, 55), request(192, 54)])


def test_sampling_defaults_come_from_the_checkpoint(engine, tmp_path):
    assert engine.default_sampling == SamplingParams(temperature=0.6, top_k=20)
    assert default_sampling(Checkpoint(tmp_path)) == SamplingParams()
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "top_p": null}')
    assert default_sampling(Checkpoint(tmp_path)) == GREEDY
