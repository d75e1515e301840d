"""Granite's speed, as ratios to a peer that does the same work in the same run.

Both get the same token ids and decode greedily. They take turns, since a machine's speed drifts.
"""

import argparse
import json
import random
import secrets
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from callwright.sampling import SamplingParams
from callwright.serve.api.chat.reader import ChatReader
from callwright.serve.api.chat.request import ChatBody
from callwright.serve.bench import agent
from callwright.serve.cli.serve import DEFAULT_MODEL
from callwright.serve.engine import Engine, EngineOptions, Request
from callwright.serve.prompts import PromptBuilder
from tests.checkpoints import TEXT

Workload = list[tuple[list[list[int]], int]]
"""Batches in turn: the prompts that run together, and how many tokens each gets."""


def workloads(engine: Engine) -> dict[str, Callable[[], Workload]]:
    """Each call gives new prompts, so that only the agent's later turns hit a cache."""
    text, prompts = engine.tokenizer.encode(TEXT), PromptBuilder(engine.checkpoint)

    def passage(length: int) -> list[int]:
        start = random.randrange(len(text) - length)
        return [random.randrange(100, 49000), *text[start : start + length - 1]]

    def turns() -> Workload:
        tools, salt = agent.tools(), secrets.token_hex(4)
        tools[0]["function"]["description"] += f" ({salt})"
        workload: Workload = []
        for messages, length in agent.turns(salt):
            conversation = ChatReader(ChatBody(messages=messages, tools=tools)).read()
            workload.append(([prompts.tokens(conversation)], length))
        return workload

    return {
        "prefill": lambda: [([passage(512)], 1)],
        "decode": lambda: [([passage(1)], 64)],
        "8-streams": lambda: [([passage(1) for _ in range(8)], 32)],
        "agent": turns,
    }


def our_seconds(engine: Engine, workload: Workload) -> float:
    """The whole engine is timed, with its sampler and detokenizer."""
    greedy, start = SamplingParams(temperature=0), time.perf_counter()
    for prompts, length in workload:
        engine.generate(
            [Request(one, sampling=greedy, max_tokens=length, ignore_eos=True) for one in prompts]
        )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", nargs="+", help="a command, such as one that runs llama_cpp_peer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--agent-rounds", type=int, default=1)
    parser.add_argument("--save", type=Path, help="write every timing here, for benchmarks.plot")
    parser.add_argument("--gguf", help="serve this file, in place of the hub's weights at int8")
    arguments = parser.parse_args()

    options = EngineOptions(quantize="none" if arguments.gguf else "int8", speculate="off")
    engine = Engine(arguments.gguf or DEFAULT_MODEL, options)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    timings: dict[str, list[tuple[float, float]]] = {}
    with subprocess.Popen(arguments.peer, text=True, **pipes) as peer:

        def both(workload: Workload) -> tuple[float, float]:
            print(json.dumps(workload), file=peer.stdin, flush=True)
            theirs = float(peer.stdout.readline())
            return our_seconds(engine, workload), theirs

        both([([list(range(100, 228))], 4)])  # the first touch of the weights
        for name, make in workloads(engine).items():
            if rounds := arguments.agent_rounds if name == "agent" else arguments.rounds:
                timings[name] = pairs = [both(make()) for _ in range(rounds)]
                ours, theirs = map(statistics.median, zip(*pairs, strict=True))
                ratios = [theirs / ours for ours, theirs in pairs]
                spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"{name}: {ours:.2f} s against {theirs:.2f} s, speed {spread}", flush=True)
    if arguments.save:
        arguments.save.write_text(json.dumps(timings))


if __name__ == "__main__":
    main()
