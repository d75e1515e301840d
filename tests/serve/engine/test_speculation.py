import pytest

from callwright.serve.engine.scheduler.scheduler import Chunk, Job
from callwright.serve.engine.speculative.ngram_proposer import NgramProposer
from callwright.serve.engine.speculative.policy import SpeculationPolicy

PLAIN, GUESSING = ([Chunk(Job(0, [0]), 0, 1, guess=guess)] for guess in ([], [1, 2, 3]))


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
    assert NgramProposer().guess(tokens) == expected
    growing = NgramProposer()
    assert [growing.guess(tokens[: end + 1]) for end in range(len(tokens))][-1] == expected


@pytest.mark.parametrize(
    ("unverified", "expected"),
    [([], [5, 6, 7]), ([4, 5, 6], [8, 9, 1]), ([4, 0, 6], [6, 7, 8])],
    ids=["no guess", "a guess that it agrees with", "one that it does not"],
)
def test_a_guess_for_the_step_after_one_that_is_running(unverified, expected):
    assert NgramProposer().guess([*range(1, 10), 1, 2, 3], unverified) == expected


def simulated_seconds(ledger, steps, cost, accepted):
    """Plain steps take a second. Returns the time for each token."""
    seconds = tokens = 0
    for _ in range(steps):
        chunks, taken, right = (GUESSING, cost, accepted) if ledger.allows(1) else (PLAIN, 1, 0)
        ledger.record(chunks, right, taken)
        seconds, tokens = seconds + taken, tokens + 1 + right
    return seconds / tokens


@pytest.mark.parametrize(("cost", "accepted"), [(3, 0), (1.1, 0), (5, 3)])
def test_guessing_that_does_not_pay_costs_little_even_after_it_once_did(cost, accepted):
    ledger = SpeculationPolicy()
    assert simulated_seconds(ledger, 1000, 2, 3) < 0.51
    assert simulated_seconds(ledger, 2000, cost, accepted) < 1.04
    assert simulated_seconds(ledger, 2000, 2, 3) < 0.53
