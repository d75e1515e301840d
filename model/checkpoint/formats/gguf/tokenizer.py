"""The tokenizer, chat templates and generation settings that a GGUF file's header stands for."""

import json
from typing import Any, NamedTuple

import gguf
import tokenizers
from tokenizers import pre_tokenizers

from callwright.model.checkpoint.formats.gguf.header import Header
from callwright.model.errors import CheckpointError


class _Splitting(NamedTuple):
    """A file only names how its text is split into words."""

    pattern: str | None = None  # None for GPT-2's
    separates_digits: bool = False
    composes: bool = False  # to Unicode's NFC
    prefers_whole_words: bool = False


def _pattern(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_QWEN2 = _Splitting(_pattern(r"\p{L}", r"\p{N}"), composes=True)
_LLAMA3 = _Splitting(_pattern(r"\p{L}", r"\p{N}{1,3}"), prefers_whole_words=True)
_SPLITTINGS = {
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "qwen35": _QWEN2._replace(pattern=_pattern(r"\p{L}\p{M}", r"\p{N}")),
    **dict.fromkeys(["llama-bpe", "llama3", "smaug-bpe", "dbrx"], _LLAMA3),
    **dict.fromkeys(["refact", "starcoder", "smollm"], _Splitting(separates_digits=True)),
    **dict.fromkeys(["gpt-2", "default"], _Splitting()),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "padding": "pad", "unknown": "unk"}
_TEMPLATE = "tokenizer.chat_template"


def tokenizer_files(header: Header) -> dict[str, str]:
    """The content of each file that transformers would have written."""
    tokens = header.value("tokenizer.ggml.tokens", list)

    def id_of(name: str) -> int | None:
        token = header.value(f"tokenizer.ggml.{name}_token_id", int, -1)
        return token if 0 <= token < len(tokens) else None

    named = {f"{ours}_token": id_of(theirs) for theirs, ours in _NAMED_TOKENS.items()}
    config: dict[str, Any] = {key: tokens[one] for key, one in named.items() if one is not None}
    config["chat_template"] = [
        {"name": key[len(_TEMPLATE) + 1 :] or "default", "template": header.value(key, str)}
        for key in header.metadata
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    ]
    given = {ours: header.metadata.get(f"general.sampling.{n}") for n, ours in _SAMPLING.items()}
    generation = {name: value for name, value in given.items() if value is not None}
    ends = map(id_of, ("eos", "eot", "eom"))
    generation["eos_token_id"] = [token for token in ends if token is not None]
    first = id_of("bos") if header.value("tokenizer.ggml.add_bos_token", bool, False) else None
    return {
        "tokenizer.json": _tokenizer(header, tokens, first).to_str(),
        "tokenizer_config.json": json.dumps(config),
        "generation_config.json": json.dumps(generation),
    }


def _tokenizer(header: Header, tokens: list[str], first: int | None) -> tokenizers.Tokenizer:
    model, name = (header.value(f"tokenizer.ggml.{n}", str, "default") for n in ("model", "pre"))
    if model != "gpt2" or name not in _SPLITTINGS:
        raise CheckpointError(
            f"{header.name} has an unknown tokenizer: {model!r} with the pre-tokenizer {name!r}. "
            f"The known ones are 'gpt2' with {', '.join(_SPLITTINGS)}"
        )
    splitting, kind = _SPLITTINGS[name], gguf.TokenType
    kinds = header.value("tokenizer.ggml.token_type", list, [kind.NORMAL] * len(tokens))
    merges = header.value("tokenizer.ggml.merges", list, [])
    try:
        typed = list(zip(tokens, kinds, strict=True))
        vocabulary = {text: n for n, (text, own) in enumerate(typed) if own != kind.UNUSED}
        pairs = [tuple(merge.split(" ")) for merge in merges]
        bpe = tokenizers.models.BPE(vocabulary, pairs, ignore_merges=splitting.prefers_whole_words)
    except Exception as error:  # the library raises bare Exceptions
        raise CheckpointError(f"the tokenizer in {header.name} is damaged: {error}") from error
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(text, special=own != kind.USER_DEFINED, normalized=False)
            for text, own in typed
            if own in (kind.CONTROL, kind.UNKNOWN, kind.USER_DEFINED)
        ]
    )
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * splitting.separates_digits
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if splitting.composes:
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    if first is not None:
        template = tokenizers.processors.TemplateProcessing
        tokenizer.post_processor = template("first $A", special_tokens=[("first", first)])
    return tokenizer
