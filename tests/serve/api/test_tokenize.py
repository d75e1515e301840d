import pytest
import transformers

from tests.servers import HTTP, WEATHER

CHAT = {"messages": [{"role": "user", "content": "天気?"}], "tools": [WEATHER]}


def post(url, route, **body):
    return HTTP.post(url + route, json=body).json()


def test_text_and_tokens_agree_with_transformers(url, engine):
    reference = transformers.AutoTokenizer.from_pretrained(engine.checkpoint.folder)
    tokens = post(url, "/tokenize", content="天気 <think>")["tokens"]
    assert (
        tokens
        == post(url, "/tokenize", prompt="天気 <think>")["tokens"]
        == reference.encode("天気 <think>")
    )
    assert post(url, "/detokenize", tokens=tokens)["content"] == "天気 <think>"
    assert post(url, "/tokenize", content="<think>", with_pieces=True)["tokens"] == [
        {"id": tokens[-1], "piece": "<think>"}
    ]

    expected = reference.apply_chat_template(
        CHAT["messages"], [WEATHER], add_generation_prompt=True, tokenize=False
    )
    assert post(url, "/apply-template", **CHAT)["prompt"] == expected
    assert post(url, "/tokenize", **CHAT)["tokens"] == reference.encode(expected)
    assert HTTP.get(f"{url}/props").json()["chat_template"] == reference.chat_template


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/tokenize", {}, "content"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/apply-template", {}, "messages"),
    ],
)
def test_a_bad_body_names_its_field(url, route, body, param):
    assert post(url, route, **body)["error"]["param"] == param


@pytest.mark.parametrize(
    ("effort", "shown"),
    [("minimal", "set to low"), ("high", "set to xhigh"), ("none", "</think>\n\n")],
)
def test_an_effort_reaches_the_template_in_its_own_words(serve, shared, templates, effort, shown):
    url = serve(chat_template=templates("Qwen3.8"))
    assert shown in post(url, "/apply-template", **CHAT, reasoning_effort=effort)["prompt"]


def test_an_effort_is_rounded_up_to_one_that_the_template_takes(serve, tmp_path):
    (template := tmp_path / "efforts.jinja").write_text(
        "{{ {'low': 'Brief', 'high': 'Long'}[reasoning_effort | default('low')] + '.' }}"
    )
    url, shown = serve(chat_template=template), {"minimal": "Brief.", "medium": "Long."}
    for effort, prompt in shown.items():
        body = {"messages": CHAT["messages"], "reasoning_effort": effort}
        assert post(url, "/apply-template", **body)["prompt"] == prompt
