"""What quantizing costs in perplexity, on a text file of your choice.

    python -m benchmarks.perplexity TEXT [MODEL] [--tokens 6144] [--window 256]

Windows are taken at even intervals through the text, and the engine scores each from an empty
context. The error is one standard error of the change, from the spread between windows.
"""

import argparse
from pathlib import Path

import numpy as np

from callwright.serve.cli.serve import DEFAULT_MODEL
from callwright.serve.engine import Engine, EngineOptions, Request

# --quantize and --quantize-activations. The first is the baseline.
SETTINGS = [
    *(("none", "off"), ("int8", "off"), ("int8", "auto"), ("int8", "on")),
    *(("fp8", "off"), ("fp8", "on"), ("int4", "off")),
]


def window_losses(
    model: str, setting: tuple[str, str], text: str, count: int, window: int
) -> np.ndarray:
    """The mean negative log-probability in each window. Together they hold `count` tokens."""
    options = EngineOptions(
        quantize=setting[0],
        quantize_activations=setting[1],
        max_batch=1,
        max_context=2 * window,
        speculate="off",
    )
    engine = Engine(model, options)
    tokens = engine.tokenizer.encode(text)
    if (windows := min(count, len(tokens)) // window) < 2:
        raise SystemExit(f"{min(count, len(tokens))} tokens are too few for two windows")
    requests = [
        Request(tokens[start : start + window], max_tokens=0, prompt_logprobs=True)
        for start in np.linspace(0, len(tokens) - window, windows, dtype=int)
    ]
    outputs = engine.generate(requests)
    return -np.mean([[token.logprob for token in one.prompt_scores] for one in outputs], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=6144)
    parser.add_argument("--window", type=int, default=256)
    given = parser.parse_args()
    text, losses = given.text.read_text("utf-8-sig"), []
    print("| `--quantize` | `--quantize-activations` | Perplexity | Change |\n|---|---|---|---|")
    for setting in SETTINGS:
        losses.append(own := window_losses(given.model, setting, text, given.tokens, given.window))
        rises = own - losses[0]
        change = f"{np.expm1(rises.mean()):+.1%} ± {rises.std(ddof=1) / len(own) ** 0.5:.1%}"
        print(
            f"| `{setting[0]}` | `{setting[1]}` | {np.exp(own.mean()):.2f} | {change} |", flush=True
        )


if __name__ == "__main__":
    main()
