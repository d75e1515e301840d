"""The `callwright` command. Heavy imports wait until a subcommand needs them."""

import argparse
import dataclasses
import importlib.metadata
import logging
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from callwright.serve.errors import StartupError
from callwright.serve.options import EngineOptions, option_choices
from callwright.serve.parse_command import add_parse_arguments, run_parse
from callwright.serve.plugins import load_dialect
from callwright.toolcalls.dialects import DIALECTS, Dialect

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_ENGINE_HELP = {
    "dtype": "of unquantized weights, matmul inputs and the KV cache (default: %(default)s)",
    "quantize": "round the weights while loading (default: %(default)s)",
    "kernels": "auto takes Pallas on TPU and Hopper, if it checks out there (default: %(default)s)",
    "max_context": "most tokens in a prompt and its reply (default: what model and cache allow)",
    "max_batch": "most requests that run at once (default: 64, or 8 on a CPU)",
    "step_tokens": "most tokens in a step, or a prefill chunk (default: 2048, or 256 on a CPU)",
    "cache_tokens": "size of the KV cache (default: what memory is free, or 1 GiB on a CPU)",
    "snapshot_mib": "memory for a hybrid model's saved states (default: a fifth of what is free)",
    "image_tokens": "most tokens for an image; a larger one is scaled down (default: %(default)s)",
    "text_only": "leave the vision tower unloaded",
}
_PROMPT_OPTIONS = (
    "chat_template",
    "tool_format",
    "repair_history",
    "auto_constraint",
    "fetch_images",
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("callwright").setLevel(logging.INFO)
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="callwright", description="An inference server that does not lose tool calls."
    )
    version = importlib.metadata.version("callwright")
    parser.add_argument("--version", action="version", version=f"callwright {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False)
    serve.set_defaults(run=_serve)
    serve.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub name or a folder (default: %(default)s)",
    )
    serve.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    serve.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    for field in dataclasses.fields(EngineOptions):
        choices = option_choices(field.name)
        kind: dict[str, Any] = {"choices": choices} if choices else {"type": int, "metavar": "N"}
        kind = {"action": "store_true"} if field.type is bool else kind
        flag = "--" + field.name.replace("_", "-")
        serve.add_argument(flag, default=field.default, help=_ENGINE_HELP[field.name], **kind)
    serve.add_argument(
        "--chat-template", type=Path, metavar="FILE", help="replaces the checkpoint's template"
    )
    serve.add_argument(
        "--tool-format",
        type=_dialect,
        metavar="DIALECT",
        help=f"for a template that shows none: {', '.join(DIALECTS)}, or file.py:NAME",
    )
    serve.add_argument(
        "--no-history-repair",
        dest="repair_history",
        action="store_false",
        help="show the model its earlier malformed calls as they were",
    )
    serve.add_argument(
        "--no-auto-constraint",
        dest="auto_constraint",
        action="store_false",
        help="leave calls that the model opens by itself unconstrained, unless a request says so",
    )
    serve.add_argument(
        "--fetch-images",
        action="store_true",
        help="fetch http and https image links, from any address that this machine can reach",
    )
    serve.add_argument(
        "--processor",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="load a logits processor, also as file.py:NAME; may be repeated",
    )

    parse = commands.add_parser(
        "parse", help="find the calls in model output, loading no model", allow_abbrev=False
    )
    parse.set_defaults(run=run_parse)
    add_parse_arguments(parse)
    return parser


def _dialect(reference: str) -> Dialect:
    try:
        return load_dialect(reference)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _serve(options: argparse.Namespace) -> int:
    from callwright.kernels_pallas.selection import KernelError
    from callwright.model.checkpoint import CheckpointError
    from callwright.serve.server import run_server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_server(
            options.model,
            EngineOptions(**{name: getattr(options, name) for name in _ENGINE_HELP}),
            host=options.host,
            port=options.port,
            processors=options.processor,
            prompt_options={name: getattr(options, name) for name in _PROMPT_OPTIONS},
        )
    except (CheckpointError, KernelError, StartupError) as error:
        print(f"callwright: error: {error}", file=sys.stderr)
        return 1
    return 0
