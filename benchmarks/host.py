"""The host's work for a decoding step, and how it grows with the context and the queue.

It is the stepping thread's own CPU time, so waiting for the device is left out. The model is a
narrow hybrid with as many arguments to dispatch as a real one.
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

from callwright.sampling import SamplingParams
from callwright.serve.engine import Engine, EngineOptions, Request
from tests.checkpoints import random_tokens, write_checkpoint

STEPS, ROUNDS, BATCH = 64, 5, 32
CASES = [  # streams, context, queued
    (1, 1000, 0),
    (1, 10_000, 0),
    (32, 1000, 0),
    (32, 10_000, 0),
    (32, 1000, 100),
    (32, 1000, 1000),
]


def step_milliseconds(engine: Engine, streams: int, context: int, queued: int) -> float:
    prompt, sampling = random_tokens(context, context), SamplingParams(top_k=20, top_p=0.95)
    asked = Request(prompt, sampling=sampling, max_tokens=4 * STEPS, ignore_eos=True)
    ids = [engine.submit(asked) for _ in range(streams + queued)]
    while len(engine.step()) < streams:
        pass
    start = time.thread_time()
    for _ in range(STEPS):
        engine.step()
    seconds = time.thread_time() - start
    for one in ids:
        engine.cancel(one)
    return 1000 * seconds / STEPS


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), "qwen3_5_moe_text", max_position_embeddings=16384)
        engine = Engine(folder, EngineOptions(max_batch=BATCH, speculate="off"))
    times: dict[tuple[int, int, int], list[float]] = {case: [] for case in CASES}
    for _, case in itertools.product(range(ROUNDS), CASES):
        times[case].append(step_milliseconds(engine, *case))
    print("| Streams | Context | Queued | Host ms a step |\n|---|---|---|---|")
    for case, own in times.items():
        print("", *(f" {one:,} " for one in case), f" {statistics.median(own):.2f} ", "", sep="|")


if __name__ == "__main__":
    main()
