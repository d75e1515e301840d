"""Requests made in Python, with the types that people really pass."""

import jax.numpy as jnp
import numpy as np
import pytest

from callwright.sampling import SamplingParams
from callwright.serve.engine import Request, RequestError


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_arrays_and_their_scalars_become_plain_python(array):
    one, half = array([1])[0], array([0.5])[0]
    sampling = SamplingParams(seed=one, top_k=one, top_p=half, logit_bias={np.int64(3): half})
    request = Request(array([4, 5]), sampling=sampling, max_tokens=one, stop_token_ids=array([6]))
    plain = SamplingParams(seed=1, top_k=1, top_p=0.5, logit_bias={3: 0.5})
    assert repr(request) == repr(Request([4, 5], sampling=plain, max_tokens=1, stop_token_ids=[6]))


def test_none_stands_for_the_default():
    sampling = SamplingParams(top_k=None, temperature=None, logit_bias=None, spans=None)
    unset = dict.fromkeys(("sampling", "stop", "top_logprobs", "cache_salt", "images"))
    assert (sampling, Request([1], **unset)) == (SamplingParams(), Request([1]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("prompt", one) for one in ("Hello", b"Hi", None, 7, [[1]], [1.5], ["1"], [])),
        *(("max_tokens", one) for one in ("1", 1.5, -1)),
        *(("stop", one) for one in ("end", [1], [""])),
        *(("sampling", {}), ("cache_salt", 1), ("images", ["a.png"]), ("constraint", "yes|no")),
        *(("bad_words", ["word"]), ("bad_words", [1]), ("min_tokens", [1])),
    ],
)
def test_a_wrong_type_in_a_request_is_named(name, value):
    with pytest.raises(RequestError) as refusal:
        Request(**{"prompt": [1], name: value})
    assert refusal.value.param == name


@pytest.mark.parametrize("name", ["seed", "top_k", "temperature", "logit_bias", "spans"])
@pytest.mark.parametrize("value", ["1", [1], 1j])
def test_a_wrong_type_in_the_sampling_is_named(name, value):
    with pytest.raises(RequestError, match=name):
        SamplingParams(**{name: value})
