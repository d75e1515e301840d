import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from callwright.sampling import (
    AfterToken,
    AtBudget,
    AtStart,
    InsteadOfEnd,
    InsteadOfToken,
    Processor,
    Span,
)
from callwright.sampling.filters import apply_top_k_top_p_min_p, penalize
from callwright.sampling.largest import largest
from callwright.sampling.logprobs import logprobs_of
from callwright.sampling.mask import Mask, pack_mask, unpack_mask
from callwright.sampling.params import SamplingParams
from callwright.sampling.sampler import observe, sample
from callwright.sampling.spans import MAX_SPANS
from callwright.sampling.state import make_settings, make_state
from examples.entropy_sampler import ENTROPY
from examples.watermark import WATERMARK, green_list

SIZE = 70
LOGITS = np.random.default_rng(0).standard_normal(SIZE).astype(np.float32) * 2
END = 1
jitted_sample = jax.jit(sample, static_argnames="processors")
jitted_observe = jax.jit(observe, static_argnames="processors")


def rows(params, seeds=None, prompt=(), processors=()):
    seeds = seeds or range(len(params))
    pairs = [
        (
            make_state(prompt, SIZE, processors=processors),
            make_settings(one, seed, SIZE, end_tokens=[END], processors=processors),
        )
        for one, seed in zip(params, seeds, strict=True)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pairs)


def outputs(params, steps, seeds=None, allowed=True, spans=True, logits=LOGITS, processors=()):
    """Each row's tokens, drawn and injected."""
    state, settings = rows(params, seeds, processors=processors)
    shape = (len(params), SIZE)
    mask = Mask(
        pack_mask(np.broadcast_to(allowed, shape)), np.broadcast_to(spans, (len(params), MAX_SPANS))
    )
    tokens = [[] for _ in params]
    for _ in range(steps):
        choice, state = jitted_sample(
            np.broadcast_to(logits, shape), state, settings, mask, processors
        )
        choice = jax.device_get(choice)
        state = jitted_observe(
            state, settings, choice.tokens, choice.length * choice.is_span, processors
        )
        for own, run, length in zip(tokens, choice.tokens, choice.length, strict=True):
            own += run[:length].tolist()
    assert state.step.tolist() == state.output_counts.sum(1).tolist() == list(map(len, tokens))
    return tokens


def draw(params, steps=1, **options):
    return np.array(outputs(params, steps, **options))


def transformers_logits(params, logits):
    warpers = [transformers.TemperatureLogitsWarper(float(params.temperature))]
    warpers += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k > 0 else []
    warpers += [transformers.TopPLogitsWarper(params.top_p)]
    warpers += [transformers.MinPLogitsWarper(params.min_p)]
    return transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits)[None])[0]


def test_truncation_keeps_what_transformers_keeps():
    generator = np.random.default_rng(1)
    params = [
        SamplingParams(
            top_k=int(generator.choice([0, -1, 1, 5, 30, 1000])),
            top_p=float(generator.choice([1, 0, generator.random()])),
            min_p=float(generator.choice([0, 1, generator.random() / 4])),
        )
        for _ in range(300)
    ]
    logits = generator.standard_normal((len(params), SIZE)).astype(np.float32) * 2
    ours = apply_top_k_top_p_min_p(logits - logits.max(-1, keepdims=True), rows(params)[1])
    theirs = [transformers_logits(*pair) for pair in zip(params, logits, strict=True)]
    np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(np.stack(theirs)))


def released_truncation(logits, top_k, top_p, min_p):
    """What the first release kept, by its definition, in float64."""
    probs = np.exp(logits).astype(np.float64)
    if top_k:
        probs = np.where(probs >= np.sort(probs)[-top_k], probs, 0)
    if top_p < 1:
        ranked = np.sort(probs)[::-1]
        probs = np.where(
            probs >= ranked[np.argmax(ranked.cumsum() >= top_p * probs.sum())], probs, 0
        )
    return (probs > 0) & (probs >= min_p)


