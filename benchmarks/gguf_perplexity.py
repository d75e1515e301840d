"""A GGUF file's perplexity here, and in llama.cpp on the same tokens.

python -m benchmarks.gguf_perplexity FILE.gguf TEXT LLAMA_PERPLEXITY [--windows 12]
"""

import argparse
import re
import subprocess
from pathlib import Path

import numpy as np

from callwright.serve.engine import Engine, EngineOptions, Request

WINDOW = 512


def our_perplexity(model: Path, text: str, windows: int) -> float:
    """As llama.cpp has it: consecutive windows, of which only the second halves count."""
    engine = Engine(model, EngineOptions(max_batch=1, max_context=2 * WINDOW, speculate="off"))
    tokens = engine.tokenizer.encode(text)
    requests = [
        Request(tokens[start : start + WINDOW], max_tokens=0, prompt_logprobs=True)
        for start in range(0, windows * WINDOW, WINDOW)
    ]
    halves = [one.prompt_scores[1 - WINDOW // 2 :] for one in engine.generate(requests)]
    return float(np.exp(-np.mean([[token.logprob for token in half] for half in halves])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "text", "peer"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--windows", type=int, default=12)
    given = parser.parse_args()
    ours = our_perplexity(given.model, given.text.read_text("utf-8"), given.windows)
    flags = ["-m", given.model, "-f", given.text, "-c", WINDOW, "--chunks", given.windows]
    log = subprocess.run([given.peer, *map(str, flags)], capture_output=True, text=True, check=True)
    theirs = float(re.findall(r"PPL = ([\d.]+)", log.stdout + log.stderr)[-1])
    print(f"{ours:.3f} against llama.cpp's {theirs:.3f}: {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
