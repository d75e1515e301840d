"""`callwright bench`: its flags and its report. The measurements are in serve/bench."""

import argparse
import contextlib
import json
import logging
import os
import signal
from collections.abc import Callable
from typing import Any

from callwright.serve.bench import measures
from callwright.serve.bench.client import Client
from callwright.serve.cli import flags
from callwright.serve.startup_errors import BenchError

_PARTS = ("prefill", "streams", "agent")
_HELP = {
    "target": "an OpenAI-compatible server, a model to serve, or a config with --random-weights",
    "--model": "the model name to ask a server for (default: the first that it lists)",
    "--api-key": "the server's API key (default: $CALLWRIGHT_API_KEY)",
    "--only": "the measurements to run (default: all)",
    "--streams": "the numbers of concurrent requests to measure (default: 1 8 32)",
    "--prompt-tokens": "the approximate length of the prefill's prompt",
    "--output-tokens": "the length of each concurrent reply",
    "--rounds": "how many runs each median is taken over; the agent runs once",
    "--json": "print JSON",
}

logger = logging.getLogger(__name__)


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = flags.flag_adder(parser, _HELP), flags.argument_type(_count)
    add("target", metavar="URL_OR_MODEL")
    add("--model")
    add("--api-key")
    add("--only", nargs="+", choices=_PARTS, default=_PARTS)
    add("--streams", nargs="+", type=count, default=[1, 8, 32], metavar="N")
    add("--prompt-tokens", type=count, default=512, metavar="N")
    add("--output-tokens", type=count, default=64, metavar="N")
    add("--rounds", type=count, default=3, metavar="N")
    add("--json", action="store_true")
    flags.add_engine_flags(parser.add_argument_group("for a local model"))


def run_bench(arguments: argparse.Namespace) -> int:
    from callwright.serve.bench.local import served

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a local server ends too
    target, options = arguments.target, flags.engine_options(arguments)
    is_url = target.startswith(("http://", "https://"))
    if is_url and (given := flags.as_flags(options)):
        raise BenchError(f"{given[0]} is for a local model, and cannot change a running server")
    with contextlib.nullcontext(target) if is_url else served(target, options) as url:
        api_key = arguments.api_key or os.environ.get("CALLWRIGHT_API_KEY")
        report = {"target": target} | _measure(Client(url, arguments.model, api_key), arguments)
    print(json.dumps(report, indent=2) if arguments.json else as_table(report))
    return 0


def as_table(report: dict[str, Any]) -> str:
    rows = [(f"{one['streams']} at once", one) for one in report.get("streams", [])]
    if prefill := report.get("prefill"):
        rows.insert(0, (f"Prefill of {prefill['prompt_tokens']}", prefill))
    lines = [f"{'':18}{'first token, ms':>16}{'ms a token':>12}{'tokens/s':>12}"] * bool(rows)
    for label, figures in rows:
        gap = "" if figures.get("ms_per_token") is None else f"{figures['ms_per_token']:.2f}"
        first, rate = figures["first_token_ms"], figures["tokens_per_second"]
        lines.append(f"{label:18}{first:16.1f}{gap:>12}{rate:12.1f}")
    if turns := report.get("agent"):
        cached = "" if turns["cached_tokens"] is None else f" ({turns['cached_tokens']} cached)"
        lines.append(
            f"Agent: {turns['turns']} turns in {turns['seconds']:.1f} s, reading "
            f"{turns['prompt_tokens']} tokens{cached} and writing {turns['output_tokens']}"
        )
    return "\n".join(lines)


def _measure(client: Client, arguments: argparse.Namespace) -> dict[str, Any]:
    client.chat(measures.prompt_of(16), 2)  # a warm-up, which is not timed
    if not client.can_ignore_eos:
        logger.warning("This server refuses ignore_eos, so its replies may be shorter than others'")
    parts: dict[str, Callable[[], Any]] = {
        "prefill": lambda: measures.prefill(client, arguments.prompt_tokens, arguments.rounds),
        "streams": lambda: [
            measures.streams(client, count, arguments.output_tokens, arguments.rounds)
            for count in arguments.streams
        ],
        "agent": lambda: measures.agent_turns(client),
    }
    report: dict[str, Any] = {"ignore_eos": client.can_ignore_eos}
    for name in filter(arguments.only.__contains__, parts):
        logger.info("Timing: %s", name)
        report[name] = parts[name]()
    return report


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"must be a whole number from 1, not {text!r}")
    return int(text)
