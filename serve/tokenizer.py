"""Text to tokens, and tokens to the exact bytes they stand for."""

import copy
import functools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers

from callwright.model.checkpoint.files import Checkpoint, read_text
from callwright.model.errors import CheckpointError

# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onward, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}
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
        added = self._backend.get_added_tokens_decoder()
        self._added = {index: token.content.encode() for index, token in added.items()}
        self.control_tokens: dict[str, int] = {
            token.content: index for index, token in added.items() if token.special
        }
        self._decoded: dict[int, bytes] = {}
        self._is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)

    @functools.cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return int(max(self._backend.get_vocab().values())) + 1

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return _encode(self._backend, text, add_special_tokens)

    def encode_literally(self, text: str) -> list[int]:
        """Spell out even the text of a control token."""
        return _encode(self._literal_backend, text, False)

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. A padding id has none."""
        if (data := self._decoded.get(token)) is None:
            data = self._decoded[token] = self._decode_one(token)
        return data

    def _decode_one(self, token: int) -> bytes:
        if token in self._added:
            return bytes(self._added[token])
        piece = self._backend.id_to_token(token)
        if piece is None:
            return b""
        if self._is_byte_level and all(letter in _BYTE_OF_LETTER for letter in piece):
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if match := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(match[1])
        # Other decoders strip the text's first space, so read the token in second place.
        alone = self._backend.decode([token])
        return str(self._backend.decode([token, token])[len(alone) :]).encode()

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._backend.token_to_id(piece)
        return token

    def known_tokens(self, vocabulary_size: int) -> np.ndarray:
        """bool [vocabulary]: which of a model's logits stand for a token and are not padding."""
        return np.isin(np.arange(vocabulary_size), list(self._backend.get_vocab().values()))


@functools.lru_cache(1)
def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    """Read once for the engine and the prompts alike."""
    return Tokenizer(checkpoint.folder)


def without_surrogates(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch form lets other threads run.
    batch = [without_surrogates(text)]
    (encoding,) = backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`eos_token`, `bos_token` and the like, as text."""
    config = checkpoint.read_json("special_tokens_map.json", required=False)
    config |= checkpoint.read_json("tokenizer_config.json", required=False)
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}
