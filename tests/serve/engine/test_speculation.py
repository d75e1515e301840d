import pytest

from callwright.serve.engine.scheduler.scheduler import Chunk
from callwright.serve.engine.speculative.ngram_proposer import NgramProposer
from callwright.serve.engine.speculative.policy import SpeculationPolicy

PLAIN, SPECULATING = ([Chunk(None, 0, 1, drafts=drafts)] for drafts in ([], [1, 2, 3]))


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 4, 2, 3], []),
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 1, 2, 3, 5, 6, 7, 1, 2, 3], [5, 6, 7]),
        ([*range(20), 3, 4, 5, 99, *range(6)], [*range(6, 13)]),
        ([1, 2, 1, 2, 1], [2, 1, 2]),
        ([248319, 0xD800, 0xDC00, 0, 7, 8, 248319, 0xD800, 0xDC00], [0, 7, 8]),
    ],
)
def test_the_longest_and_then_the_latest_match_is_followed(tokens, expected):
    assert NgramProposer().propose(tokens) == expected
    growing = NgramProposer()
    assert [growing.propose(tokens[: end + 1]) for end in range(len(tokens))][-1] == expected


@pytest.mark.parametrize(
    ("in_flight", "expected"),
    [([], [5, 6, 7]), ([4, 5, 6], [8, 9, 1]), ([4, 0, 6], [6, 7, 8])],
    ids=["none in flight", "in flight and matching", "in flight and not"],
)
def test_drafts_for_the_step_after_one_that_is_running(in_flight, expected):
    assert NgramProposer().propose([*range(1, 10), 1, 2, 3], in_flight) == expected


def simulated_seconds(policy, steps, cost, accepted):
    """Plain steps take a second. Returns the time for each token."""
    seconds = tokens = 0
    for _ in range(steps):
        chunks, taken, gained = (SPECULATING, cost, accepted) if policy.allows(1) else (PLAIN, 1, 0)
        policy.record(chunks, gained, taken)
        seconds, tokens = seconds + taken, tokens + 1 + gained
    return seconds / tokens


@pytest.mark.parametrize(("cost", "accepted"), [(3, 0), (1.1, 0), (5, 3)])
def test_speculation_that_does_not_pay_costs_little_even_after_it_once_did(cost, accepted):
    policy = SpeculationPolicy()
    assert simulated_seconds(policy, 1000, 2, 3) < 0.51
    assert simulated_seconds(policy, 2000, cost, accepted) < 1.04
    assert simulated_seconds(policy, 2000, 2, 3) < 0.53
