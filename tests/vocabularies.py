"""The real Qwen vocabulary, as a tokenizer."""

import json
import shutil

import tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_qwen_tokenizer(source, folder):
    """`source` has `qwen.tiktoken` and a tokenizer config, which lists the special tokens."""
    config = shutil.copyfile(next(source.glob("*config.json")), folder / "tokenizer_config.json")
    converter = TikTokenConverter(str(source / "qwen.tiktoken"), pattern=QWEN_SPLIT)
    tokenizer = converter.converted()
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    for index, token in json.loads(config.read_text())["added_tokens_decoder"].items():
        tokenizer.add_tokens([tokenizers.AddedToken(**token)])
        assert tokenizer.token_to_id(token["content"]) == int(index)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
