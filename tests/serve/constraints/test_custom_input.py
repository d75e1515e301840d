"""A custom tool's input follows its own grammar, in any dialect's wrapping."""

import random
import re
import shutil

import pytest

from callwright.sampling import SamplingParams
from callwright.serve.prompts import Grammar
from callwright.toolcalls import Call
from callwright.toolcalls.dialects import HERMES_JSON, QWEN_XML
from tests.serve.constraints.rig import TEMPLATE, Rig, function, required
from tests.serve.constraints.test_any_weights import hostile

TOOLS = [function("run", required(input={"type": "string", "format": "regex"}))]


def taking(pattern):
    return {"tools": TOOLS, "input_grammars": {"run": Grammar(pattern, "regex")}}


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"[\s\S]+", 'say("a\\b");\n\t</div>\n<parameter=x>\n</parameters>\n天気\n'),
        (r"(\+.*\n)+END\n?", "+a\n+</parameter>\nEND"),
        (r"(\+.*\n)+END\n?", '+"\nEND\n'),
        ("[a-z]*", ""),
        ("ab", "ab"),
    ],
)
def test_text_that_follows_the_grammar_passes_unchanged(rig, pattern, text):
    written = rig.dialect.write([Call("run", {"input": text})])
    reply = rig.say(written, **taking(pattern))
    assert (reply.text, reply.calls, reply.codes) == (written, [("run", {"input": text})], [])


@pytest.mark.parametrize(
    "pattern", [r"[\s\S]{0,40}", r"[\s\S]{25,30}Z", r'(["\\\n]x){2}', r"(\+.{0,3}\n){1,2}"]
)
def test_no_logits_get_other_text_through(rig, pattern):
    for seed in range(12):
        logits = hostile(rig.tokenizer, random.Random(seed))
        fields = taking(pattern) | {"tool_choice": "required", "parallel_calls": False}
        reply = rig.run(logits, SamplingParams(seed=seed), **fields)
        ((_, arguments),) = reply.calls
        assert re.fullmatch(pattern, arguments["input"]), reply.text
        assert (reply.finish, reply.codes) == ("stop", [])


@pytest.mark.parametrize("dialect", [QWEN_XML, HERMES_JSON], ids=lambda dialect: dialect.name)
def test_tokens_of_the_real_vocabulary_may_cross_the_wrapping(qwen_tokenizer, tmp_path, dialect):
    shutil.copytree(qwen_tokenizer, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    rig = Rig(tmp_path, dialect)
    for text in ('./run("a");\nEND', "+\nEND\n"):
        written = dialect.write([Call("run", {"input": text})])
        reply = rig.say(written, **taking(r"([.+].*\n)+END\n?"))
        assert (reply.text, reply.codes) == (written, [])
        assert [score.token for score in reply.tokens[:-1]] == rig.tokenizer.encode(written)
