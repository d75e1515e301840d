"""The arguments and the output of `callwright bench`."""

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
from callwright.serve.cli.flags import add_engine_flags, argument_type, as_flags, engine_options
from callwright.serve.errors import BenchError

_PARTS = ("prefill", "streams", "agent")

logger = logging.getLogger(__name__)


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    count = argument_type(_count)
    parser.add_argument(
        "target",
        metavar="URL_OR_MODEL",
        help="an OpenAI-compatible server, a model as for serve, or with --random-weights a config",
    )
    parser.add_argument("--model", help="the name to ask a server for (default: its first)")
    parser.add_argument("--api-key", help="(default: $CALLWRIGHT_API_KEY)")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="(default: all)")
    parser.add_argument(
        "--streams",
        nargs="+",
        type=count,
        default=[1, 8, 32],
        metavar="N",
        help="(default: 1 8 32)",
    )
    for flag, default, meaning in (
        ("--prompt-tokens", 512, "about how long the prefill is"),
        ("--output-tokens", 64, "for each stream"),
        ("--rounds", 3, "medians are taken over these; the agent runs once"),
    ):
        parser.add_argument(
            flag, type=count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_engine_flags(parser.add_argument_group("for a local model"))


def run_bench(arguments: argparse.Namespace) -> int:
    from callwright.serve.bench.local import served

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a local server ends too
    target, options = arguments.target, engine_options(arguments)
    is_url = target.startswith(("http://", "https://"))
    if is_url and (flags := as_flags(options)):
        raise BenchError(f"{flags[0]} is for a local model, and cannot change a running server")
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
    client.chat(measures.prompt_of(16), 2)  # a first request may pay for a server's set-up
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
