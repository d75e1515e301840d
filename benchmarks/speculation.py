"""What prompt look-up gains on Granite at int8: for an edit that copies code, and for prose."""

import statistics
import time
from pathlib import Path

from callwright.sampling import SamplingParams
from callwright.serve.cli.serve import DEFAULT_MODEL
from callwright.serve.engine import Engine, EngineOptions, Request
from callwright.serve.prompts import Conversation, Message, PromptBuilder

ROUNDS, TOKENS = 3, 128
_CODE = (Path(__file__).parents[1] / "kernels_pallas" / "common" / "tile_loop.py").read_text()
TASKS = {
    "An edit": f"```python\n{_CODE}```\nRename `at_once` to `width`. Reply with the whole file.",
    "Prose": "Explain to a child why the sea has tides.",
}


def timed(engine: Engine, asked: Request) -> tuple[float, list[int]]:
    """Seconds from the first token to the last, and the tokens."""
    engine.submit(asked)
    outputs = []
    while not outputs:
        outputs = engine.step()
    start = time.perf_counter()
    while not engine.is_idle:
        outputs += engine.step()
    return time.perf_counter() - start, [one.token for piece in outputs for one in piece.tokens]


def main() -> None:
    plain, speculating = (
        Engine(DEFAULT_MODEL, EngineOptions(quantize="int8", speculate=mode))
        for mode in ("off", "lookup")
    )
    prompts, policy = PromptBuilder(plain.checkpoint), speculating.speculation
    print("| Reply | Speed, to `off` | Draft tokens accepted | Same tokens |\n|---|---|---|---|")
    for name, text in TASKS.items():
        prompt = prompts.build(Conversation([Message("user", text)]))
        asked = prompt.request(sampling=SamplingParams(temperature=0), max_tokens=TOKENS)
        for engine in (plain, speculating):  # so that every round reads the same cached pages
            engine.generate([prompt.request(max_tokens=1)])
        policy.drafted = policy.accepted = 0
        pairs = [(timed(plain, asked), timed(speculating, asked)) for _ in range(ROUNDS)]
        ratios = [slow[0] / len(slow[1]) / (quick[0] / len(quick[1])) for slow, quick in pairs]
        speed = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        same = sum(slow[1] == quick[1] for slow, quick in pairs)
        print(f"| {name} | {speed} | {policy.accepted} of {policy.drafted} | {same} of {ROUNDS} |")


if __name__ == "__main__":
    main()
