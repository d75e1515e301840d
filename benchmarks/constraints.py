"""What constraints cost: a mask over the Qwen vocabulary, and 30 tools during decoding.

python -m benchmarks.constraints ../shared/qwen/tokenizer
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from callwright.model.checkpoint.files import Checkpoint
from callwright.sampling import SamplingParams
from callwright.serve.cli.serve import DEFAULT_MODEL
from callwright.serve.engine import Engine, EngineOptions, Request
from callwright.serve.prompts import Conversation, Message, PromptBuilder
from callwright.serve.tokenizer import tokenizer_of
from callwright.toolcalls import DIALECTS, Call
from tests.vocabularies import write_qwen_tokenizer

_TEXT = {"type": "string"}
_CODE = (Path(__file__).parents[1] / "serve" / "engine" / "pages.py").read_text()
_CALLS = {
    "a file of code": Call("tool_0", {"path": "src/pages.py", "text": _CODE}),
    "short arguments": Call("tool_1", {"path": "src/main.py", "lines": [10, 20], "mode": "read"}),
    "text with maxLength": Call("tool_2", {"path": "a", "title": "Fix the tide table's units"}),
}


def _tools() -> list[dict[str, Any]]:
    def parameters(index: int) -> dict[str, Any]:
        properties = {
            "path": _TEXT,
            "text": _TEXT,
            "title": _TEXT | {"maxLength": 80 + index},
            "lines": {"type": "array", "items": {"type": "integer", "minimum": 0}},
            "mode": {"enum": ["read", "write"]},
        }
        return {"type": "object", "properties": properties, "required": ["path"]}

    return [
        {"type": "function", "function": {"name": f"tool_{i}", "parameters": parameters(i)}}
        for i in range(30)
    ]


def time_masks(source: Path) -> None:
    print("| Dialect | Call | Masks | Median, ms | Mean | Longest |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(write_qwen_tokenizer(source, Path(folder)))
        for dialect in (DIALECTS["qwen_xml"], DIALECTS["hermes_json"]):
            template = Path(folder, "plain.jinja")
            template.write_text("{{ messages[-1].content }}")
            prompts = PromptBuilder(checkpoint, chat_template=template, tool_format=dialect)
            prompts.warm_up()
            conversation = Conversation([Message("user", "Go")], tools=_tools())
            start = time.perf_counter()
            constraint = prompts.build(conversation).constraint
            compiled = time.perf_counter() - start
            assert constraint is not None
            everything = []
            for name, call in _CALLS.items():
                matcher, times = constraint(10_000), []
                for token in tokenizer_of(checkpoint).encode(dialect.write([call])):
                    if matcher.fixed_tokens()[:1] != [token]:
                        start = time.perf_counter()
                        matcher.allowed()
                        times.append(1000 * (time.perf_counter() - start))
                    matcher.advance(token)
                _print_times(dialect.name, name, times)
                everything += times
            _print_times(dialect.name, f"all three (compiling: {compiled:.2f} s)", everything)


def _print_times(dialect: str, name: str, times: list[float]) -> None:
    figures = " | ".join(f"{f(times):.2f}" for f in (np.median, np.mean, np.max))
    print(f"| {dialect} | {name} | {len(times)} | {figures} |")


def time_decoding(model: str, rounds: int) -> None:
    """Each constraint against none, on one prompt. They take turns, as the machine drifts."""
    engine = Engine(
        model, EngineOptions(quantize="int8", max_batch=1, max_context=512, step_tokens=16)
    )
    prompts, sampling = PromptBuilder(engine.checkpoint), SamplingParams(temperature=0)
    question = [Message("user", "Write a long poem about the sea, and save it as sea.txt.")]
    opened = Message("assistant", f'{prompts.dialect.begin_call("tool_0")} {{"text": "The sea')  # type: ignore[union-attr]
    cases = {
        "in prose": Conversation(
            [*question, Message("assistant", "The sea")], tools=_tools(), continue_last=True
        ),
        "in a call's value": Conversation([*question, opened], tools=_tools(), continue_last=True),
    }

    def seconds_per_step(prompt: list[int], constraint: Any) -> float:
        request = Request(
            prompt,
            sampling=sampling,
            max_tokens=6,
            constraint=constraint,
            ignore_eos=True,
            logprobs=False,
        )
        engine.submit(request)
        while not engine.step():
            pass
        start, steps = time.perf_counter(), 0
        while not engine.is_idle:
            steps += bool(engine.step())
        return (time.perf_counter() - start) / steps

    print("\nDecoding with 30 tools declared")
    for name, conversation in cases.items():
        prompt = prompts.build(conversation)
        # Without the tools' text: a long prompt would slow both sides, and flatter the ratio.
        tokens, pairs = prompts.tokens(dataclasses.replace(conversation, tools=())), []
        for index in range(rounds):
            order = [None, prompt.constraint][:: 1 if index % 2 else -1]
            seconds = {one: seconds_per_step(tokens, one) for one in order}
            pairs.append(seconds[None] / seconds[prompt.constraint])
        low, middle, high = statistics.quantiles(pairs)
        print(f"{name}: {middle:.3f} of the unconstrained speed (quartiles {low:.3f}, {high:.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("qwen_tokenizer", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    time_masks(options.qwen_tokenizer)
    time_decoding(options.model, options.rounds)
