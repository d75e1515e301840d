"""Seconds from starting `callwright serve` on the default model to its first answered token."""

import time

from callwright.serve.bench.client import Client
from callwright.serve.bench.local import served
from callwright.serve.bench.measures import prompt_of
from callwright.serve.cli.serve import DEFAULT_MODEL
from callwright.serve.options import EngineOptions

WARM_ROUNDS = 3


def main() -> None:
    for name in ["first"] + ["warm"] * WARM_ROUNDS:
        start = time.perf_counter()
        with served(DEFAULT_MODEL, EngineOptions()) as url:
            ready = time.perf_counter() - start
            Client(url, None, None).chat(prompt_of(1), 1)
            print(
                f"{name}: healthy at {ready:.1f} s, answered at {time.perf_counter() - start:.1f}"
            )


if __name__ == "__main__":
    main()
