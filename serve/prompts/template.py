"""A chat template, run in a sandbox with the helpers that transformers gives templates."""

import datetime
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from callwright.model.checkpoint.files import Checkpoint, read_text
from callwright.serve.errors import RequestError
from callwright.serve.offload import yielding
from callwright.serve.prompts.control_tokens import ControlTokens
from callwright.serve.startup_errors import StartupError

_NAMES = ("default", "tool_use")


class ChatTemplate:
    """The control tokens that its source spells out are marked in the text that it renders."""

    def __init__(self, source: str, variables: Mapping[str, str], control: ControlTokens) -> None:
        """`variables` are the tokenizer's named tokens, such as `eos_token`."""
        self.control = control
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": _now}
        marked = {name: control.mark(text) for name, text in variables.items()}
        try:
            tree = environment.parse(source)
            for data in tree.find_all(jinja2.nodes.TemplateData):
                data.data = control.mark(data.data)
            for constant in tree.find_all(jinja2.nodes.Const):
                if isinstance(constant.value, str):
                    constant.value = control.mark(constant.value)
            self._template = environment.from_string(tree, globals={**helpers, **marked})
        except jinja2.TemplateSyntaxError as error:
            message = f"the chat template has an error on line {error.lineno}: {error.message}"
            raise StartupError(message) from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        fixed = {"messages": messages, "tools": tools or None}
        variables = {"add_generation_prompt": True, **(arguments or {}), **fixed}
        try:
            return "".join(yielding(self._template.generate(variables)))
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"the chat template refused this conversation: {error}"
            raise RequestError(self.control.unmark(message), param="messages") from None


class TemplateSources(NamedTuple):
    default: str
    tool_use: str
    """For a conversation that has tools. Most checkpoints have one template for both."""


def template_sources(checkpoint: Checkpoint, replacement: Path | None) -> TemplateSources | None:
    for named in [{"default": _read(replacement)}] if replacement else _saved(checkpoint):
        if sources := [str(named[name]) for name in _NAMES if named.get(name)]:
            return TemplateSources(sources[0], sources[-1])
    return None


def _saved(checkpoint: Checkpoint) -> Iterator[Mapping[str, str]]:
    """The templates, by name, in each place where transformers has kept them. The first counts."""
    paths = {
        "default": checkpoint.folder / "chat_template.jinja",
        "tool_use": checkpoint.folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if not paths["default"].exists():
        paths["default"] = paths["tool_use"].with_stem("default")
    yield {name: _read(path) for name, path in paths.items() if path.exists()}
    for file in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        saved = checkpoint.read_json(file, required=False).get("chat_template") or {}
        try:
            if isinstance(saved, list):
                saved = {entry["name"]: entry["template"] for entry in saved}
            yield {"default": saved} if isinstance(saved, str) else dict(saved)
        except (KeyError, TypeError) as error:
            message = f"chat_template in {file} must be a template, or names and their templates"
            raise StartupError(message) from error


def _read(path: Path) -> str:
    try:
        return read_text(path.expanduser())
    except (OSError, RuntimeError, UnicodeError) as error:
        raise StartupError(f"cannot read the chat template {path}: {error}") from error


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
