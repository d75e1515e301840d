"""Serves a local model for a benchmark, in a process that does not share the client's GIL."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import tokenizers

from callwright.serve.bench import agent
from callwright.serve.bench.measures import WORDS
from callwright.serve.cli.flags import as_flags
from callwright.serve.options import EngineOptions
from callwright.serve.startup_errors import BenchError

_TEMPLATE = """\
{% if tools %}{{ tools | tojson }} Use <tool_call>{"name": NAME, "arguments": {}}</tool_call>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
_MARKERS = ["<|im_start|>", "<|im_end|>"]


@contextlib.contextmanager
def served(model: str, options: EngineOptions) -> Iterator[str]:
    """Yields the URL. With random weights, `model` may be a config.json by itself."""
    with tempfile.TemporaryDirectory() as name:
        if options.random_weights and (config := Path(model).expanduser()).is_file():
            model = str(stand_in(config, Path(name)))
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = taken.getsockname()[1]
        command = [sys.executable, "-m", "callwright.serve", "serve", model, f"--port={port}"]
        with subprocess.Popen([*command, *as_flags(options)], stdout=sys.stderr) as server:
            try:
                _wait_until_warm(url := f"http://127.0.0.1:{port}", server)
                yield url
            finally:
                server.terminate()


def _wait_until_warm(url: str, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return
        time.sleep(0.5)
    raise BenchError("the server did not start")


def stand_in(config: Path, folder: Path) -> Path:
    """Writes a checkpoint with no weights, and a tokenizer trained on the benchmark's prompts."""
    from callwright.model.checkpoint.files import read_json
    from callwright.model.families import read_config

    size = read_config(read_json(config)).vocabulary_size
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=_MARKERS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    *_, last_turn = agent.turns("")
    texts = [json.dumps(agent.tools()), *(one["content"] for one in last_turn.messages)]
    tokenizer.train_from_iterator([*texts, " " + " ".join(WORDS)], trainer)
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"~{token}": token for token in range(len(vocabulary), size)}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _MARKERS[1]}))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    shutil.copy(config, folder / "config.json")
    return folder
