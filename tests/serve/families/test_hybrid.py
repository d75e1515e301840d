"""Qwen3.5 and 3.6, with the real template."""

import pytest

from callwright.sampling import SamplingParams
from callwright.serve.prompts import Conversation, Message, PastCall, PromptBuilder
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.checkpoints import random_tokens, reference_model, write_checkpoint
from tests.serve.families.checks import (
    check_images,
    check_text,
    largest_gap,
    reply_to,
    request,
    start,
)
from tests.servers import WEATHER

PAGE = 16


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("model"), "qwen3_5_moe", max_position_embeddings=4096
    )
    return start(folder, cache_tokens=4096)


@pytest.fixture(scope="module")
def prompts(engine, templates):
    return PromptBuilder(engine.checkpoint, engine.options, chat_template=templates("Qwen3.6"))


def test_text_matches_transformers(engine):
    check_text(engine)


def test_images_match_transformers(engine, prompts):
    check_images(engine, prompts)


def test_a_cancelled_request_leaves_nothing_in_its_slot(engine):
    for seed in range(4):
        engine.submit(request(random_tokens(15, 20 + seed), max_tokens=100))
    outputs = engine.step() + engine.step()
    for output in outputs:
        engine.cancel(output.request_id)
    asked = request(random_tokens(9, 30))
    assert (
        largest_gap(reference_model(engine.checkpoint.folder), asked, engine.generate([asked])[0])
        < 1e-3
    )


def shared_length(one, other):
    return next(
        (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b),
        min(len(one), len(other)),
    )


def test_each_of_ten_turns_prefills_only_what_the_template_changed_or_added(engine, prompts):
    messages, seen, encode = (
        [Message("system", "You watch the harbour.")],
        [],
        engine.tokenizer.encode,
    )
    for turn in range(10):
        if turn % 3 == 0:
            messages.append(Message("user", f"And how is the weather in port {turn}?"))
        calls = [] if turn % 3 == 2 else [Call("get_weather", {"city": f"Port {turn}"})]
        content, thought = (
            ("" if calls else "It is foggy."),
            f"The tide turns at {turn}, so I should look.",
        )
        reply = encode(f"{thought}\n</think>\n\n{content}{QWEN_XML.write(calls)}<|im_end|>")
        prompt = prompts.build(Conversation(list(messages), tools=[WEATHER], auto_constraint=False))
        script = {"script": {"tokens": reply}}
        (output,) = engine.generate([prompt.request(sampling=SamplingParams(processors=script))])
        assert [score.token for score in output.tokens] == reply

        unchanged = max((shared_length(prompt.tokens, earlier) for earlier in seen), default=0)
        recomputed = unchanged - output.cached_tokens
        print(
            f"turn {turn}: {len(prompt.tokens) - unchanged} tokens are new, {recomputed} recomputed"
        )
        # State is kept at a page's edge, and before the few tokens of the assistant's header.
        assert recomputed < (PAGE + 10 if turn % 3 == 0 else PAGE + 1)
        seen.append(prompt.tokens + reply)
        past = [PastCall(f"call{turn}", call) for call in calls]
        messages.append(Message("assistant", content, reasoning=thought, calls=past))
        messages += [Message("tool", "Fog.", call_id=one.id) for one in past]

    asked = reply_to(prompt)
    (output,) = engine.generate([asked])
    assert output.cached_tokens > len(prompt.tokens) - PAGE - 10
    assert largest_gap(reference_model(engine.checkpoint.folder), asked, output) < 1e-3

    other = Conversation([messages[0], Message("user", "Something else.")], tools=[WEATHER])
    prompt = prompts.build(other)
    (output,) = engine.generate([prompt.request(max_tokens=1)])
    assert output.cached_tokens > prompt.boundaries[0] - PAGE > 100


@pytest.mark.slow
def test_the_dense_family_matches_transformers_with_its_tower_unloaded(tmp_path):
    check_text(start(write_checkpoint(tmp_path, "qwen3_5"), cache_tokens=1024, text_only=True))
