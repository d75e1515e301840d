"""Requests in the shapes that real clients send."""

import json

import pytest

from tests.servers import HTTP

SESSIONS = [
    "claude-code",
    "claude-code-tool-search",
    "codex",
    "codex-additional-tools",
    "codex-custom-tool",
    "opencode",
    "opencode-messages",
    "opencode-responses",
    "qwen-code",
]


def send(url, recorded):
    """The prompt's tokens, how many were cached, and the diagnostics' codes."""
    response = HTTP.post(
        url + recorded["path"], headers=recorded["headers"], json=recorded["body"], timeout=300
    )
    assert response.status_code == 200, response.text
    events = [
        json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")
    ]
    last = [
        event.get("response", event) for event in events if event.get("type") != "message_stop"
    ][-1]
    usage, found = last["usage"], last["diagnostics"]
    if "cache_read_input_tokens" in usage:
        cached, found = usage["cache_read_input_tokens"], found["entries"]
        return usage["input_tokens"] + cached, cached, {one["code"] for one in found}
    side = "prompt" if "prompt_tokens" in usage else "input"
    cached = usage[f"{side}_tokens_details"]["cached_tokens"]
    return usage[f"{side}_tokens"], cached, {one["code"] for one in found}


def test_every_recorded_request_is_in_a_session(shared):
    names = {f"{session}-turn{turn}.json" for session in SESSIONS for turn in (1, 2)}
    assert {path.name for path in (shared / "clients" / "requests").iterdir()} == names


@pytest.mark.parametrize("session", SESSIONS)
def test_a_second_turn_reuses_the_first(shared, serve, templates, script, session):
    url, folder = serve(chat_template=templates("Qwen3.6")), shared / "clients" / "requests"
    first, second = (json.loads((folder / f"{session}-turn{n}.json").read_text()) for n in (1, 2))
    if "claude" in session:
        second["body"]["system"][0]["text"] += " cch=1a2b3;"
    script("Hm.\n</think>\n\nDone.")
    prompt_tokens, _, codes = send(url, first)
    _, cached_tokens, later_codes = send(url, second)
    print(f"{session}: {min(cached_tokens, prompt_tokens)} of {prompt_tokens} tokens reused")
    assert cached_tokens >= 0.9 * prompt_tokens
    # The script's </think> is a stray marker for a client that has turned thinking off.
    assert codes | later_codes <= {"tool_left_out", "stray_marker"}
