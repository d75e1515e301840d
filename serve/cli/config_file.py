"""`--config FILE`: a YAML mapping, read as the flags that it stands for."""

import argparse
import contextlib
import difflib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from callwright.serve.options import is_variable
from callwright.serve.startup_errors import StartupError

_SWITCHES = yaml.SafeLoader.bool_values


def read_config(
    path: Path, command: argparse.ArgumentParser, passed_over: Collection[str] = ()
) -> list[str]:
    """The file's flags. Its `model` becomes the command's default.

    `passed_over` are the flags of another command, for which the file may have been written.
    """
    actions, flags = command._option_string_actions, list[str]()
    for name, node in _entries(path).items():
        flag = f"--{name}"
        try:
            if name == "model":
                command.set_defaults(model=_text(node))
            elif flag in actions and name not in ("config", "help"):
                flags += _as_flags(flag, actions[flag], node)
            elif flag not in passed_over:
                near = difflib.get_close_matches(flag, set(actions) - {flag}, 1)
                raise ValueError(
                    "there is no such flag" + "".join(f". Is it {one}?" for one in near)
                )
        except (TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
            line = node.start_mark.line + 1
            raise StartupError(f"--config: {name}, on line {line} of {path}: {error}") from error
    return flags


def _entries(path: Path) -> dict[str, yaml.Node]:
    """Nodes keep the text as it was typed. YAML itself would read `off` as false, and 010 as 8."""
    try:
        root = yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"--config: cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may be a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(
            f"--config: line {line} of {path} is not YAML: {error.problem}"
        ) from None
    except yaml.YAMLError as error:
        raise StartupError(f"--config: {path} is not YAML in UTF-8 or UTF-16") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise StartupError(f"--config: {path} must be YAML, with lines like `max-batch: 32`")
    entries: dict[str, yaml.Node] = {}
    for key, node in root.value if root else ():
        if (name := str(key.value).removeprefix("--").replace("_", "-")) in entries:
            raise StartupError(f"--config: {path} gives {name} twice")
        entries[name] = node
    return entries


def _as_flags(flag: str, action: argparse.Action, node: yaml.Node) -> Iterator[str]:
    if action.nargs == 0:
        if (is_on := _SWITCHES.get(_text(node).lower())) is None:
            raise ValueError("it must be true or false")
        yield from [flag] * is_on
    elif isinstance(node, yaml.MappingNode) and action.metavar == "JSON":
        yield f"{flag}={json.dumps(_as_json(node))}"
    elif isinstance(node, yaml.SequenceNode) and isinstance(action.default, list):
        yield from (f"{flag}={_text(one)}" for one in node.value)
    elif is_variable(text := _text(node)) and action.metavar != "JSON":
        raise ValueError("variables are not expanded here. Give it on the command line")
    else:
        yield f"{flag}={text}"


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("it takes a plain value, and not a list or a mapping")
    if node.tag.endswith(":null"):  # passing over an empty api-key would leave the server open
        raise ValueError("it has no value. A colon needs a space after it, and a # needs quotes")
    return str(node.value)


def _as_json(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {_text(key): _as_json(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_as_json, node.value))
    if isinstance(node, yaml.ScalarNode) and not node.style and node.value:
        with contextlib.suppress(ValueError):
            return json.loads(node.value)  # YAML 1.1 would take 1e-2 for text
    is_typed = node.tag.endswith((":bool", ":float"))
    return yaml.safe_load(node.value) if is_typed else _text(node)
