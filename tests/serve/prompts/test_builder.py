"""Templates that say little about tools, and the flags that make up for it."""

import pytest

from callwright.model.checkpoint.files import Checkpoint
from callwright.serve.chat.conversation import Conversation, Message, NamedTool, PastCall
from callwright.serve.errors import RequestError, StartupError
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.tokenizer import Tokenizer
from callwright.toolcalls.dialects import HERMES_JSON, QWEN_XML
from callwright.toolcalls.events import Call
from tests.fixtures.tokenizer import write_tokenizer
from tests.toolcalls.helpers import TOOLS

PLAIN = "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
USER = Message("user", "Hi")


def builder(folder, template=PLAIN, **options):
    write_tokenizer(folder, template)
    return PromptBuilder(Checkpoint(folder), **options)


def test_a_named_dialect_supplies_all_that_the_template_leaves_out(tmp_path):
    call = Call("get_tide", {"port": "Cork"})
    messages = [USER, Message("assistant", calls=[PastCall("a", call)]), Message("tool", "RESULT")]
    conversation = Conversation(messages, tools=TOOLS, tool_choice=NamedTool("save"))
    prompt = builder(tmp_path, tool_format=QWEN_XML).build(conversation)
    text, forced = map(
        Tokenizer(tmp_path).decode, (prompt.tokens, prompt.constraint(99).fixed_tokens())
    )
    for part in (QWEN_XML.instruction, '"name": "list_jobs"', QWEN_XML.write([call]), "RESULT"):
        assert part in text
    assert forced == "<tool_call>\n<function=save>\n"


def test_tools_are_refused_when_no_dialect_is_known(tmp_path):
    assert builder(tmp_path).build(Conversation([USER])).tokens
    with pytest.raises(RequestError, match="--tool-format"):
        builder(tmp_path).build(Conversation([USER], tools=TOOLS))


def test_a_dialect_may_repeat_the_template_but_not_contradict_it(tmp_path):
    template = QWEN_XML.instruction + PLAIN
    assert builder(tmp_path, template, tool_format=QWEN_XML).dialect is QWEN_XML
    with pytest.raises(StartupError, match=r"hermes_json contradicts.*qwen_xml"):
        builder(tmp_path, template, tool_format=HERMES_JSON)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_checkpoints_files_saved_on_windows(tmp_path, encoding):
    conversation = Conversation([USER])
    expected = builder(tmp_path, f"é\n{{% if true %}}\n{PLAIN}{{% endif %}}\n").tokens(conversation)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert PromptBuilder(Checkpoint(tmp_path)).tokens(conversation) == expected


def test_a_replacement_template_saved_on_windows(tmp_path):
    path = tmp_path / "own.jinja"
    path.write_text(
        "{% generation %}A\nB{{ eos_token }}{% endgeneration %}", "utf-8-sig", newline="\r\n"
    )
    prompt = builder(tmp_path, chat_template=path).build(Conversation([USER]))
    assert Tokenizer(tmp_path).decode(prompt.tokens) == "A\nB<|im_end|>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no thanks') }}", "no thanks"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_fails_the_request_alone(tmp_path, template, cause):
    with pytest.raises(RequestError, match=cause):
        builder(tmp_path, template).build(Conversation([USER]))


def test_a_syntax_error_stops_start_up(tmp_path):
    with pytest.raises(StartupError, match="line 2"):
        builder(tmp_path, "a\n{% if %}")
