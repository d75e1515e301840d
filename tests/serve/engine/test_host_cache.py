"""Agents take turns on a device cache that holds a quarter of their histories."""

import dataclasses
import threading
from unittest import mock

import pytest

from callwright.serve.engine import EngineOptions, StartupError
from callwright.serve.engine.runner.limits import check_host_cache
from tests.checkpoints import random_tokens, write_checkpoint
from tests.engines import start_engine
from tests.serve.families.checks import request

AGENTS, TURNS, TURN_TOKENS, REPLY_TOKENS = 12, 4, 58, 6
WORKING_SET = AGENTS * TURNS * (TURN_TOKENS + REPLY_TOKENS)
LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen3_5_moe_text"])
def engine(request, tmp_path_factory):
    layers = LAYERS if "3_5" in request.param else {"num_hidden_layers": 1}
    folder = write_checkpoint(tmp_path_factory.mktemp("host"), request.param, **layers)
    sizes = {"max_batch": 2, "step_tokens": 64, "cache_tokens": 2 * WORKING_SET}
    return start_engine(folder, EngineOptions(dtype="float32", host_cache_mib=64, **sizes), [2, 64])


def resize(engine, tokens, snapshots, host_bytes):
    """Use less of the same arrays, which spares compiling an engine for each size."""
    limits = dataclasses.replace(
        engine.limits,
        page_count=tokens // engine.limits.page_size,
        snapshot_count=engine.limits.snapshot_count and snapshots,
        host_cache_bytes=host_bytes,
    )
    scheduler, runner = engine.scheduler, engine._runner
    scheduler.clear()
    with mock.patch.object(
        runner, "_deployment", dataclasses.replace(engine.deployment, limits=limits)
    ):
        scheduler.__init__(runner.cache_pools(), 64, on_preempt=scheduler._on_preempt)


def take_turns(engine):
    histories, replies, cached, total = [[] for _ in range(AGENTS)], [], 0, 0
    for turn in range(TURNS):
        for agent, history in enumerate(histories):
            history += random_tokens(TURN_TOKENS, 100 * agent + turn)
        outputs = engine.generate([request(one, max_tokens=REPLY_TOKENS) for one in histories])
        for history, output in zip(histories, outputs, strict=True):
            cached, total = cached + output.cached_tokens, total + len(history)
            history += output.token_ids
            replies += output.tokens
    assert engine.scheduler.used_pages == 0
    return cached / total, replies


def test_host_memory_brings_the_hit_rate_back_and_changes_no_reply(engine):
    resize(engine, 2 * WORKING_SET, engine.limits.snapshot_count, 0)
    unbounded, expected = take_turns(engine)
    rates = []
    for host_bytes, is_overlapped in (
        (0, False),
        (64 << 20, False),
        (64 << 20, True),
        (1 << 17, True),
    ):
        resize(engine, WORKING_SET // 4, AGENTS // 4, host_bytes)
        engine._loop.async_scheduling = is_overlapped
        rate, replies = take_turns(engine)
        rates.append(rate)
        assert [one.token for one in replies] == [one.token for one in expected]
        assert [one.logprob for one in replies] == pytest.approx(
            [one.logprob for one in expected], abs=1e-4
        )
    print(
        f"hit rates: unbounded {unbounded:.3f}, a quarter {rates[0]:.3f}, with the host {rates[1:]}"
    )
    assert rates[0] < unbounded - 0.3
    assert min(rates[1:3]) > unbounded - 0.05
    assert engine.scheduler.pools[0].host.evictions > 0


def evict(engine, prompt, **fields):
    resize(engine, 256, 2, 64 << 20)
    engine.generate([request(prompt, max_tokens=1, **fields)])
    for seed in range(3):
        engine.generate([request(random_tokens(200, seed), max_tokens=1)])


def test_salts_clients_and_old_weights_stay_apart(engine):
    prompt = random_tokens(100, 9)
    evict(engine, prompt, cache_salt="a")
    others = [{}, {"cache_salt": "b"}, {"cache_salt": "a", "client": "b"}, {"cache_salt": "a"}]
    found = [engine.generate([request(prompt, **one)])[0].cached_tokens for one in others]
    assert found == [0, 0, 0, 96]
    evict(engine, prompt)
    engine.update_weights(engine.checkpoint.folder)
    assert engine.generate([request(prompt)])[0].cached_tokens == 0


def test_others_step_while_a_prefix_is_on_its_way_and_cancelling_frees_it(engine):
    prompt, gate = random_tokens(100, 9), threading.Event()
    evict(engine, prompt)
    engine.deployment.worker._host_store._thread.submit(gate.wait, 60)
    try:
        waiting, other = engine.submit(request(prompt)), engine.submit(request([1], max_tokens=9))
        outputs = [one for _ in range(12) for one in engine.step()]
        assert {one.request_id for one in outputs} == {other}
        assert outputs[-1].finish_reason == "length"
        engine.cancel(waiting)
        assert engine.scheduler.used_pages == 0
    finally:
        gate.set()
    assert engine.generate([request(prompt)])[0].cached_tokens == 96


def test_more_than_the_host_has_is_refused():
    with pytest.raises(StartupError, match="this host has only"):
        check_host_cache(EngineOptions(host_cache_mib=1 << 30))
