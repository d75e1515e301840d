"""Runs llama.cpp's converter several times, with llama.cpp's own version of `gguf`.

Usage: run_converter.py SOURCE_FOLDER JSON, where the JSON is a list of command lines.
"""

import json
import multiprocessing
import sys

source, commands = sys.argv[1], json.loads(sys.argv[2])
sys.path[:1] = [source, f"{source}/gguf-py"]

import conversion.base  # noqa: E402
import conversion.qwen  # noqa: E402
import convert_hf_to_gguf  # noqa: E402
import transformers.models.auto.tokenization_auto  # noqa: E402, F401  # slow, so done once

recognize = conversion.base.TextModel.get_vocab_base_pre
# It knows a pre-tokenizer by a hash of its output, so it cannot know that of a tiny vocabulary.
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: (
    "gpt-2" if len(tokenizer) < 1000 else recognize(self, tokenizer)
)
for command in commands:
    # Some flags are kept in class attributes, so each run gets a copy of this process.
    sys.argv[1:] = command
    run = multiprocessing.get_context("fork").Process(target=convert_hf_to_gguf.main)
    run.start()
    run.join()
    if run.exitcode:
        sys.exit(run.exitcode)
