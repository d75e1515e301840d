import base64

import pytest
import tokenizers
import transformers

from callwright.model.errors import CheckpointError
from callwright.serve.tokenizer import Tokenizer

TEXT = " Olá,\tPorto!\r\n\x00 日本語 🙂 ÿ\u00ad 1234567 <|end_of_text|>"


def test_tokens_match_transformers_and_their_bytes_give_the_text_back(granite):
    ours = Tokenizer(granite)
    tokens = ours.encode(TEXT, add_special_tokens=True)
    assert tokens == transformers.AutoTokenizer.from_pretrained(granite).encode(TEXT)
    assert b"".join(map(ours.token_bytes, tokens)) == TEXT.encode()
    assert ours.decode(ours.encode("a\ud83db")) == "a\ufffdb"


def test_every_qwen_token_has_the_bytes_that_tiktoken_lists(shared, qwen_tokenizer):
    lines = (shared / "qwen" / "tokenizer" / "qwen.tiktoken").read_text().splitlines()
    listed = [base64.b64decode(line.split()[0]) for line in lines]
    assert list(map(Tokenizer(qwen_tokenizer).token_bytes, range(len(listed)))) == listed


def test_a_tokenizer_that_is_not_byte_level_keeps_its_spaces_and_bytes(tmp_path):
    vocabulary = {"▁a": 0, "b": 1, "<0xC3>": 2, "<0xA9>": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="b"))
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).decode([1, 0, 2, 3, 99]) == "b aé"


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)
