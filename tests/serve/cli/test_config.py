"""Flags from a file."""

import pytest

from callwright.serve.cli.commands import parse_arguments
from callwright.serve.cli.serve import launch_of
from callwright.serve.engine import StartupError
from callwright.serve.engine.defaults import check_sampling_defaults

FLAGS = [
    *("org/model", "--max-batch=8", "--speculate=off", "--api-key=0123", "--no-auto-constraint"),
    *("--lora=a=x", "--lora=b=y", '--default-sampling={"top_k": 20, "top_p": 0.5}'),
    '--default-chat-template-kwargs={"enable_thinking": false}',
]
TEXT = """# Production
model: org/model
max_batch: 8
speculate: off
--api-key: 0123
no-auto-constraint: yes
text-only: false
lora: [a=x, b=y]
default-sampling:
  top_k: 20
  top_p: 5e-1
default-chat-template-kwargs: {enable_thinking: False}
"""


def launch(path, *flags, command="serve"):
    return launch_of(parse_arguments([command, f"--config={path}", *flags]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_stands_for_its_flags_and_the_command_line_wins(tmp_path, encoding):
    (path := tmp_path / "serve.yaml").write_text(TEXT, encoding, newline="\r\n")
    assert launch(path) == launch_of(parse_arguments(["serve", *FLAGS]))
    changed = launch(path, "other", "--max-batch=2")
    assert (changed.model, changed.engine.max_batch) == ("other", 2)
    assert launch(path, "-i", "a", "-o", "b", command="batch").engine == launch(path).engine


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\nmax-bach: 8", "max-bach, on line 2 .* Is it --max-batch"),
        ("max-batch: 8\nmax_batch: 9", "gives max-batch twice"),
        ("max-batch = 8", "lines like"),
        ("text-only: maybe", "true or false"),
        ("port: [1, 2]", "plain value"),
        ('api-key: "SECRET', "line 1 .* is not YAML"),
        ("api-key: #SECRET", "api-key, on line 1 .* no value"),
        ("default-chat-template-kwargs: {enable_thinking:false}", "needs a space"),
        ("api-key: ${SECRET}", "not expanded"),
        ("config: other.yaml", "no such flag"),
        (None, "cannot read"),
    ],
)
def test_a_faulty_file(tmp_path, text, words):
    if text:
        (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(StartupError, match=words) as raised:
        launch(tmp_path / "serve.yaml")
    assert "SECRET" not in str(raised.value)


def test_a_batch_may_have_its_files_there(tmp_path):
    (path := tmp_path / "batch.yaml").write_text("input: a\noutput: b")
    options = parse_arguments(["batch", f"--config={path}"])
    assert (options.input.name, options.output.name) == ("a", "b")


@pytest.mark.parametrize("settings", [{"seed": 1}, {"top_p": 2}, {"temperature": "hot"}])
def test_a_faulty_sampling_default(settings):
    with pytest.raises(StartupError, match=f"--default-sampling.*{next(iter(settings))}"):
        check_sampling_defaults(settings)
