"""`callwright serve`: parses its flags, and starts the server."""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
from pathlib import Path
from typing import Any

from callwright.serve.cli.flags import add_engine_flags, argument_type, engine_options, flag_adder
from callwright.serve.cli.plugins import load_dialect
from callwright.serve.options import (
    CONNECTIONS_BEYOND_QUEUE,
    CPU_STEP_TIMEOUT,
    STEP_TIMEOUT,
    HostOptions,
    Launch,
    ServerOptions,
)
from callwright.serve.telemetry.logs import configure_logs
from callwright.toolcalls.dialects import DIALECTS

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_HELP = {
    "model": "a hub name (for GGUF, OWNER/REPO:Q4_K_M), a folder, a GGUF file or a bucket path",
    "--host": "the address to listen on; 0.0.0.0 means every interface",
    "--port": "the port to listen on; 0 picks a free one",
    "--max-queue": "how many requests may wait for the batch before new ones get a 429",
    "--max-connections": "how many connections may have a request open before new ones get a 503 "
    f"(default: {CONNECTIONS_BEYOND_QUEUE} more than --max-queue)",
    "--drain-timeout": "how long open requests may go on after SIGTERM or Ctrl-C",
    "--step-timeout": "fail if the engine makes no progress for this long; 0 never does (default: "
    f"{STEP_TIMEOUT}, or {CPU_STEP_TIMEOUT} on a CPU, or 0 with interpreted kernels)",
    "--api-key": "require this as a bearer token or in x-api-key (default: $CALLWRIGHT_API_KEY)",
    "--allow-origin": "let web pages of this origin, or of any with '*', call the API; repeatable",
    "--log-prompts": "also log request bodies, diagnostics' text and exceptions' messages",
    "--allow-updates": "add the routes that replace weights, load adapters and free the cache",
    "--config": "a YAML file of flags, as in `max-batch: 32`; the command line overrides it",
    "--api-key-file": "more keys, as lines of NAME=KEY; it is read again when it changes",
    "--public-metrics": "answer /metrics with no API key",
    "--served-model-name": "the model's name in replies (default: MODEL)",
    "--response-store": "keep stored responses in Valkey or Redis, at a redis:// URL (default: "
    "$CALLWRIGHT_RESPONSE_STORE, or else memory)",
    "--response-store-mib": "the limit of stored responses in memory",
    "--response-store-days": "how long Valkey or Redis keeps a response",
    "--log-format": "json writes one object a line, and no progress bars",
    "--otlp-endpoint": "send OpenTelemetry traces to this collector, over HTTP",
    "--default-sampling": "sampling settings for requests that omit them, as a JSON object",
    "--default-chat-template-kwargs": "the same for the chat template's variables",
    "--stream-arguments": "stream calls' arguments as they are written, unless a request declines",
    "--chat-template": "a Jinja template to use in place of the checkpoint's",
    "--tool-format": f"if the template shows no call format: {', '.join(DIALECTS)} or file.py:NAME",
    "--no-history-repair": "do not repair malformed tool calls in a conversation's history",
    "--no-auto-constraint": "do not constrain calls under tool_choice auto, unless a request asks",
    "--unknown-tools-as-text": "return a call of an undeclared tool as content, and not as a call",
    "--fetch-images": "fetch http and https image links, from any address this machine can reach",
    "--processor": "load a logits processor, as module:NAME or file.py:NAME; repeatable",
    "--coordinator": "the first host's address, or auto (default: $CALLWRIGHT_COORDINATOR)",
    "--num-processes": "the number of hosts (default: $CALLWRIGHT_NUM_PROCESSES)",
    "--process-id": "this host's index; host 0 serves HTTP (default: $CALLWRIGHT_PROCESS_ID)",
}


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [FLAGS]"
    parser.description = "Serve a model over OpenAI's and Anthropic's APIs, with a playground at /."
    add_model_arguments(parser)

    add = flag_adder(parser.add_argument_group("server"), _HELP)
    add("--host", default=ServerOptions.host, metavar="ADDRESS")
    add("--port", type=int, default=ServerOptions.port, metavar="N")
    add("--max-queue", type=int, default=ServerOptions.max_queue, metavar="N")
    add("--max-connections", type=int, metavar="N")
    add("--drain-timeout", type=float, default=ServerOptions.drain_timeout, metavar="SECONDS")
    add("--step-timeout", type=float, metavar="SECONDS")
    # A secret that came from a file often ends in a newline.
    add("--api-key", type=str.strip, default=_variable("API_KEY"), metavar="KEY")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN")
    add("--log-prompts", action="store_true")
    add("--allow-updates", action="store_true")
    add("--api-key-file", type=Path, metavar="FILE")
    add("--public-metrics", action="store_true")
    add("--response-store", type=str.strip, default=_variable("RESPONSE_STORE"), metavar="URL")
    add("--response-store-mib", type=int, default=ServerOptions.response_store_mib, metavar="N")
    add("--response-store-days", type=float, default=ServerOptions.response_store_days, metavar="N")
    add("--log-format", choices=("text", "json"), default=ServerOptions.log_format)
    add("--otlp-endpoint", metavar="URL")
    add("--stream-arguments", action="store_true")

    add = flag_adder(parser.add_argument_group("many hosts"), _HELP)
    add("--coordinator", default=_variable("COORDINATOR"), metavar="HOST:PORT")
    add("--num-processes", type=int, default=_variable("NUM_PROCESSES"), metavar="N")
    add("--process-id", type=int, default=_variable("PROCESS_ID"), metavar="N")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that decide what a request's reply is. `batch` has them too."""
    add = flag_adder(parser, _HELP)
    add("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL")
    add("--config", type=Path, metavar="FILE")
    add("--served-model-name", metavar="NAME")

    add_engine_flags(parser.add_argument_group("model and memory"))

    add = flag_adder(parser.add_argument_group("prompts, tool calls and sampling"), _HELP)
    add("--chat-template", type=Path, metavar="FILE")
    add("--tool-format", type=argument_type(load_dialect), metavar="DIALECT")
    add("--no-history-repair", dest="repair_history", action="store_false")
    add("--no-auto-constraint", dest="auto_constraint", action="store_false")
    add("--unknown-tools-as-text", action="store_true")
    add("--fetch-images", action="store_true")
    add("--processor", action="append", default=[], metavar="MODULE:NAME")
    as_object: dict[str, Any] = {"type": argument_type(_json_object), "metavar": "JSON"}
    add("--default-sampling", **as_object)
    add("--default-chat-template-kwargs", dest="template_arguments", **as_object)


def run_serve(arguments: argparse.Namespace) -> int:
    configure_logs(arguments.log_format, log_prompts=False, is_serving=False)
    hosts = _given(HostOptions, arguments)
    if arguments.log_format == "json":
        os.environ["TQDM_DISABLE"] = "1"  # it is read when tqdm is imported
    launch = launch_of(arguments)
    from callwright.serve.server import run_server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run_server(launch, hosts)
    return 0


def launch_of(arguments: argparse.Namespace) -> Launch:
    names = (
        *("chat_template", "tool_format", "repair_history", "auto_constraint"),
        *("unknown_tools_as_text", "fetch_images", "template_arguments"),
    )
    options = engine_options(arguments), _given(ServerOptions, arguments)
    prompts = {name: getattr(arguments, name) for name in names}
    return Launch(arguments.model, *options, arguments.processor, prompts)


def _given(kind: Any, arguments: argparse.Namespace) -> Any:
    names = {one.name for one in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in vars(arguments).items() if name in names})


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ValueError(f"""it must be a JSON object, as in '{{"name": 1}}', and not {text!r}""")


def _variable(name: str) -> str | None:
    return os.environ.get(f"CALLWRIGHT_{name}") or None
