"""Templates that say little about tools, and the flags that make up for it."""

import json
import shutil

import pytest
import transformers

from callwright.model.checkpoint.files import Checkpoint
from callwright.serve.chat.conversation import Conversation, Grammar, Message, NamedTool, PastCall
from callwright.serve.errors import RequestError
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.startup_errors import StartupError
from callwright.serve.tokenizer import Tokenizer
from callwright.toolcalls.dialects import HERMES_JSON, QWEN_XML
from callwright.toolcalls.events import Call
from tests.checkpoints import edit_json
from tests.fixtures.tokenizer import TEXT, write_tokenizer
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


NAMED = {"rag": "RAG", "default": f"DEFAULT{PLAIN}", "tool_use": f"TOOLS{QWEN_XML.instruction}"}


def save_named(folder, way):
    """The first two ways are transformers' own, and it reads the next two."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tokenizer(folder))
    if way in ("files", "list"):
        tokenizer.chat_template = NAMED
        tokenizer.save_pretrained(folder, save_jinja_files=way == "files")
    elif way == "mapping":
        edit_json(folder / "tokenizer_config.json", chat_template=NAMED)
    elif way == "files over a stale config":
        save_named(folder, "files")
        edit_json(folder / "tokenizer_config.json", chat_template="STALE")
    elif way == "one folder":
        save_named(folder, "files")
        shutil.move(
            folder / "chat_template.jinja", folder / "additional_chat_templates/default.jinja"
        )
    else:
        (folder / way).write_text(json.dumps({"chat_template": NAMED}))


@pytest.mark.parametrize(
    "way",
    [
        *("files", "list", "mapping", "files over a stale config", "one folder"),
        *("chat_template.json", "processor_config.json"),
    ],
)
def test_the_tool_use_template_is_only_for_a_conversation_with_tools(tmp_path, way):
    save_named(tmp_path, way)
    prompts, decode = PromptBuilder(Checkpoint(tmp_path)), Tokenizer(tmp_path).decode
    assert decode(prompts.tokens(Conversation([USER]))) == "DEFAULT[user]Hi\n"
    assert decode(prompts.tokens(Conversation([USER], tools=TOOLS))).startswith("TOOLS")
    call = Call("get_tide", {"port": "Cork"})
    history = Conversation([USER, Message("assistant", calls=[PastCall("a", call)]), USER])
    assert QWEN_XML.write([call]) in decode(prompts.tokens(history))


def test_a_list_of_templates_without_names_stops_start_up(tmp_path):
    edit_json(write_tokenizer(tmp_path) / "tokenizer_config.json", chat_template=[PLAIN])
    with pytest.raises(StartupError, match=r"chat_template in tokenizer_config\.json"):
        PromptBuilder(Checkpoint(tmp_path))


@pytest.mark.parametrize("spare", [0, -1])
def test_only_a_prompt_that_cannot_fit_is_refused_and_before_its_grammar(tmp_path, spare):
    prompts = builder(tmp_path)
    conversation = Conversation([Message("user", TEXT * 20)], answer=Grammar("start: ("))
    length = len(prompts.tokens(conversation))
    with pytest.raises(RequestError, match=f"too long: {length} tokens" if spare else "grammar"):
        prompts.build(conversation, max_context=length + spare)


def test_a_syntax_error_stops_start_up(tmp_path):
    with pytest.raises(StartupError, match="line 2"):
        builder(tmp_path, "a\n{% if %}")
