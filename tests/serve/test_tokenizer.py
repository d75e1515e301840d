import base64
import random

import pytest
import tokenizers
import transformers

from callwright.model.errors import CheckpointError
from callwright.serve import tokenizer as module
from callwright.serve.errors import RequestError
from callwright.serve.tokenizer import Tokenizer
from tests.fixtures.tokenizer import TEXT as PROSE
from tests.fixtures.tokenizer import write_tokenizer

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


# Text in which a careless cut would change the tokens.
AWKWARD = [
    *(
        "a",
        "ab",
        " ",
        "\n",
        " \n",
        "\r\n",
        "=",
        "7",
        "1234 ",
        "!a",
        "'s",
        "日本語",
        "🙂",
        "👩\u200d🚀",
    ),
    *("e\u0301", "\u0323\u0307", "\u1100\u1161", "\u0958", "<|im_end|>", "<think>", PROSE[:99]),
]


def sentencepiece_like(folder):
    """It adds a space before any text that it is given, and tokens around it."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    special = ["<unk>", "<s>", "</s>"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, show_progress=False)
    backend.train_from_iterator([PROSE], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("name", ["qwen_tokenizer", "granite", "sentencepiece"])
def test_text_in_windows_gives_the_tokens_of_the_whole(request, tmp_path, monkeypatch, name):
    monkeypatch.setattr(module, "_WINDOW_CHARACTERS", 1001)
    is_own = name == "sentencepiece"
    ours = Tokenizer(sentencepiece_like(tmp_path) if is_own else request.getfixturevalue(name))
    generator = random.Random(0)
    runs = (generator.choice(AWKWARD) * generator.choice([1, 1, 2, 3, 40]) for _ in range(3000))
    for text in ["".join(runs), PROSE, *(one * (5000 // len(one)) for one in AWKWARD), ""]:
        assert ours.encode(text, add_special_tokens=True) == ours._backend.encode(text).ids


@pytest.mark.parametrize("unit", [PROSE, "a", " ", "7", "日本語", "🙂"], ids=lambda one: one[:3])
def test_long_text_is_read_in_windows_and_only_until_it_cannot_fit(tmp_path, monkeypatch, unit):
    ours, read = Tokenizer(write_tokenizer(tmp_path)), []
    monkeypatch.setattr(module, "without_surrogates", lambda text: read.append(len(text)) or text)
    text = unit * (100_000 // len(unit))
    length = len(ours.encode(text))
    assert max(read) <= 1 << 15
    assert len(ours.encode(text, max_context=length)) == length

    read.clear()
    with pytest.raises(RequestError, match="> 999 maximum") as raised:
        ours.encode(text * 50, max_context=1000)
    assert read == [1 << 15]
    assert raised.value.code == "context_length_exceeded"
    assert int(str(raised.value).split()[4]) == pytest.approx(50 * length, rel=0.05)


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)
