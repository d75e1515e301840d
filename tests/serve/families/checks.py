"""What every family must do in the engine, with transformers as the reference."""

import io

import numpy as np
import PIL.Image
import torch
from transformers import Qwen2VLImageProcessorPil

from callwright.sampling import SamplingParams
from callwright.serve.engine import EngineOptions, Request
from callwright.serve.prompts import Conversation, Message, Picture
from tests.checkpoints import IMAGE_TOKEN, random_tokens, reference_model
from tests.engines import start_engine
from tests.scripted import SCRIPT
from tests.serve.speculation import check_async_scheduling, check_speculation

OPTIONS = {"dtype": "float32", "max_batch": 4, "step_tokens": 80, "image_tokens": 80}


def start(folder, **options):
    """With only two sizes of step to compile, one for each form of the delta rule."""
    return start_engine(folder, EngineOptions(**OPTIONS | options), [4, 80], processors=[SCRIPT])


def request(prompt, seed=0, **fields):
    fields = {"max_tokens": 8, "ignore_eos": True, "top_logprobs": 5} | fields
    return Request(prompt, sampling=SamplingParams(seed=seed), **fields)


def reply_to(prompt):
    """A short, repeatable request. transformers would take a drawn placeholder for a picture's."""
    sampling = SamplingParams(seed=0, logit_bias={IMAGE_TOKEN: -100, IMAGE_TOKEN + 2: -100})
    return prompt.request(max_tokens=6, ignore_eos=True, top_logprobs=5, sampling=sampling)


def largest_gap(model, asked, output, **inputs):
    """Over every score that the engine gave: of the chosen tokens and of their alternatives."""
    tokens = [*asked.prompt, *(score.token for score in output.tokens)]
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1).numpy()
    scores = [*output.prompt_scores, *output.tokens]
    assert len(scores) >= asked.max_tokens
    return max(
        abs(logprob - row[token])
        for score, row in zip(scores, expected[-len(scores) - 1 : -1], strict=True)
        for token, logprob in [(score.token, score.logprob), *score.top]
    )


def check_text(engine):
    """Chunked prefill and decoding in one batch, then prefix hits, then preemption."""
    model, long = reference_model(engine.checkpoint.folder), random_tokens(150, 1)
    long[40] = long[90] = long[91] = 2  # the end token, at which n-grams start afresh
    mixed = [
        request(p, prompt_logprobs=True) for p in (random_tokens(1), long, random_tokens(37, 2))
    ]
    hits = [request([*long, 5, 6]), request([*long[:100], 7]), request([*long[:100], 8])]
    crowd = [request(random_tokens(70, n), n, max_tokens=60) for n in range(10, 14)]

    outputs = [*engine.generate(mixed), *(engine.generate([one])[0] for one in hits)]
    assert [one.cached_tokens for one in outputs[3::2]] == [144, 96]
    before = engine.scheduler.preemptions
    spare = engine.scheduler.pools[0].blocks.acquire(
        engine.scheduler.pools[0].blocks.free_count - 25
    )
    outputs += engine.generate(crowd)
    engine.scheduler.pools[0].blocks.release(spare)
    assert engine.scheduler.preemptions > before
    gaps = [largest_gap(model, *pair) for pair in zip(mixed + hits + crowd, outputs, strict=True)]
    print(f"{engine.config.family}: the largest gap is {np.max(gaps):.1e}")
    assert np.max(gaps) < 1e-3, gaps
    pair = [request(random_tokens(9, n), n, max_tokens=30) for n in (40, 41)]
    check_speculation(engine, pair)
    check_async_scheduling(engine, pair)


def noise(height, width, seed=0):
    return PIL.Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def check_images(engine, prompts):
    """Several, scaled up and down, across steps; then the cache, which must look at pixels."""
    model = reference_model(engine.checkpoint.folder)
    limits = {"shortest_edge": 65536, "longest_edge": 80 * 32 * 32}
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = Qwen2VLImageProcessorPil(size=limits, patch_size=16, **halves)

    def ask(*pictures):
        first, *others = (saved(one) for one in pictures)
        user = Message(
            "user",
            "Is this  like this?",
            pictures=[Picture(first, 8), *(Picture(one, 18) for one in others)],
        )
        return reply_to(prompts.build(Conversation([user])))

    def gap(asked, output, pictures):
        tokens = torch.tensor([[*asked.prompt, *(score.token for score in output.tokens)]])
        inputs = processor(images=list(pictures), return_tensors="pt")
        return largest_gap(
            model, asked, output, **inputs, mm_token_type_ids=(tokens == IMAGE_TOKEN).int()
        )

    wide, tall, other = noise(300, 700), noise(200, 130), noise(200, 130, seed=1)
    cases = [(wide, tall), (tall,), (wide, tall), (wide, other)]
    asked = [ask(*pictures) for pictures in cases]
    outputs = [*engine.generate(asked[:2]), *(engine.generate([one])[0] for one in asked[2:])]
    assert asked[2].prompt == asked[3].prompt
    second_image = len(asked[3].prompt) - asked[3].prompt[::-1].index(IMAGE_TOKEN) - 70
    assert outputs[3].cached_tokens <= second_image < outputs[2].cached_tokens
    gaps = [gap(*case) for case in zip(asked, outputs, cases, strict=True)]
    print(f"{engine.config.family} with images: the largest gap is {np.max(gaps):.1e}")
    assert np.max(gaps) < 1e-3, gaps
