import dataclasses
import itertools
import re
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from callwright.model.checkpoint.files import Checkpoint
from callwright.sampling import AtBudget, AtStart, Processor, SamplingParams, Span
from callwright.serve.engine.checks import check_processors
from callwright.serve.engine.constraint import Allowed
from callwright.serve.engine.defaults import default_sampling, end_tokens
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.request import Request, fold
from callwright.serve.errors import RequestError
from callwright.serve.options import EngineOptions
from callwright.serve.startup_errors import StartupError
from callwright.serve.tokenizer import tokenizer_of
from examples.budget_forcing import KEEP_THINKING
from tests.checkpoints import (
    TOKENIZER_SIZE,
    VOCABULARY_SIZE,
    edit_json,
    edit_tensors,
    random_tokens,
    reference_logprobs,
    write_checkpoint,
    write_tokenizer,
)
from tests.serve.speculation import check_async_scheduling, check_speculation

GREEDY = SamplingParams(temperature=0)
# Its state comes from the logits, so it could not be rebuilt from a preempted request's tokens.
DRIFT = Processor(
    name="drift",
    state=np.zeros(VOCABULARY_SIZE),
    apply=lambda logits, seen, _: (logits - seen, seen + jax.nn.softmax(logits)),
)
POISON = VOCABULARY_SIZE - 1  # its embedding is NaN


class Spelling:
    """It fixes the tokens at some places of the output, and allows even ids elsewhere."""

    spans = ()

    def __init__(self, fixed, on_mask=lambda place: None):
        self.fixed, self.on_mask, self.place = fixed, on_mask, 0

    def allowed(self):
        self.on_mask(self.place)
        return Allowed(np.full(20, 0x55555555, np.uint32), [])

    def preview(self, tokens):
        places = range(self.place + 1, self.place + 1 + len(tokens))
        return [
            self.allowed() for _ in itertools.takewhile(lambda at: at not in self.fixed, places)
        ]

    def allows(self, tokens):
        return True

    def advance(self, token):
        self.place += 1

    def fixed_tokens(self):
        return [self.fixed[self.place]] if self.place in self.fixed else []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), template="<tool_call>{")
    edit_json(folder / "generation_config.json", eos_token_id=[0, 7.0], temperature=0.6, top_k=20)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][POISON].fill_(np.nan))
    return folder


@pytest.fixture(scope="module")
def warm_engine(folder):
    limits = {"max_batch": 4, "step_tokens": 32, "cache_tokens": 192}
    options = EngineOptions(dtype="float32", speculate="off", **limits)  # tests here count steps
    return Engine(folder, options, processors=[DRIFT, KEEP_THINKING])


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
    assert warm_engine.scheduler.used_pages == 0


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
    sampling = SamplingParams(
        temperature=2,
        top_k=50,
        logit_bias={5: 4},
        frequency_penalty=1,
        spans=[Span([31, 33, 35], AtBudget(4))],
        processors={"drift": {}},
    )
    fixed = {0: 11, 1: 13, 10: 15, 11: 17}
    asked = request(
        100, 1, sampling, prompt_logprobs=True, top_logprobs=3, constraint=lambda _: Spelling(fixed)
    )
    (output,) = engine.generate([asked])
    assert [score.token for score in output.tokens if score.is_forced] == [
        11,
        13,
        31,
        33,
        35,
        15,
        17,
    ]
    assert all(score.token % 2 == score.is_forced for score in output.tokens)

    tokens = [*asked.prompt, *ids(output)]
    (reference,) = reference_logprobs(folder, tokens)
    scores = [*output.prompt_scores, *output.tokens]
    assert [score.token for score in scores] == tokens[1:]
    for score, expected in zip(scores, reference[:-1], strict=True):
        assert score.logprob == pytest.approx(expected[score.token], abs=1e-3)
        assert [token for token, _ in score.top] == list(np.argsort(-expected)[:3])


