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
        self._hidden_layer = request.hidden_layer

    def first_missing(self, parent: "Trace | None") -> list[int]:
        """Where tokens must start to run, cached or not, for each array that a parent lacks."""
        shared = self._shared_with(parent)
        return [first for name, first in self._next.items() if name not in shared]

    def copy_start(self, parent: "Trace | None", length: int) -> None:
        for name, rows in self._shared_with(parent).items():
            self.add(name, np.concatenate(rows)[:length])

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

    def _shared_with(self, parent: "Trace | None") -> dict[str, list[np.ndarray]]:
        """Logits are left out, since they do not start at the first token."""
        if parent is None or parent._hidden_layer != self._hidden_layer:
            return {}
        names = (self._rows.keys() & parent._rows) - {"logits"}
        return {name: parent._rows[name] for name in names}
