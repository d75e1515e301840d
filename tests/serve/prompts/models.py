"""Every real template and our own two, each with its tokenizer, and messages to send them."""

import functools

import transformers

from callwright.model.checkpoint.files import Checkpoint
from callwright.serve.api.chat.reader import ChatReader
from callwright.serve.api.chat.request import ChatBody
from callwright.serve.prompts.builder import PromptBuilder
from callwright.serve.tokenizer import tokenizer_of
from tests.toolcalls.helpers import TOOLS

OWN = ["qwen_xml", "hermes_json"]
DIALECTS = {
    **dict(zip(OWN, OWN, strict=True)),
    "granite": "granite_json",
    **dict.fromkeys(["Qwen3", "Qwen3-Instruct-2507"], "hermes_json"),
    **dict.fromkeys(["Qwen3-VL-Instruct", "Qwen3-VL-Thinking"], "hermes_json"),
    **dict.fromkeys(["Qwen3-Coder", "Qwen3.5", "Qwen3.5-0.8B", "Qwen3.6", "Qwen3.8"], "qwen_xml"),
}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments, name="get_tide"):
    functions = ({"name": name, "arguments": one} for one in arguments)
    listed = [{"id": f"id{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return says("assistant", None, tool_calls=listed)


USER = says("user", "QUESTION")
RESULT = says("tool", "RESULT", tool_call_id="id0")


opened = functools.cache(Checkpoint)  # the real tokenizer takes seconds to load
reference_tokenizer = functools.cache(transformers.AutoTokenizer.from_pretrained)


class Model:
    def __init__(self, name, folder, template):
        self.name, self.folder, self.template = name, folder, template
        checkpoint = opened(folder)
        self.builder = PromptBuilder(checkpoint, chat_template=template, auto_constraint=False)
        self.tokenizer = tokenizer_of(checkpoint)

    def read(self, *messages, **fields):
        body = ChatBody.model_validate({"messages": messages, "tools": TOOLS} | fields)
        return ChatReader(body).read()

    def prompt(self, *messages, **fields):
        return self.builder.build(self.read(*messages, **fields))

    def text(self, *messages, **fields):
        return self.tokenizer.decode(self.prompt(*messages, **fields).tokens)

    def reference(self, messages, tools=None, **arguments):
        """What transformers makes of the messages: their tokens, or with tokenize=False, text."""
        source = self.template.read_text() if self.template else None
        arguments = {"add_generation_prompt": True, "return_dict": False} | arguments
        return reference_tokenizer(self.folder).apply_chat_template(
            messages, tools, chat_template=source, **arguments
        )

    def turn(self, role, content):
        if self.name == "granite":
            return f"<|start_of_role|>{role}<|end_of_role|>{content}<|end_of_text|>"
        return f"<|im_start|>{role}\n{content}<|im_end|>"
