"""A chat template, run in a sandbox with the helpers that transformers gives templates."""

import datetime
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from callwright.model.checkpoint.files import Checkpoint, read_text
from callwright.serve.errors import RequestError, StartupError


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        """`variables` are the tokenizer's named tokens, such as `eos_token`."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": _now}
        try:
            self._template = environment.from_string(source, globals={**helpers, **variables})
        except jinja2.TemplateSyntaxError as error:
            message = f"the chat template has an error on line {error.lineno}: {error.message}"
            raise StartupError(message) from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
        try:
            return self._template.render({**(arguments or {}), **fixed})
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"the chat template refused this conversation: {error}"
            raise RequestError(message, param="messages") from error


def template_source(checkpoint: Checkpoint, replacement: Path | None) -> str | None:
    path = replacement or checkpoint.folder / "chat_template.jinja"
    if replacement or path.exists():
        try:
            return read_text(path)
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read the chat template {path}: {error}") from error
    for name in ("tokenizer_config.json", "chat_template.json"):
        source = checkpoint.read_json(name, required=False).get("chat_template")
        if isinstance(source, list):
            named = {entry["name"]: entry["template"] for entry in source}
            source = named.get("tool_use", named.get("default"))
        if source:
            return str(source)
    return None


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks what to train on, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
