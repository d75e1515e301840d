"""A GGUF file's perplexity here, and in llama.cpp on the same text. Each tokenizes it for itself.

python -m benchmarks.gguf_perplexity FILE.gguf TEXT PEER/bin/python [--windows 8]
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np

from callwright.serve.engine import Engine, EngineOptions, Request

WINDOW = 512
# For an environment that has llama-cpp-python.
PEER = """
import sys, llama_cpp, numpy as np
file, text, size, count = *sys.argv[1:3], *map(int, sys.argv[3:])
model = llama_cpp.Llama(file, n_ctx=size, logits_all=True, n_threads_batch=1, verbose=False)
tokens, scores = model.tokenize(open(text, "rb").read(), add_bos=False), []
for window in np.reshape(tokens[: size * count], (count, size)):
    model.reset()
    model.eval(window.tolist())
    logprobs = model.logits_to_logprobs(model.scores[size // 2 : size - 1])
    scores.append(np.take_along_axis(logprobs, window[size // 2 + 1 :, None], 1))
print(np.exp(-np.mean(scores)))
"""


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
    parser.add_argument("--windows", type=int, default=8)
    given = parser.parse_args()
    ours = our_perplexity(given.model, given.text.read_text("utf-8"), given.windows)
    command = given.peer, "-c", PEER, given.model, given.text, WINDOW, given.windows
    theirs = float(subprocess.check_output(list(map(str, command))))
    print(f"{ours:.3f} against llama.cpp's {theirs:.3f}: {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
