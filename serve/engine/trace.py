"""Collects the arrays that a request asked for in `returns`, a row for each token that is read."""

from collections.abc import Iterator

import numpy as np

from callwright.serve.engine.request import Request


class Trace:
    def __init__(self, request: Request) -> None:
        first_scored = (
            max(request.scored_from, 1) if request.prompt_logprobs else len(request.prompt)
        )
        self._next: dict[str, int] = {
            name: (first_scored - 1) * (name == "logits") for name in request.returns
        }
        self._rows: dict[str, list[np.ndarray]] = {name: [] for name in request.returns}
        self._taken = dict.fromkeys(self._rows, 0)

    @property
    def first_missing(self) -> int:
        """The position from which tokens must run through the model, cached or not."""
        return min(self._next.values())

    def wanted(self, start: int, end: int) -> Iterator[tuple[str, int, int]]:
        """Which positions of a chunk each array lacks. After a preemption, it has some already."""
        return ((name, first, end) for name, first in self._next.items() if start <= first < end)

    def add(self, name: str, rows: np.ndarray) -> None:
        self._rows[name].append(rows)
        self._next[name] += len(rows)

    def take(self) -> dict[str, np.ndarray]:
        """The rows that are new since the last call."""
        new = {name: rows[self._taken[name] :] for name, rows in self._rows.items()}
        self._taken = {name: len(rows) for name, rows in self._rows.items()}
        return {name: np.concatenate(rows) for name, rows in new.items() if rows}

    def continue_from(self, other: "Trace") -> None:
        self._next = dict(other._next)
        self._rows = {name: list(rows) for name, rows in other._rows.items()}
