"""Requests and references that these tests share."""

import torch

from callwright.sampling import SamplingParams
from callwright.serve.engine import Request


def asking(prompt, count=8, processors=None, temperature=1.0, seed=0, sampling=None, **fields):
    params = SamplingParams(
        temperature=temperature, seed=seed, processors=processors, **sampling or {}
    )
    return Request(prompt, sampling=params, max_tokens=count, ignore_eos=True, **fields)


def forward(model, tokens, **options):
    with torch.no_grad():
        return model(torch.tensor([tokens]), **options)


def generated(model, engine, prompt, count, **options):
    """What transformers draws greedily, from the tokens that the tokenizer has."""
    padding = list(range(engine.tokenizer.size, engine.vocabulary_size))
    fixed = {"do_sample": False, "eos_token_id": None, "suppress_tokens": padding}
    rows = model.generate(torch.tensor([prompt]), max_new_tokens=count, **fixed, **options)
    return rows[:, len(prompt) :].tolist()
