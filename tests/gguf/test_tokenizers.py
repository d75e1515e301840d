"""A GGUF file's tokenizer gives the ids that the original tokenizer.json gives."""

import shutil

import pytest

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.gguf.header import read_header
from callwright.model.checkpoint.formats.gguf.tokenizer import tokenizer_files
from callwright.serve.engine.defaults import end_tokens
from callwright.serve.prompts.template import template_sources
from callwright.serve.tokenizer import Tokenizer, tokenizer_of
from tests.checkpoints import TEXT, edit_json
from tests.gguf.llama_cpp import convert
from tests.vocabularies import write_qwen_tokenizer

SAMPLE = TEXT + (
    "<|im_start|>user\nI'LL pay 1234567.89 € — 你好，世界。こんにちは 안녕 Привет مرحبا नमस्ते สวัสดี "  # noqa: RUF001
    "cafe\u0301 👩‍👩‍👧\r\n\r\n\tdef f(x):\n        return x**2  # 2024\n<|im_end|><think>\n</think>"
    '<tool_call>{"a": [1,22,333]}</tool_call><|fim_prefix|><|start_of_role|> <|end_of_text|>  '
)


def qwen(shared, folder):
    shutil.copy(shared / "qwen" / "configs" / "Qwen3-30B-A3B.json", folder / "config.json")
    edit_json(folder / "config.json", eos_token_id=None)
    return write_qwen_tokenizer(shared / "qwen" / "tokenizer", folder)


@pytest.mark.parametrize("name", ["qwen", "granite"])
def test_ids_bytes_end_tokens_and_template(shared, granite, tmp_path, name):
    source = granite if name == "granite" else qwen(shared, tmp_path)
    convert([source, file := tmp_path / "vocabulary.gguf", "--vocab-only"])
    (folder := tmp_path / "restored").mkdir()
    for own, content in tokenizer_files(read_header(file)).items():
        (folder / own).write_text(content)
    file.unlink()
    restored, original = Checkpoint(folder), Checkpoint(source)
    ours, theirs = tokenizer_of(restored), Tokenizer(source)

    assert ours.encode(SAMPLE) == theirs.encode(SAMPLE)
    assert ours.size == theirs.size
    assert all(ours.token_bytes(n) == theirs.token_bytes(n) for n in range(0, ours.size, 7))
    assert ours.control_tokens.items() >= theirs.control_tokens.items()
    assert not {"<think>", "<tool_call>"} & ours.control_tokens.keys()
    assert end_tokens(restored) == end_tokens(original)
    assert template_sources(restored, None) == template_sources(original, None)
