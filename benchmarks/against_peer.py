"""Granite's prefill and decode speed at int8, as ratios to a peer that is timed in the same run.

Usage: python -m benchmarks.against_peer PEER_COMMAND...
The command must print {"prefill": ..., "decode": ...} in tokens a second, for a prompt of 512
tokens and for 64 steps of one token. The two take turns, since a machine's speed drifts.
"""

import json
import random
import statistics
import subprocess
import sys
import time

from callwright.serve.cli import DEFAULT_MODEL
from callwright.serve.engine.engine import Engine
from callwright.serve.engine.request import Request
from callwright.serve.options import EngineOptions

ROUNDS = 3


def tokens_per_second(engine: Engine, prompt_length: int, steps: int) -> float:
    """The whole engine is timed, with its sampler and detokenizer."""
    prompt = [random.randrange(100, 49000) for _ in range(prompt_length)]
    start = time.perf_counter()
    engine.generate([Request(prompt, max_tokens=steps, ignore_eos=True)])
    return (prompt_length + steps - 1) / (time.perf_counter() - start)


def main(peer_command: list[str]) -> None:
    engine = Engine(DEFAULT_MODEL, EngineOptions(quantize="int8"))
    shapes = {"prefill": (512, 1), "decode": (1, 64)}
    ratios: dict[str, list[float]] = {name: [] for name in shapes}
    for _ in range(ROUNDS):
        peer = json.loads(subprocess.run(peer_command, check=True, capture_output=True).stdout)
        for name, shape in shapes.items():
            ours = statistics.median(tokens_per_second(engine, *shape) for _ in range(3))
            ratios[name].append(ours / peer[name])
            print(f"{name}: {ours:.1f} tokens/s against {peer[name]:.1f}", flush=True)
    for name, values in ratios.items():
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1:])