def test_batch_mates_chunking_and_preemption_change_nothing(engine):
    def varied(seed):
        return SamplingParams(
            seed=seed,
            top_p=0.9,
            repetition_penalty=1.3,
            presence_penalty=1,
            spans=[Span(range(20, 40), AtBudget(seed))] * (seed % 2),
            processors={"drift": {}} if seed % 3 else {},
        )

    def constraint(seed):
        return (lambda _: Spelling(dict.fromkeys([0, 7, 8, 9, 39], seed))) if seed > 12 else None

    requests = [
        request(
            length,
            seed,
            varied(seed),
            max_tokens=40,
            prompt_logprobs=seed % 2 == 0,
            constraint=constraint(seed),
        )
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
    sampling = SamplingParams(spans=[Span([*engine.tokenizer.encode("hi"), end], AtStart())])
    stopped, ignored = engine.generate(
        [request(3, 52, sampling, ignore_eos=b) for b in (False, True)]
    )
    assert (stopped.text, stopped.finish_reason, stopped.stop_string) == ("hi", "stop", None)
    assert (len(ignored.tokens), ignored.finish_reason) == (12, "length")


def test_a_stop_string_across_tokens(engine):
    sampling = SamplingParams(spans=[Span(engine.tokenizer.encode("a 日本語 b"), AtStart())])
    (output,) = engine.generate([request(3, 53, sampling, stop=["本語"], max_tokens=50)])
    assert (output.text, output.finish_reason, output.stop_string) == ("a 日", "stop", "本語")


def run_counting_steps(engine, asked):
    engine.submit(asked)
    outputs = []
    while not engine.is_idle:
        outputs += engine.step()
    return [len(output.tokens) for output in outputs]


def test_fixed_text_takes_one_step_and_goes_through_the_model(engine):
    fixed = dict(enumerate(random_tokens(20, 60), start=2))
    asked = request(5, 61, max_tokens=25, constraint=lambda _: Spelling(fixed), logprobs=False)
    assert run_counting_steps(engine, asked) == [1, 21, 1, 1, 1]
    (output,) = engine.generate([asked])
    prompt = [*asked.prompt, *ids(output)[:22]]
    as_prompt = dataclasses.replace(
        asked, prompt=prompt, max_tokens=3, constraint=lambda _: Spelling({})
    )
    assert ids(engine.generate([as_prompt])[0]) == ids(output)[22:]


def test_a_constraint_that_fails_fails_its_request_alone(engine):
    def failing(_):
        return Spelling({}, lambda place: 1 / (3 - place))

    bad, good = engine.submit(request(5, 62, constraint=failing)), engine.submit(request(5, 63))
    endings = {}
    while not engine.is_idle:
        endings |= {one.request_id: (one.finish_reason, one.error) for one in engine.step()}
    assert endings == {bad: ("error", "division by zero"), good: ("length", None)}


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_slow_mask_holds_up_only_its_own_request(engine, monkeypatch, async_scheduling):
    monkeypatch.setattr(engine._loop, "async_scheduling", async_scheduling)
    released = threading.Event()
    asked = request(
        5, 64, constraint=lambda _: Spelling({}, lambda at: at != 3 or released.wait(60))
    )
    slow = engine.submit(asked)
    engine.submit(request(5, 65))
    outputs = []
    while not any(output.finish_reason for output in outputs):
        outputs += engine.step()
    released.set()
    assert [output.request_id for output in outputs].count(slow) <= 3
    while not engine.is_idle:
        outputs += engine.step()
    assert_same(fold([one for one in outputs if one.request_id == slow]), *engine.generate([asked]))


def test_the_budget_forcing_example_says_wait(engine):
    (end_of_thought,) = engine.tokenizer.encode("</think>")

    def think(**settings):
        sampling = SamplingParams(
            temperature=0, logit_bias={end_of_thought: 100}, processors={"keep_thinking": settings}
        )
        return engine.generate([request(3, 66, sampling, max_tokens=30, stop=["</think>"])])[0].text

    assert think(times=3) == "WaitWaitWait"
    assert think(min_tokens=1, text="Hm.") == "Hm."
    assert think(min_tokens=0) == ""


def test_a_processor_that_is_faulty_or_not_loaded_is_named(warm_engine):
    with pytest.raises(RequestError, match=r"'absent'.*'drift'"):
        warm_engine.check(request(3, 67, SamplingParams(processors={"absent": {}})))
    faulty = Processor(name="faulty", apply=lambda logits, state, _: (logits[:3], state))
    with pytest.raises(StartupError, match="'faulty' fails"):
        check_processors([DRIFT, faulty], VOCABULARY_SIZE)


def test_the_examples_in_the_manual(engine, monkeypatch, capsys):
    manual = (Path(__file__).parents[3] / "docs/python.md").read_text()
    monkeypatch.setattr("callwright.serve.engine.Engine", lambda *_: engine)
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert " However," in printed
    assert "Call(name='ring_bell', arguments={})" in printed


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


def test_speculation_changes_no_token_under_any_sampling_mask_or_span(engine):
    def asked(seed, constraint=None, **sampling):
        sampling, prompt = SamplingParams(seed=seed, **sampling), random_tokens(9, 70 + seed)
        return Request(
            prompt, sampling=sampling, max_tokens=40, ignore_eos=True, constraint=constraint
        )

    check_speculation(engine, [asked(0, temperature=0)])
    check_speculation(engine, [asked(1, top_p=0.9, frequency_penalty=1, processors={"drift": {}})])
    constrained = asked(2, lambda _: Spelling({7: 11, 8: 13, 21: 15}))
    check_speculation(engine, [constrained, asked(3, spans=[Span([5, 6, 7], AtBudget(10))])])


def test_a_reply_that_repeats_itself_is_drafted_unless_that_is_off(engine, monkeypatch):
    monkeypatch.setattr(engine.speculation, "allows", lambda requests: True)
    asked = Request([9] * 5, sampling=SamplingParams(logit_bias={9: 100}), max_tokens=20)
    for mode, accepted in (("lookup", 14), ("off", 0)):
        monkeypatch.setattr(engine._speculator, "mode", mode)
        before = engine.speculation.accepted
        assert len(engine.generate([asked])[0].tokens) == 20
        assert engine.speculation.accepted - before == accepted


def test_async_scheduling_changes_nothing(engine, monkeypatch):
    stop = engine.generate([request(30, 80, max_tokens=30)])[0].text[20:23]
    spanned = SamplingParams(seed=1, spans=[Span([5, 6, 7], AtBudget(10))])
    requests = [
        request(30, 80, max_tokens=30, stop=[stop]),
        request(9, 81, spanned, max_tokens=30),
        request(9, 82, max_tokens=25, constraint=lambda _: Spelling({7: 11, 8: 13, 21: 15})),
    ]
    check_async_scheduling(engine, requests)

    crowd = [dataclasses.replace(one, logprobs=False) for one in requests] + [
        request(40, 83, SamplingParams(seed=2, processors={"drift": {}}), max_tokens=70),
        request(50, 84, SamplingParams(seed=3, frequency_penalty=1), max_tokens=70),
    ]
    expected, before = engine.generate(crowd), engine.scheduler.preemptions
    monkeypatch.setattr(engine._loop, "async_scheduling", True)
    assert list(map(ids, engine.generate(crowd))) == list(map(ids, expected))
    assert engine.scheduler.preemptions > before


def test_a_request_can_be_cancelled_while_its_next_step_runs(engine, monkeypatch):
    kept, later = request(5, 85), request(5, 86)
    expected = engine.generate([kept, later])
    monkeypatch.setattr(engine._loop, "async_scheduling", True)
    pieces = {engine.submit(kept): []}
    cancelled = engine.submit(request(5, 87))
    outputs = [output for _ in range(4) for output in engine.step()]
    assert engine._loop._next is not None
    engine.cancel(cancelled)
    pieces[engine.submit(later)] = []  # it takes the slot and the page
    while not engine.is_idle:
        outputs += engine.step()
    for request_id, whole in zip(pieces, expected, strict=True):
        assert_same(fold([one for one in outputs if one.request_id == request_id]), whole)


def test_a_salt_keeps_prefixes_apart(engine):
    def cached(salt):
        return engine.generate([request(40, 88, max_tokens=1, cache_salt=salt)])[0].cached_tokens

    assert [cached(salt) for salt in ("a", "b", "", "\ud800", "a", "")] == [0, 0, 0, 0, 32, 32]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_of_nan_fail_their_request_alone_and_spoil_no_page(engine, temperature):
    good = request(5, 90, SamplingParams(temperature=temperature, seed=0))
    (expected,) = engine.generate([good])
    bad = dataclasses.replace(good, prompt=[POISON] * 175)  # it takes every page but one
    bad_id, good_id, outputs = engine.submit(bad), engine.submit(good), []
    while not engine.is_idle:
        outputs += engine.step()
    (failure,) = (one for one in outputs if one.request_id == bad_id)
    assert (failure.finish_reason, failure.tokens) == ("error", ())
    assert "not finite" in failure.error
    assert_same(fold([one for one in outputs if one.request_id == good_id]), expected)
    for later in engine.generate([good] * 4):
        assert_same(later, expected)


def test_a_fault_in_setting_up_a_slot_fails_that_request_alone(engine, monkeypatch):
    sampler, prompt = engine._loop._sampler._sampler, random_tokens(5)
    sound = Request(prompt, sampling=SamplingParams(seed=np.int64(1)), max_tokens=4)
    (expected,) = engine.generate([sound])

    def new_row(params, seed, prompt, original=sampler.new_row):
        return original(params, seed, prompt) if seed == 1 else 1 / 0

    monkeypatch.setattr(sampler, "new_row", new_row)
    ids = engine.submit(Request(prompt, max_tokens=4)), engine.submit(sound)
    pieces = []
    while not engine.is_idle:
        pieces += engine.step()
    faulty, other = (fold([one for one in pieces if one.request_id == id]) for id in ids)
    assert (faulty.finish_reason, faulty.tokens, other.text) == ("error", (), expected.text)


def test_min_tokens_bad_words_and_stop_tokens(engine):
    def reply(bias, **fields):
        sampling = SamplingParams(temperature=0, logit_bias=bias)
        (output,) = engine.generate([Request([3], sampling=sampling, max_tokens=5, **fields)])
        return [one.token for one in output.tokens]

    assert reply({7: 100, 20: 50}, min_tokens=3) == [20, 20, 20, 7]
    assert reply({21: 100, 20: 50}, min_tokens=2, stop_token_ids=[21]) == [20, 20, 21]
    bias = {20: 100, 21: 70, 22: 40}
    assert reply(bias, bad_words=[[20, 20], [21]]) == [20, 22, 20, 22, 20]
    # The constraint allows only even ids, and fixes the second token.
    constraint = lambda _: Spelling({1: 20})  # noqa: E731
    assert reply(bias, bad_words=[[20]], constraint=constraint) == [22, 20, 22, 22, 22]


def test_a_base_models_end_token_may_be_named_by_its_tokenizer_alone(tmp_path):
    write_tokenizer(tmp_path, "", special=["<|endoftext|>"])
    checkpoint = Checkpoint(tmp_path)
    known = tokenizer_of(checkpoint).control_tokens
    assert set(end_tokens(checkpoint)) == {known["<|im_end|>"], known["<|endoftext|>"]}
