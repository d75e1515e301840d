"""The `callwright` command. Heavy imports wait until a subcommand needs them."""

import argparse
import importlib.metadata
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from callwright.serve.bench.command import add_bench_arguments, run_bench
from callwright.serve.convert_command import add_convert_arguments, run_convert
from callwright.serve.errors import EXPLAINED
from callwright.serve.flags import add_engine_flags, argument_type, engine_options
from callwright.serve.options import HostOptions
from callwright.serve.parse_command import add_parse_arguments, run_parse
from callwright.serve.planning.command import add_plan_arguments, run_plan
from callwright.serve.plugins import load_dialect
from callwright.toolcalls.dialects import DIALECTS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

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
    except EXPLAINED as error:
        print(f"callwright: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="callwright", description="An inference server that does not lose tool calls."
    )
    version = importlib.metadata.version("callwright")
    parser.add_argument("--version", action="version", version=f"callwright {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, add_arguments, run, summary in (
        ("serve", _add_serve_arguments, _serve, "serve a model over HTTP"),
        ("plan", add_plan_arguments, run_plan, "tell whether a model fits a machine, with neither"),
        ("bench", add_bench_arguments, run_bench, "time a server or a local model"),
        ("convert", add_convert_arguments, run_convert, "save a checkpoint that loads quickly"),
        (
            "parse",
            add_parse_arguments,
            run_parse,
            "find the calls in model output, loading no model",
        ),
    ):
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        add_arguments(command)
    return parser


def _add_serve_arguments(serve: argparse.ArgumentParser) -> None:
    serve.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub name, a folder, or the bucket path of a converted model (default: %(default)s)",
    )
    serve.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    serve.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    add_engine_flags(serve)
    _add_host_flags(serve)
    serve.add_argument(
        "--chat-template", type=Path, metavar="FILE", help="replaces the checkpoint's template"
    )
    serve.add_argument(
        "--tool-format",
        type=argument_type(load_dialect),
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


def _add_host_flags(serve: argparse.ArgumentParser) -> None:
    for name, kind, metavar, meaning in (
        ("coordinator", str, "HOST:PORT", "for many hosts: the first one's address, or auto"),
        ("num_processes", int, "N", "how many hosts there are"),
        ("process_id", int, "N", "this host's number; 0 serves HTTP"),
    ):
        variable = f"CALLWRIGHT_{name.upper()}"
        serve.add_argument(
            "--" + name.replace("_", "-"),
            type=kind,
            default=os.environ.get(variable) or None,
            metavar=metavar,
            help=f"{meaning} (default: ${variable})",
        )


def _serve(options: argparse.Namespace) -> int:
    from callwright.serve.server import run_server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run_server(
        options.model,
        engine_options(options),
        host=options.host,
        port=options.port,
        processors=options.processor,
        prompt_options={name: getattr(options, name) for name in _PROMPT_OPTIONS},
        host_options=HostOptions(
            coordinator=options.coordinator,
            num_processes=options.num_processes,
            process_id=options.process_id,
        ),
    )
    return 0
