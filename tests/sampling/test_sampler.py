import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from callwright.sampling.filters import penalize, truncate
from callwright.sampling.logprobs import logprobs_of
from callwright.sampling.mask import pack_mask, unpack_mask
from callwright.sampling.params import SamplingParams
from callwright.sampling.sampler import sample
from callwright.sampling.state import make_settings, make_state

SIZE = 70
LOGITS = np.random.default_rng(0).standard_normal(SIZE).astype(np.float32) * 2
jitted_sample = jax.jit(sample)


def rows(params, seeds=None, prompt=(), output=()):
    seeds = seeds or range(len(params))
    pairs = [
        (make_state(prompt, output, SIZE), make_settings(one, seed, SIZE))
        for one, seed in zip(params, seeds, strict=True)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pairs)


def draw(params, steps=1, seeds=None, allowed=True, logits=LOGITS):
    state, settings = rows(params, seeds)
    shape = (len(params), SIZE)
    mask, drawn = pack_mask(np.broadcast_to(allowed, shape)), []
    for _ in range(steps):
        tokens, state = jitted_sample(np.broadcast_to(logits, shape), state, settings, mask)
        drawn.append(tokens)
    return np.array(drawn).T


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
    ours = truncate(logits - logits.max(-1, keepdims=True), rows(params)[1])
    theirs = [transformers_logits(*pair) for pair in zip(params, logits, strict=True)]
    np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(np.stack(theirs)))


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
    result = penalize(logits, *rows([params], prompt=[0, 1], output=[2, 2, 2]))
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


def test_a_forced_prefix_comes_first_and_only_in_its_row():
    forced = SamplingParams(temperature=0, forced_prefix=(9, 8, 7))
    best = LOGITS.argmax()
    tokens = draw([forced, SamplingParams(temperature=0)], steps=4)
    assert tokens.tolist() == [[9, 8, 7, best], [best] * 4]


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