@pytest.mark.parametrize("search", ["cpu", "default"])
@pytest.mark.parametrize("top_ks", [(1, 20, 64), (0, 20, 65, 3000)], ids=["few", "any"])
def test_a_large_vocabulary_is_cut_exactly_and_a_seed_draws_as_before(monkeypatch, top_ks, search):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cut, **ways: ways[search](cut))
    size, generator = 20_011, np.random.default_rng(2)
    cases = list(itertools.product(top_ks, (1, 0.95, 0.3, 0), (0, 0.01)))
    params = [SamplingParams(top_k=k, top_p=p, min_p=least) for k, p, least in cases]
    pairs = [(make_state([], size), make_settings(one, n, size)) for n, one in enumerate(params)]
    state, settings = jax.tree.map(lambda *parts: np.concatenate(parts), *pairs)
    logits = generator.standard_normal((len(cases), size), np.float32) * 3
    logits[::3] = np.round(logits[::3])  # ties, also beyond the 64 largest
    logits -= logits.max(-1, keepdims=True)
    kept = np.array(
        [released_truncation(row, *case) for row, case in zip(logits, cases, strict=True)]
    )
    np.testing.assert_array_equal(
        np.isfinite(jax.jit(lambda: apply_top_k_top_p_min_p(logits, settings))()), kept
    )

    mask = Mask(pack_mask(np.ones_like(kept)), np.ones((len(kept), MAX_SPANS), bool))
    choice, _ = jax.jit(lambda *given: sample(*given))(logits, state, settings, mask)
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(settings.key), state.step)
    expected = jax.vmap(jax.random.categorical)(keys, np.where(kept, logits, -np.inf))
    np.testing.assert_array_equal(choice.tokens[:, 0], expected)


def test_the_largest_values_are_found_wherever_they_lie():
    values = np.random.default_rng(3).standard_normal((3, 5000), np.float32)
    values[1, 130:150] += 10  # all in one block
    values[2, -1] = 10  # in the padded one
    for ours, theirs in zip(largest(values, 20), jax.lax.top_k(values, 20), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_frequencies_follow_the_masked_and_truncated_distribution():
    params = SamplingParams(temperature=1.5, top_k=20, top_p=0.9)
    allowed = np.arange(SIZE) % 3 > 0
    counts = np.bincount(draw([params] * 200, steps=100, allowed=allowed).ravel(), minlength=SIZE)
    logits = transformers_logits(params, np.where(allowed, LOGITS, -np.inf))
    expected = logits.softmax(-1).numpy() * counts.sum()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


def test_penalties_and_bias():
    params = SamplingParams(
        repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={4: 3}
    )
    logits = jnp.zeros((1, SIZE)).at[0, :5].set(jnp.array([4, -4, 4, 4, 4]))
    state, settings = rows([params], prompt=[0, 1])
    result = penalize(logits, observe(state, settings, np.full((1, 5), 2), np.array([3])), settings)
    assert result[0, :5].tolist() == [2, -8, 2 - 0.5 - 0.75, 4, 7]


def test_a_sampled_token_is_penalized_from_the_next_step():
    params = SamplingParams(temperature=0, presence_penalty=2)
    assert draw([params], steps=4, logits=-np.arange(SIZE) / 100)[0].tolist() == [0, 1, 2, 3]


def test_a_seed_gives_the_same_tokens_in_any_batch():
    own, other = SamplingParams(top_p=0.95), SamplingParams(temperature=0, top_k=3)
    alone = draw([own], steps=20, seeds=[7])[0]
    together = draw([other, own, own, own], steps=20, seeds=[7, 7, 7 + 2**32, -7])
    assert (together[1] == alone).all()
    assert (together[2] != alone).any()
    assert (together[3] != alone).any()


@pytest.mark.parametrize("temperature", [0, 1e-42, 1e-30, 1e-6])
def test_a_vanishing_temperature_is_greedy(temperature):
    assert (draw([SamplingParams(temperature=temperature)] * 4) == LOGITS.argmax()).all()


@pytest.mark.parametrize("temperature", [0, 100])
def test_no_bias_overcomes_the_mask(temperature):
    params = SamplingParams(temperature=temperature, logit_bias={69: 100})
    assert draw([params] * 4, steps=50, allowed=np.arange(SIZE) < 5).max() < 5


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([Span([9, 8], AtStart(), times=5)], [9, 8, 0, END, 2, 3]),
        ([Span([9, 8], AtBudget(2))], [0, END, 9, 8, 2, 3]),
        ([Span([9], AtBudget(2), times=2)], [0, END, 9, 9, 2]),
        ([Span([9, 8], AfterToken(2))], [0, END, 2, 9, 8, 3]),
        ([Span([9, 8], AtStart()), Span([7], AfterToken(9))], [9, 8, 7, 0, END, 2]),
        ([Span([9, 8], InsteadOfToken(2), times=2)], [0, END, 9, 8, 9, 8, 2]),
        ([Span([9], InsteadOfEnd(), times=99, before=3)], [0, 9, 9, END, 2]),
        ([Span([9], InsteadOfToken(0)), Span([8], AtBudget(0))], [9, 8, 0, END, 2]),
    ],
)
def test_a_span_fires_on_its_trigger_and_only_in_its_row(spans, expected):
    counting = {"temperature": 0, "presence_penalty": 2}
    params = [SamplingParams(**counting, spans=spans), SamplingParams(**counting)]
    logits = -np.arange(SIZE, dtype=np.float32) / 100
    assert outputs(params, 5, logits=logits) == [expected, [0, 1, 2, 3, 4]]
    assert outputs(params, 5, logits=logits, spans=False)[0] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_no_processor_overcomes_the_mask(value):
    def spoil(logits, state, settings):
        return jnp.where(jnp.arange(SIZE) >= settings["from"], value, logits), state

    spoiler = Processor(name="spoil", settings={"from": 0}, apply=spoil)
    params = [
        SamplingParams(temperature=temperature, processors={"spoil": {"from": start}})
        for temperature in (0, 1e-3, 1)
        for start in (0, 12, 20)
    ]
    allowed = np.isin(np.arange(SIZE), range(10, 15))
    assert allowed[draw(params, 10, allowed=allowed, processors=(spoiler,))].all()


