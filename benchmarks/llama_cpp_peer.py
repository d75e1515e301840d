"""Times llama.cpp for `against_peer`: a job as a line of JSON in, its seconds out.

Usage: python benchmarks/llama_cpp_peer.py Q8_0.gguf   (in an environment with llama-cpp-python)
"""

import itertools
import json
import operator
import os
import sys
import time

import llama_cpp
import numpy as np

_CONTEXT, _STREAMS, _STEP_TOKENS = 8192, 8, 512


class Peer:
    """Greedy, through the C API. As llama.cpp's server does, a stream keeps its common prefix."""

    def __init__(self, path: str) -> None:
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(path.encode(), defaults)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = _CONTEXT, _STREAMS, True
        settings.n_threads = settings.n_threads_batch = os.cpu_count()
        settings.flash_attn_type = int(os.environ.get("FLASH_ATTENTION", "1"))
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_STEP_TOKENS, 0, 1)
        self._cached: list[list[int]] = [[] for _ in range(_STREAMS)]

    def generate(self, prompts: list[list[int]], length: int) -> None:
        memory = llama_cpp.llama_get_memory(self._context)
        for stream, prompt in enumerate(prompts + [[]] * (_STREAMS - len(prompts))):
            kept = sum(
                itertools.takewhile(bool, map(operator.eq, self._cached[stream], prompt[:-1]))
            )
            llama_cpp.llama_memory_seq_rm(memory, stream, kept, -1)
            del self._cached[stream][kept:]
        new = [prompt[len(cached) :] for prompt, cached in zip(prompts, self._cached, strict=False)]
        for _ in range(length):
            new = [[token] for token in self._advance(new)]

    def _advance(self, new: list[list[int]]) -> list[int]:
        entries, batch, chosen = [], self._batch, []
        for stream, tokens in enumerate(new):
            start = len(self._cached[stream])
            self._cached[stream] += tokens
            last = start + len(tokens) - 1
            entries += [(stream, at, one, at == last) for at, one in enumerate(tokens, start)]
        for start in range(0, len(entries), _STEP_TOKENS):
            some = entries[start : start + _STEP_TOKENS]
            batch.n_tokens = len(some)
            for row, (stream, position, token, is_last) in enumerate(some):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, is_last
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
            if status := llama_cpp.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            chosen += [self._likeliest(row) for row, entry in enumerate(some) if entry[-1]]
        return chosen

    def _likeliest(self, row: int) -> int:
        logits = llama_cpp.llama_get_logits_ith(self._context, row)
        return int(np.ctypeslib.as_array(logits, (self._words,)).argmax())


if __name__ == "__main__":
    peer = Peer(sys.argv[1])
    for line in sys.stdin:
        batches, start = json.loads(line), time.perf_counter()
        for prompts, length in batches:
            peer.generate(prompts, length)
        print(time.perf_counter() - start, flush=True)
