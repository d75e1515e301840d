"""Whose turn it is. Clients get equal shares of the batch, and each orders its own by priority.

A priority never counts against another client, who could otherwise be starved by it.
"""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from callwright.serve.engine.sequence import SequenceState


class WaitingLine:
    def __init__(self) -> None:
        self._queues: dict[str, list[SequenceState]] = {}  # the client served longest ago first

    def __len__(self) -> int:
        return sum(map(len, self._queues.copy().values()))

    def __iter__(self) -> Iterator[SequenceState]:
        """This and `len` are safe from other threads."""
        return itertools.chain(*self._queues.copy().values())

    def add(self, seq: SequenceState) -> None:
        bisect.insort(self._queues.setdefault(seq.request.client, []), seq, key=_place)

    def remove(self, seq: SequenceState) -> None:
        queue = self._queues.pop(seq.request.client)
        queue.remove(seq)
        if queue:
            self._queues[seq.request.client] = queue

    def by_client(self) -> Iterable[Sequence[SequenceState]]:
        return self._queues.values()

    def in_turn(self, running: Iterable[SequenceState]) -> Iterator[SequenceState]:
        """The next is always of the client that would have the fewest running."""
        if len(self._queues) < 2:
            return itertools.chain(*self._queues.values())
        shares = _shares(running)
        turns = (enumerate(queue, shares[client]) for client, queue in self._queues.items())
        return (seq for _, seq in heapq.merge(*turns, key=lambda turn: turn[0]))


class PrefillTurns:
    """Clients take the reserved half of a step in rotation, however fast their requests end."""

    def __init__(self) -> None:
        self._clients: list[str] = []

    def next_of(self, prompts: Collection[SequenceState]) -> SequenceState:
        present = dict.fromkeys(seq.request.client for seq in prompts)
        client, *others = dict.fromkeys([*filter(present.__contains__, self._clients), *present])
        self._clients = [*others, client]
        return min((seq for seq in prompts if seq.request.client == client), key=_place)


def has_overtaken(running: SequenceState, waiting: SequenceState) -> bool:
    is_same_client = running.request.client == waiting.request.client
    is_ahead = is_same_client and _place(running) < _place(waiting)
    return running.ticket > waiting.ticket and not is_ahead


def least_deserving(running: Sequence[SequenceState]) -> SequenceState:
    """Of the client with the most running, the least urgent that was admitted last."""
    shares, newest_first = _shares(running), running[::-1]
    client = max((seq.request.client for seq in newest_first), key=shares.__getitem__)
    own = (seq for seq in newest_first if seq.request.client == client)
    return max(own, key=lambda seq: seq.request.priority)


def outranked_by(first: SequenceState, running: Iterable[SequenceState]) -> Iterator[SequenceState]:
    """The running requests that should give way to a waiting one, in the order that they should."""
    rest, asked = [seq for seq in running if not seq.leader], first.request
    while True:
        shares = _shares(rest)
        others = [seq for seq in rest if shares[seq.request.client] > shares[asked.client] + 1]
        own = (seq for seq in rest if seq.request.client == asked.client)
        if not (able := others or [seq for seq in own if seq.request.priority > asked.priority]):
            return
        rest.remove(seq := least_deserving(able))
        yield seq


def _shares(running: Iterable[SequenceState]) -> Counter[str]:
    return Counter(seq.request.client for seq in running if not seq.leader)


def _place(seq: SequenceState) -> tuple[int, int]:
    return seq.request.priority, seq.id