def test_the_entropy_example_is_cold_when_sure_and_hot_when_not():
    params = [SamplingParams(processors={"entropy": {"coldest": 0.1, "hottest": 2.0}})] * 100
    for width in (2, SIZE):
        allowed = np.arange(SIZE) < width
        logits = torch.tensor(np.where(allowed, LOGITS / 2, -np.inf))
        doubt = min(torch.distributions.Categorical(logits=logits).entropy() / 3, 1)
        expected = (logits / (0.1 + 1.9 * doubt)).softmax(-1).numpy() * 5000
        drawn = draw(params, 50, allowed=allowed, logits=LOGITS / 2, processors=(ENTROPY,))
        counts = np.bincount(drawn.ravel(), minlength=SIZE)
        assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


def test_the_watermark_example_shows_only_with_its_key_and_in_its_rows():
    marked = SamplingParams(processors={"watermark": {"key": 5}})
    flat = np.zeros(SIZE, np.float32)
    tokens = draw([marked, SamplingParams()], 300, logits=flat, processors=(WATERMARK,))

    def z_score(tokens, key):
        lists = jax.vmap(lambda previous: green_list(previous, SIZE, key, 0.25))(tokens[:-1])
        green = lists[np.arange(299), tokens[1:]].sum()
        return (green - 299 * 0.25) / np.sqrt(299 * 0.25 * 0.75)

    assert z_score(tokens[0], 5) > 10
    assert max(z_score(tokens[0], 6), z_score(tokens[1], 5)) < 3
    assert (tokens[1] == draw([SamplingParams()], 300, logits=flat, seeds=[1])).all()


@pytest.mark.parametrize(
    "given",
    [
        {"other": 1},
        {"key": 0.5},
        {"key": "1"},
        {"key": 2**40},
        {"key": [1]},
        {"bias": 1e300},
        {"bias": None},
    ],
)
def test_a_processors_setting_that_does_not_fit_is_named(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        WATERMARK.resolve(given)


def test_logprobs_cover_every_logit():
    scores = logprobs_of(jnp.asarray(LOGITS)[None], jnp.array([3]), True)
    expected = torch.tensor(LOGITS).log_softmax(-1)
    np.testing.assert_allclose(scores.chosen[0], expected[3], atol=1e-5)
    assert scores.top_tokens[0].tolist() == expected.topk(20).indices.tolist()


def test_masks_pack_lowest_bit_first():
    allowed = np.isin(np.arange(SIZE), [0, 31, 33, 69])[None]
    assert pack_mask(allowed).tolist() == [[1 + 2**31, 2, 32]]
    assert (unpack_mask(jnp.asarray(pack_mask(allowed)), SIZE) == allowed).all()


@pytest.mark.parametrize(
    "field",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 1.1}, {"repetition_penalty": 0}],
)
def test_values_out_of_range_are_named(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        SamplingParams(**field)
