"""Wraps a Hugging Face tokenizer, adding the exact bytes of each token."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tokenizers

from callwright.model.checkpoint.files import Checkpoint, read_text
from callwright.model.errors import CheckpointError
from callwright.serve.errors import too_long
from callwright.serve.offload import yield_point

# `tokenizers` decodes only to text, which loses a token that splits a character, and the engine
# must run without llguidance. In the byte-level alphabet, a printable byte is its own letter, and
# the other bytes follow in order.
_ALPHABET = "".join(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))
_BYTES = sorted(range(256), key=lambda byte: chr(byte) not in _ALPHABET)
_BYTE_OF_LETTER = dict(zip(_ALPHABET, _BYTES, strict=True))
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_TAG = re.compile(r"<.+>|\[.+\]")
# The library needs about a hundred bytes for each byte of text, so long text goes in windows.
_WINDOW_CHARACTERS = 1 << 15
_OVERLAP_TOKENS = 128  # at a window's end, where the text that follows could change the tokens
_CUTS_TRIED = 32
_COUNTED_CONTEXTS = 1.25  # a prompt up to this many times the context is refused with its length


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
        self.tags = [one.content for one in self._added.values() if _is_tag(one)]
        """The added tokens that are markup but are not special, such as `<think>`."""
        self.token_bytes = functools.cache(self._token_bytes)
        self._is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)

    @functools.cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return int(max(self._backend.get_vocab().values())) + 1

    def encode(
        self, text: str, *, add_special_tokens: bool = False, max_context: int | None = None
    ) -> list[int]:
        """Raises RequestError for more than `max_context` tokens, without reading all the text."""
        tokens = _encode(self._backend, self._ids, text, max_context)
        if add_special_tokens:
            sample = self._backend.encode("a")
            own = [index for index, one in enumerate(sample.sequence_ids) if one is not None]
            tokens[:0] = sample.ids[: own[0]]
            tokens += sample.ids[own[-1] + 1 :]
        return tokens

    def respelled(self, spellings: Mapping[str, str]) -> Callable[[str, int | None], list[int]]:
        """An `encode(text, max_context)` in which these added tokens have only a new spelling.

        Their usual spelling is then ordinary text.
        """
        backend = tokenizers.Tokenizer(self._backend.model)  # the vocabulary is shared, not copied
        backend.normalizer = self._backend.normalizer
        backend.pre_tokenizer = self._backend.pre_tokenizer
        added = {
            index: tokenizers.AddedToken(
                spellings[one.content], lstrip=one.lstrip, rstrip=one.rstrip, normalized=False
            )
            if one.content in spellings
            else one
            for index, one in self._added.items()
        }
        backend.add_tokens(list(added.values()))
        own = {backend.token_to_id(one.content): index for index, one in added.items()}
        ids = [
            own.get(index, index) for index in [*self._ids, *range(self.size, self.size + len(own))]
        ]
        return functools.partial(_encode, backend, ids)

    @functools.cached_property
    def _ids(self) -> list[int]:
        """Prompts share these objects, and so take 8 bytes a token in place of 40."""
        return list(range(self.size))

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


def _is_tag(token: tokenizers.AddedToken) -> bool:
    return not token.special and _TAG.fullmatch(token.content) is not None


def _encode(
    backend: tokenizers.Tokenizer, ids: Sequence[int], text: str, max_context: int | None
) -> list[int]:
    """`ids` maps the backend's ids to the model's.

    A refusal names one less than `max_context`, as the engine's does, since a reply needs room.
    """
    tokens: list[int] = []
    start, size = 0, _WINDOW_CHARACTERS
    while start + size < len(text):
        yield_point()
        window = without_surrogates(text[start : start + size])
        (encoding,) = backend.encode_batch([window], add_special_tokens=False)
        seen = len(tokens) + len(encoding)
        if max_context is not None and seen - _OVERLAP_TOKENS > max_context * _COUNTED_CONTEXTS:
            raise too_long(seen * len(text) // (start + size), max_context - 1)
        if settled := _settled(backend, window, encoding):
            count, characters = settled
            tokens += map(ids.__getitem__, encoding.ids[:count])
            start, size = start + characters, _WINDOW_CHARACTERS
        else:
            size *= 2
    tokens += map(ids.__getitem__, _encode_whole(backend, without_surrogates(text[start:])))
    if max_context is not None and len(tokens) > max_context:
        raise too_long(len(tokens), max_context - 1)
    return tokens


def _settled(
    backend: tokenizers.Tokenizer, window: str, encoding: tokenizers.Encoding
) -> tuple[int, int] | None:
    """How many of a window's tokens, and of its characters, can be cut off without any effect.

    A cut has none if the text after it gives the same tokens alone. That rules out a cut inside a
    character, and one before which the tokenizer would add a space.
    """
    ids = encoding.ids
    for count in range(len(ids) - _OVERLAP_TOKENS, 0, -1)[:_CUTS_TRIED]:
        characters, _ = encoding.token_to_chars(count) or (0, 0)
        if _encode_whole(backend, window[characters:]) == ids[count:]:
            return count, characters
    return None


def _encode_whole(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, the batch forms release the GIL.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=False)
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
