"""How long one client's stream pauses while the server reads, compiles or refuses a large request.

Usage: python -m benchmarks.stalls QWEN_TOKENIZER_FOLDER [PATTERN]

The model is tiny, so that its steps are short and any pause shows. Linux only.
"""

import base64
import contextlib
import io
import itertools
import json
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import PIL.Image

from callwright.serve.limits import LIMITS
from tests.checkpoints import TEXT, edit_json, write_checkpoint
from tests.fixtures.templates import write_stand_in
from tests.servers import launched_process
from tests.vocabularies import write_qwen_tokenizer

CHAT = "/v1/chat/completions"
MARKERS = {"vision_start": 151652, "vision_end": 151653, "image": 151655, "video": 151656}


class Kind(NamedTuple):
    route: str
    largest: int  # the size that the limits allow
    make: Callable[[int], dict[str, Any]]
    copies: int = 1  # sent at once


def text(size: int) -> str:
    return (TEXT * (size // len(TEXT) + 1))[:size]


def chat(content: Any = "Hi", **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def new_object(properties: int) -> dict[str, Any]:
    """Its names are new, so that no grammar is found in the cache."""
    names = [secrets.token_hex(4) for _ in range(properties)]
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}}


def tools(count: int) -> dict[str, Any]:
    functions = ({"name": f"f{n}", "parameters": new_object(3)} for n in range(count))
    return chat(tools=[{"type": "function", "function": one} for one in functions])


def schema(size: int) -> dict[str, Any]:
    return chat(response_format={"type": "json_schema", "schema": new_object(size // 31)})


def image(pixels: int) -> dict[str, Any]:
    side, file = int(pixels**0.5), io.BytesIO()
    noise = np.random.default_rng().integers(0, 256, (side // 16, side // 16, 3), np.uint8)
    PIL.Image.fromarray(noise).resize((side, side)).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return chat([{"type": "image_url", "image_url": {"url": url}}])


def turns(count: int) -> dict[str, Any]:
    roles = itertools.islice(itertools.cycle(["assistant", "user"]), count)
    return chat(messages=[{"role": role, "content": "Hello."} for role in roles])


def choices(size: int) -> dict[str, Any]:
    return chat(guided_choice=[secrets.token_hex(8) for _ in range(size // 22)])


KINDS = {
    "A message, in characters": Kind(CHAT, LIMITS.text_characters - 999, lambda n: chat(text(n))),
    "Four such at once": Kind(CHAT, LIMITS.text_characters - 999, lambda n: chat(text(n)), 4),
    "A body, in bytes": Kind(CHAT, LIMITS.body_bytes - 999, lambda n: chat(user="a" * n)),
    "JSON values": Kind(CHAT, LIMITS.json_values - 999, lambda n: chat(metadata=[0.5] * n)),
    "Messages": Kind(CHAT, LIMITS.messages, turns),
    "New tools": Kind(CHAT, LIMITS.tools, tools),
    "A schema, in characters": Kind(CHAT, LIMITS.schema_characters, schema),
    "A grammar, in characters": Kind(CHAT, LIMITS.grammar_characters, choices),
    "An image, in pixels": Kind(CHAT, LIMITS.image_pixels, image),
    "Characters to `/tokenize`": Kind(
        "/tokenize", LIMITS.text_characters, lambda n: {"content": text(n)}
    ),
}


@contextlib.contextmanager
def streaming(url: str) -> Iterator[list[float]]:
    """Yields a list, which gets the arrival time of each token of an endless reply."""
    arrivals, is_done = list[float](), threading.Event()
    body = chat(max_tokens=None, ignore_eos=True, logprobs=True, stream=True)

    def read() -> None:
        with httpx.stream("POST", url + CHAT, json=body, timeout=None) as response:
            for line in itertools.takewhile(lambda _: not is_done.is_set(), response.iter_lines()):
                arrivals.extend([time.perf_counter()] * bool(line))

    (reader := threading.Thread(target=read)).start()
    try:
        while len(arrivals) < 30 and reader.is_alive():
            time.sleep(0.01)
        yield arrivals
        time.sleep(0.2)
    finally:
        is_done.set()
        reader.join()


def mebibytes(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


def measure(url: str, pid: int, kind: Kind, size: int) -> str:
    body = json.dumps(kind.make(size)).encode()

    def send(_: int) -> int:
        return httpx.post(url + kind.route, content=body, timeout=90).status_code

    with streaming(url) as arrivals, ThreadPoolExecutor(kind.copies) as senders:
        step = statistics.median(np.diff(arrivals[10:]))
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        first, before, start = len(arrivals) - 1, mebibytes(pid, "VmRSS"), time.perf_counter()
        status = max(senders.map(send, range(kind.copies)))
        seconds = time.perf_counter() - start
    pause, peak = np.diff(arrivals[first:]).max(), mebibytes(pid, "VmHWM") - before
    return f"{size:,} | {status} | {seconds:.1f} | {step * 1e3:.0f} | {pause * 1e3:.0f} | {peak}"


def main(tokenizer: Path, pattern: str = "") -> None:
    with tempfile.TemporaryDirectory() as name:
        sizes = {"vocab_size": 151936, "eos_token_id": 151645, "max_position_embeddings": 32768}
        write_qwen_tokenizer(
            tokenizer, folder := write_checkpoint(Path(name), "qwen3_vl_moe", **sizes)
        )
        edit_json(folder / "config.json", **{f"{key}_token_id": i for key, i in MARKERS.items()})
        # This template shows the first tool alone, so that all are compiled and not refused.
        template = write_stand_in("Qwen3-VL-Instruct", folder)
        template.write_text("{% set tools = tools[:1] if tools %}" + template.read_text())
        flags = [f"--chat-template={template}", "--max-batch=2", "--step-tokens=16"]
        flags += ["--speculate=off", "--image-tokens=64"]
        with launched_process(folder, *flags, stdout=subprocess.DEVNULL) as (url, process):
            print("| Request | Size | Status | Seconds | Step, ms | Longest pause | Peak MiB |")
            for (label, kind), share in itertools.product(KINDS.items(), (10, 1)):
                if re.search(pattern, label):
                    row = measure(url, process.pid, kind, kind.largest // share)
                    print(f"| {label} | {row} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
