"""Wraps a Hugging Face tokenizer, adding the exact bytes of each token."""

import copy
import functools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers

from callwright.model.checkpoint.files import Checkpoint, read_text
from callwright.model.errors import CheckpointError

# `tokenizers` decodes only to text, which loses a token that splits a character, and the engine
# must run without llguidance. In the byte-level alphabet, a printable byte is its own letter, and
# the other bytes follow in order.
_ALPHABET = "".join(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))
_BYTES = sorted(range(256), key=lambda byte: chr(byte) not in _ALPHABET)
_BYTE_OF_LETTER = dict(zip(_ALPHABET, _BYTES, strict=True))
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            self._backend = tokenizers.Tokenizer.from_str(read_text(path))
        except Exception as error:  # the library raises bare Exceptions
            raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self.control_tokens: dict[str, int] = {
            token.content: index for index, token in self._added.items() if token.special
        }
        self.token_bytes = functools.cache(self._token_bytes)
        self._is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)

    @functools.cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return int(max(self._backend.get_vocab().values())) + 1

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return _encode(self._backend, text, add_special_tokens)

    def encode_literally(self, text: str) -> list[int]:
        """Encodes a control token's text, such as `<|im_end|>`, as ordinary text."""
        return _encode(self._literal_backend, text, False)

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def _token_bytes(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. An id past the vocabulary has none."""
        if token in self._added:
            return str(self._added[token].content).encode()
        if (piece := self._backend.id_to_token(token)) is None:
            return b""
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        text: str = self._backend.decode([token])
        if self._is_byte_level:
            is_split = "\ufffd" in text and _BYTE_OF_LETTER.keys() >= set(piece)
            return bytes(map(_BYTE_OF_LETTER.__getitem__, piece)) if is_split else text.encode()
        # SentencePiece decoders strip a leading space, so decode the token in second position.
        return str(self._backend.decode([token, token])[len(text) :]).encode()

    def token_label(self, token: int) -> str:
        """A token's text, or a unique label if it has no text or only part of a character."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return token

    def known_tokens(self, vocabulary_size: int) -> np.ndarray:
        """-> [vocabulary]: True for each logit that is a real token, and False for padding."""
        return np.isin(np.arange(vocabulary_size), list(self._backend.get_vocab().values()))


@functools.lru_cache(1)
def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    """Cached, so that the engine and the prompt builder share one tokenizer."""
    return Tokenizer(checkpoint.folder)


def without_surrogates(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch form releases the GIL.
    batch = [without_surrogates(text)]
    (encoding,) = backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The text of `eos_token`, `bos_token` and the like."""
    config = checkpoint.read_json("special_tokens_map.json", required=False)
    config |= checkpoint.read_json("tokenizer_config.json", required=False)
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}
