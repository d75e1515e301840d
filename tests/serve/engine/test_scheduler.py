import random

import pytest

from callwright.serve.engine import Request
from callwright.serve.engine.scheduler.pool import CachePool
from callwright.serve.engine.scheduler.scheduler import Scheduler
from callwright.serve.engine.sequence import SequenceState

PAGE = 4


def make(page_count=16, max_batch=4, step_tokens=8, snapshot_count=None, ranks=1, **hooks):
    sizes = {"page_count": page_count, "page_size": PAGE, "snapshot_count": snapshot_count}
    pools = [CachePool(**sizes, slot_count=max_batch // ranks, rank=one) for one in range(ranks)]
    return Scheduler(pools, step_tokens, **hooks)


def sequence(number, tokens, **fields):
    seq = SequenceState(number, Request(tokens, **fields), 10**6, None, ())
    seq.boundaries = set(fields.get("boundaries", ()))
    return seq


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        scheduler.commit(chunk)
        if chunk.is_last:
            chunk.seq.tokens.append(0)
    return [(chunk.seq.id, chunk.start, chunk.end) for chunk in chunks]


def first_computed(scheduler, tokens, **fields):
    seq = sequence(0, list(tokens), **fields)
    scheduler.add(seq)
    ((_, start, _),) = step(scheduler)
    scheduler.remove(seq)
    return start


def test_a_long_prompt_goes_in_chunks_and_never_stalls_decoding():
    scheduler = make()
    scheduler.add(sequence(0, [1, 2]))
    scheduler.add(sequence(1, list(range(10, 25))))
    assert [step(scheduler) for _ in range(3)] == [
        [(0, 0, 2), (1, 0, 6)],
        [(0, 2, 3), (1, 6, 13)],
        [(0, 3, 4), (1, 13, 15)],
    ]


def test_a_sequence_that_is_not_ready_is_overtaken():
    first, second, ready = sequence(0, [1]), sequence(1, [2]), {1}
    scheduler = make(page_count=4, max_batch=2, is_ready=lambda seq, start: seq.id in ready)
    scheduler.add(first)
    scheduler.add(second)
    assert [chunk.seq for chunk in scheduler.schedule()] == [second]
    ready.add(0)
    assert [chunk.seq for chunk in scheduler.schedule()] == [second, first]


def test_only_whole_pages_with_the_same_past_are_reused():
    scheduler, prompt = make(step_tokens=64), list(range(12))
    assert first_computed(scheduler, prompt) == 0
    assert first_computed(scheduler, [*prompt, 1]) == 12
    assert first_computed(scheduler, prompt) == 8
    assert first_computed(scheduler, [*prompt[:7], 99, *prompt[8:]]) == 4
    assert first_computed(scheduler, prompt[4:]) == 0
    assert first_computed(scheduler, prompt, prompt_logprobs=True) == 0


def test_the_tail_of_a_cached_prompt_is_overwritten_first():
    scheduler, prompt = make(page_count=4, step_tokens=64), list(range(13))
    first_computed(scheduler, prompt)
    first_computed(scheduler, range(100, 108))
    assert first_computed(scheduler, prompt) == 8


def test_the_youngest_is_preempted_and_keeps_its_place_in_line():
    scheduler = make(page_count=2)
    for index in range(3):
        scheduler.add(sequence(index, [index + 1] * 4))
    assert step(scheduler) == [(0, 0, 4), (1, 0, 4)]
    assert step(scheduler) == [(0, 4, 5)]
    assert [seq.id for seq in scheduler.waiting] == [1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_under_pressure_each_sequence_reads_only_its_own_past_and_every_page_returns(seed):
    generator, scheduler = random.Random(seed), make(page_count=8)
    cache, lengths = {}, {}
    for index in range(40):
        seq = sequence(index, generator.choices([0, 1], [9, 1], k=generator.randint(1, 20)))
        lengths[seq] = generator.randint(len(seq.tokens) + 1, 8 * PAGE)
        scheduler.add(seq)

    while lengths:
        chunks = scheduler.schedule()
        assert 0 < sum(chunk.end - chunk.start for chunk in chunks) <= 8
        assert len({chunk.seq.slot for chunk in chunks}) == len(chunks)
        for chunk in chunks:
            seq = chunk.seq
            for position in range(chunk.end):
                place, past = (
                    (seq.pages[position // PAGE], position % PAGE),
                    seq.tokens[: position + 1],
                )
                if position >= chunk.start:
                    cache[place] = past
                assert cache[place] == past
        for chunk in chunks:
            scheduler.commit(chunk)
            chunk.seq.tokens += [generator.randint(0, 1)] * chunk.is_last
        for seq in [
            j for j, n in lengths.items() if len(j.tokens) == n or generator.random() < 0.002
        ]:
            scheduler.remove(seq)
            del lengths[seq]
    assert scheduler.used_pages == 0
    assert scheduler.preemptions > 0


def hybrid(snapshot_count, **options):
    options = {"page_count": 32, "max_batch": 2, "step_tokens": 64} | options
    return make(**options, snapshot_count=snapshot_count)


def reused(scheduler, tokens, boundaries=()):
    seq = sequence(0, list(tokens), boundaries=set(boundaries))
    scheduler.add(seq)
    starts = []
    while seq.computed < len(tokens):
        starts += [start for _, start, _ in step(scheduler)]
    scheduler.remove(seq)
    return starts[0]


def test_recurrent_state_is_reused_only_from_where_it_was_kept():
    scheduler, prompt = hybrid(4), list(range(30))
    assert reused(scheduler, prompt, [9, 22]) == 0
    assert reused(scheduler, prompt) == 20
    assert reused(scheduler, [*prompt[:18], 99]) == 8
    assert reused(scheduler, [*prompt[:18], 98]) == 16, "the fork was not noticed"


def test_the_snapshot_that_was_used_longest_ago_goes_first():
    scheduler, prompts = hybrid(2), [[n] * 6 for n in range(1, 4)]
    assert [reused(scheduler, prompts[n], [4]) for n in (0, 1, 0, 2, 0, 1)] == [0, 0, 4, 0, 4, 0]


@pytest.mark.parametrize("seed", range(20))
def test_under_pressure_each_sequence_starts_from_the_state_of_its_own_past(seed):
    generator = random.Random(seed)
    scheduler = hybrid(seed % 4, page_count=10, step_tokens=8)
    states, lengths = {2: []}, {}
    for index in range(40):
        tokens = generator.choices([0, 1], [15, 1], k=generator.randint(1, 20))
        seq = sequence(
            index, tokens, boundaries={generator.randint(0, len(tokens)) for _ in range(2)}
        )
        lengths[seq] = generator.randint(len(tokens) + 1, 8 * PAGE)
        scheduler.add(seq)

    while lengths:
        chunks = scheduler.schedule()
        for chunk in chunks:
            slot = chunk.seq.slot
            state = states[slot if chunk.restore_from is None else chunk.restore_from]
            assert state == chunk.seq.tokens[: chunk.start]
            states[slot] = chunk.seq.tokens[: chunk.end]
        for chunk in chunks:
            if (snapshot := scheduler.commit(chunk)) is not None:
                states[snapshot] = states[chunk.seq.slot]
            chunk.seq.tokens += [0] * chunk.is_last
        for seq in [seq for seq, length in lengths.items() if len(seq.tokens) == length]:
            scheduler.remove(seq)
            del lengths[seq]
    assert scheduler.preemptions > 0


def test_agents_that_take_turns_keep_a_snapshot_each():
    scheduler = hybrid(25, page_count=4000, step_tokens=512)
    histories = [[0] * 40 + [agent] * 20 for agent in range(1, 13)]
    for turn in range(12):
        for history in histories:
            before = len(history)
            history += [99] * 30
            recomputed = before - reused(scheduler, history + [0] * 10, [40, 60, len(history)])
            assert turn < 2 or recomputed < PAGE


def test_pages_that_were_computed_again_leave_no_hole_in_the_prefix():
    scheduler, prompt = hybrid(4, page_count=16), list(range(29))
    reused(scheduler, prompt[:18], [8])
    assert reused(scheduler, prompt, [28]) == 8
    reused(scheduler, range(100, 132))
    assert reused(scheduler, prompt) == 28


def test_requests_that_arrive_together_share_their_first_message():
    scheduler = hybrid(4)
    for agent in (1, 2):
        scheduler.add(sequence(agent, [0] * 20 + [agent] * 5, boundaries={20}))
    assert step(scheduler) + step(scheduler) == [(1, 0, 20), (1, 20, 25), (2, 20, 25)]


def steps_until_first_token(scheduler, seq):
    scheduler.add(seq)
    prompt = len(seq.tokens)
    for count in range(1, 1000):
        step(scheduler)
        if len(seq.tokens) > prompt:
            return count
    return None


@pytest.mark.parametrize("is_hybrid", [False, True])
@pytest.mark.parametrize("long_prompts", [1, 3])
@pytest.mark.parametrize("shared", [0, 40])
def test_a_short_request_does_not_wait_for_long_prompts(is_hybrid, long_prompts, shared):
    limits = {"page_count": 7000, "max_batch": 8, "step_tokens": 256}
    scheduler = hybrid(4, **limits) if is_hybrid else make(**limits)
    for index in range(long_prompts):  # the third has no room, and waits
        scheduler.add(sequence(index, [0] * shared + [index + 1] * 12_000))
    step(scheduler)
    assert steps_until_first_token(scheduler, sequence(9, [0] * shared + [9] * 50)) <= 1 + is_hybrid


def test_a_long_prompt_keeps_half_of_each_step_however_many_short_ones_come():
    scheduler, long = make(page_count=200, max_batch=8, step_tokens=16), sequence(0, [0] * 400)
    scheduler.add(long)
    for index in range(1, 51):
        scheduler.add(sequence(index, [index] * 12))
        step(scheduler)
        for seq in [one for one in scheduler.running if one.id and len(one.tokens) > 12]:
            scheduler.remove(seq)
    assert long.computed == 400


def test_prompts_of_one_length_run_in_the_order_that_they_came():
    scheduler = make(page_count=32)
    for index in range(3):
        scheduler.add(sequence(index, [index] * 16))
    assert step(scheduler) + step(scheduler) == [(0, 0, 8), (0, 8, 16)]


def test_short_requests_that_overtake_a_long_one_leave_room_for_it():
    scheduler = make(page_count=10, max_batch=8, step_tokens=64)
    blocker, long = sequence(0, [0] * 17), sequence(1, [1] * 28)
    scheduler.add(blocker)
    step(scheduler)
    for seq in [long, *(sequence(index, [index]) for index in range(2, 8))]:
        scheduler.add(seq)
    step(scheduler)
    assert [seq.id for seq in scheduler.running] == [0, 2, 3, 4]
    scheduler.remove(blocker)
    assert (1, 0, 28) in step(scheduler)


def test_a_request_waits_for_a_prefix_that_another_is_computing():
    scheduler, second = make(page_count=32), sequence(1, [0] * 24 + [1])
    scheduler.add(sequence(0, [0] * 40))
    step(scheduler)
    assert steps_until_first_token(scheduler, second) == 3
    assert second.cached_tokens == 24


def running(scheduler):
    return sorted(seq.id for seq in scheduler.running)


def test_a_second_client_gets_half_of_a_full_batch_whatever_the_first_ones_priority():
    scheduler = make(step_tokens=64)
    for index in range(50):
        scheduler.add(sequence(index, [index], client="batch", priority=-9))
    step(scheduler)
    for index in range(50, 54):
        scheduler.add(sequence(index, [index], client="chat"))
    for _ in range(5):
        step(scheduler)
    assert (running(scheduler), scheduler.preemptions) == ([0, 1, 50, 51], 2)


def test_clients_take_turns_at_a_single_slot():
    scheduler, order = make(max_batch=1), []
    for index, client in enumerate("aaaabbc"):
        scheduler.add(sequence(index, [index], client=client))
    while step(scheduler):
        order.append((seq := scheduler.running[0]).request.client)
        scheduler.remove(seq)
    assert "".join(order) == "abcabaa"


def test_a_long_prompt_is_not_starved_by_another_clients_older_short_ones():
    scheduler = make(page_count=200, max_batch=4, step_tokens=16)
    for index in range(100):
        scheduler.add(sequence(index, [index] * 40, client="batch"))
    step(scheduler)
    # It gets 6 to 8 tokens of every second step. At the back of one line it would wait 250 steps.
    assert (
        steps_until_first_token(scheduler, sequence(100, [100] * 80, client="chat")) <= 2 * 80 / 6
    )


@pytest.mark.parametrize("priority", [0, -1])
def test_a_stream_of_requests_that_end_at_once_does_not_starve_another_client(priority):
    scheduler, long = make(page_count=200, max_batch=16, step_tokens=16), sequence(0, [0] * 160)
    scheduler.add(long)
    for index in range(1, 500):
        scheduler.add(sequence(index, [index] * 4, client="batch", priority=priority))
    for _ in range(2 * 160 // 8):
        step(scheduler)
        for seq in [one for one in scheduler.running if one.id and len(one.tokens) > 4]:
            scheduler.remove(seq)
    assert long.computed >= 160


def test_a_priority_counts_while_another_client_waits_too():
    scheduler = make(step_tokens=64)
    for index, client in enumerate("aabb"):
        scheduler.add(sequence(index, [index], client=client, priority=5))
    step(scheduler)
    scheduler.add(sequence(4, [4], client="b", priority=5))
    assert steps_until_first_token(scheduler, sequence(5, [5], client="a")) == 1
    assert running(scheduler) == [0, 2, 3, 5]


def test_a_prompt_that_waits_for_room_keeps_no_small_request_of_another_client_out():
    scheduler = make(page_count=100, step_tokens=512)
    steps_until_first_token(scheduler, sequence(0, [0] * 210, client="a"))
    scheduler.add(sequence(1, [1] * 200, client="b"))
    assert steps_until_first_token(scheduler, sequence(2, [2] * 3, client="c")) == 1


def test_an_urgent_request_preempts_as_few_as_it_must_and_none_in_vain():
    scheduler = make(page_count=8, step_tokens=64)
    for index, priority in enumerate([0, 2, 1, 1]):
        scheduler.add(sequence(index, [index] * 5, priority=priority))
    step(scheduler)
    scheduler.add(too_long := sequence(4, [4] * 28))
    step(scheduler)
    assert running(scheduler) == [0, 1, 2, 3]
    scheduler.remove(too_long)
    scheduler.add(sequence(5, [5] * 13))
    step(scheduler)
    assert running(scheduler) == [0, 2, 5]


def test_requests_spread_over_the_ranks_and_return_to_their_prefix():
    scheduler = make(page_count=32, max_batch=8, ranks=2)
    first = [sequence(index, [index] * 21) for index in range(4)]
    for seq in first:
        scheduler.add(seq)
    while any(len(seq.tokens) == 21 for seq in first):
        step(scheduler)
    assert sorted(seq.rank for seq in first) == [0, 0, 1, 1]
    for seq in first:
        scheduler.remove(seq)
    again = [sequence(9 - seq.id, seq.tokens[:21]) for seq in first]
    for seq in again:
        scheduler.add(seq)
    step(scheduler)
    assert [(seq.rank, seq.cached_tokens) for seq in again] == [(seq.rank, 20) for seq in first]
